"""After a failure, the survivors come to hold the same messages.

This is the flush of a view change in virtual synchrony (Birman, Schiper and Stephenson, 1991).
Each member stops taking messages in, and reports its view and what it holds. The pool is the union
of the reports for one view, and each of its messages is copied to those who lack it. A member that
holds the whole pool has decided. A further loss makes a smaller view, for which all report again.

All survivors decide the same. A member takes copies only from its view, so once all have reported,
none can come to hold anything outside that pool. And a member that has decided holds all of that
pool, and reports it in every later view.

It does no I/O. It needs links that keep order, and to be told of each member that has gone.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from thinwire.net.message import Key


@dataclass(frozen=True)
class Report:
    view: frozenset[int]
    released: int  # All workers have applied the rounds before this one.
    held: frozenset[Key]


@dataclass(frozen=True)
class Copy:
    key: Key


@dataclass(frozen=True)
class Decided:
    """The sender needs nothing more."""


type Event = Report | Copy | Decided
type Outbox = list[tuple[int, Event]]


class Flush:
    """One member's side. Each call returns what to send, and to whom.

    The first must be `exclude`, with whoever is known to have gone. Members other than `workers`
    need no messages, but stay to the end, as they may be the only path between two that do.
    """

    def __init__(self, node: int, workers: Collection[int], start: Report) -> None:
        self._node, self._workers, self._released = node, workers, start.released
        self.view, self.held = start.view, set(start.held)
        self._reports: dict[int, Report] = {}
        self._pool: set[Key] | None = None  # For this view.
        self._copied: set[tuple[int, Key]] = set()
        self._decided: set[int] = set()

    @property
    def decided(self) -> bool:
        """Whether `held` is final."""
        return self._node in self._decided

    @property
    def finished(self) -> bool:
        """Whether no member needs any other."""
        return self.view <= self._decided

    def exclude(self, nodes: Iterable[int]) -> Outbox:
        view, outbox = self.view.difference(nodes), []
        if view != self.view or self._node not in self._reports:
            self.view, self._pool = view, None
            report = self._reports[self._node] = Report(view, self._released, frozenset(self.held))
            outbox = self._to_all(report)
        return outbox + self._advance()

    def receive(self, sender: int, event: Event) -> Outbox:
        if sender not in self.view:
            return []
        match event:
            case Report(view):
                self._reports[sender] = event
                return self.exclude(self.view - view - {self._node})
            case Copy(key):
                self.held.add(key)
            case Decided():
                self._decided.add(sender)
        return self._advance()

    def _to_all(self, event: Event) -> Outbox:
        return [(member, event) for member in sorted(self.view) if member != self._node]

    def _advance(self) -> Outbox:
        outbox = []
        if self._pool is None:
            reports = {
                m: r for m, r in self._reports.items() if r.view == self.view and m in r.view
            }
            if len(reports) < len(self.view):
                return []
            first = max(report.released for report in reports.values())
            self._pool = {key for r in reports.values() for key in r.held if key.round >= first}
            outbox = self._copies(self._pool, reports)
        if not self.decided and (self._node not in self._workers or self._pool <= self.held):
            self._decided.add(self._node)
            outbox += self._to_all(Decided())
        return outbox

    def _copies(self, pool: set[Key], reports: dict[int, Report]) -> Outbox:
        """Each message is sent by its origin, or else by the lowest member that holds it."""
        outbox: Outbox = []
        for key in sorted(pool & reports[self._node].held):
            holders = {member for member, report in reports.items() if key in report.held}
            if self._node == (key.origin if key.origin in holders else min(holders)):
                for member in sorted(self.view - holders):
                    if member in self._workers and (member, key) not in self._copied:
                        self._copied.add((member, key))
                        outbox.append((member, Copy(key)))
        return outbox
