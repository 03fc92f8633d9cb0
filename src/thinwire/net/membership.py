"""Who has left or is lost, the flush that follows a failure, and when this node may stop."""

import itertools
import json
import logging
import math
import struct
import time
from collections.abc import Iterable
from enum import IntEnum

from thinwire.errors import PeerLost, ThinwireError
from thinwire.net.flush import Copy, Decided, Event, Flush, Outbox, Report
from thinwire.net.forwarding import Forwarder
from thinwire.net.links import Links
from thinwire.net.mailbox import Mailbox
from thinwire.net.message import Key, Kind, Message

_log = logging.getLogger("thinwire")
_GRACE = 2.0  # Seconds for which a node that leaves abruptly still passes on the others' messages.
_LINGER = 0.5  # Seconds for which a node that stops waits to hear that its peers know.
_GIVE_UP = 4  # Timeouts without progress, after which a node leaves a flush.
_COPIED = struct.Struct("<HIH")  # The origin, the round and the slot.


class _Notice(IntEnum):
    """The slots of Kind.NOTICE."""

    LEFT = 0  # The sender trains no more, but still forwards.
    STOPPED = 1  # It does nothing more.
    OVER = 2  # Nor need anyone else: all workers have left, or all survivors have decided.
    REPORT = 3
    COPY = 4
    DECIDED = 5


class Membership:
    """Only the network thread may call it."""

    def __init__(self, links: Links, forwarder: Forwarder, workers: int, mailbox: Mailbox) -> None:
        self._links, self._forwarder, self._mailbox = links, forwarder, mailbox
        self._workers = range(workers)
        self._flush: Flush | None = None
        self._held: dict[Key, Message] = {}  # The training thread may release its own meanwhile.
        self._numbers = itertools.count()
        self._stopped: set[int] = set()
        self._leave_at = self._stop_at = math.inf
        forwarder.handlers[Kind.NOTICE] = self._on_notice

    def all_workers_left(self) -> bool:
        return all(rank in self._mailbox.left for rank in self._workers)

    def fail(self, error: ThinwireError) -> None:
        """End the run, unless it has ended, and begin the flush."""
        links, mailbox = self._links, self._mailbox
        mailbox.fail(error)
        if self._flush is None:
            _log.info("%s: the run has failed: %s", links.labels[links.node], mailbox.failure)
            self._forwarder.freeze()
            mailbox.progressed, self._held = time.monotonic(), mailbox.held()
            start = Report(
                frozenset([links.node, *links.to]), mailbox.released, frozenset(self._held)
            )
            self._flush = Flush(links.node, self._workers, start)
            self._exclude(())

    def lose(self, lost: dict[int, int]) -> None:
        """Go on without these nodes, as `Links.tick` names them."""
        links = self._links
        finished = {node for node, rounds in self._mailbox.left.items() if rounds is None}
        self._exclude(lost)
        if causes := [cause for node, cause in lost.items() if node not in finished]:
            me, who = links.labels[links.node], links.labels[causes[0]]
            text = f"{who} is lost: neither {me} nor any node that it can reach hears from it"
            if len(lost) > 1 and not links.present:
                text = f"{who} is lost, or {me} is cut off: it can reach no other node"
            _log.warning("%s", text := f"{text} (timeout={links.timeout:g} s)")
            self.fail(PeerLost(causes[0], text))

    def leave(self, rounds: int | None) -> None:
        """Say that this node has finished, or else has completed this many rounds."""
        links = self._links
        if links.node in self._mailbox.left:
            return
        self._mailbox.depart(links.node, rounds)
        self._tell_all(_Notice.LEFT, json.dumps(rounds).encode())
        # Others' last messages may have to pass through this node.
        forwards = links.state.adverts or links.state.detours or self._forwarder.routing.forwards
        patience = links.timeout if rounds is None else _GRACE * bool(forwards)
        self._leave_at = time.monotonic() + patience

    def running(self, now: float) -> bool:
        """Whether this node still has a part to play."""
        links, flush = self._links, self._flush
        if self._stop_at < math.inf:
            told = (link.settled or link.peer in self._stopped for link in links.present)
            return now < self._stop_at and not all(told)
        if (self._mailbox.left and self.all_workers_left()) or (flush and flush.finished):
            self._stop(_Notice.OVER)
        elif self._leave_at < math.inf and not links.connected:
            self._stop(_Notice.STOPPED)
        elif flush is not None:
            if now > self._mailbox.progressed + _GIVE_UP * links.timeout:
                self._stop(_Notice.STOPPED)
        elif now >= self._leave_at and all(link.settled for link in links.present):
            self._stop(_Notice.STOPPED)
        return self._stop_at == math.inf or self.running(now)

    def _stop(self, notice: _Notice) -> None:
        if self._stop_at == math.inf:
            self._stop_at = time.monotonic() + _LINGER
            self._tell_all(notice)

    def _tell(self, peer: int, notice: _Notice, payload: bytes = b"", mark: int = 0) -> None:
        key = Key(Kind.NOTICE, self._links.node, next(self._numbers), notice)
        self._forwarder.send_on_link(peer, Message(key, mark, payload, 0.0))

    def _tell_all(self, notice: _Notice, payload: bytes = b"") -> None:
        for link in self._links.present:
            self._tell(link.peer, notice, payload)
            link.acknowledge(ask=True)

    def _exclude(self, nodes: Iterable[int]) -> None:
        self._links.exclude(nodes)
        if self._flush is not None:
            self._carry_out(self._flush, self._flush.exclude(self._links.state.gone))

    def _on_notice(self, message: Message) -> None:
        links, mailbox, sender = self._links, self._mailbox, message.key.origin
        match message.key.slot:
            case _Notice.LEFT:
                rounds = json.loads(bytes(message.payload))
                how = "finished" if rounds is None else f"left after {rounds} rounds"
                _log.info("%s: %s has %s", links.labels[links.node], links.labels[sender], how)
                mailbox.depart(sender, rounds)
            case _Notice.STOPPED:
                links.to[sender].acknowledge()
                self._exclude([sender])
            case _Notice.OVER:
                self._stopped.add(sender)
                if self._flush is None:  # Some of their own notices may be on a dead link.
                    for rank in set(self._workers) - mailbox.left.keys():
                        mailbox.depart(rank, None)
                self._stop(_Notice.OVER)
            case _Notice.REPORT:
                text, lost, view, released, held = json.loads(bytes(message.payload))
                self.fail(ThinwireError(text) if lost is None else PeerLost(lost, text))
                keys = frozenset(Key(Kind.ROUND, *key) for key in held)
                self._on_event(sender, Report(frozenset(view), released, keys))
            case _Notice.COPY:
                key = Key(Kind.ROUND, *_COPIED.unpack_from(message.payload))
                data = memoryview(bytearray(message.payload[_COPIED.size :]))
                self._held[key] = message._replace(key=key, payload=data)
                mailbox.put(self._held[key])
                self._on_event(sender, Copy(key))
            case _Notice.DECIDED:
                self._on_event(sender, Decided())

    def _on_event(self, sender: int, event: Event) -> None:
        links, flush = self._links, self._flush
        assert flush is not None, "each member's report comes first"
        outbox = flush.receive(sender, event)
        self._carry_out(flush, outbox)
        # The view and the links must agree on who has gone: a copy is taken only from a member.
        if news := links.to.keys() - flush.view - links.state.gone:
            for node in sorted(news - self._mailbox.left.keys()):
                _log.warning("%s: %s is lost", links.labels[links.node], links.labels[node])
            self._exclude(news)

    def _carry_out(self, flush: Flush, outbox: Outbox) -> None:
        for event, sends in itertools.groupby(outbox, lambda send: send[1]):
            encoded = self._encode(event)
            for peer, _ in sends:
                self._tell(peer, *encoded)
        if flush.decided:
            self._mailbox.seal()

    def _encode(self, event: Event) -> tuple[_Notice, bytes, int]:
        match event:
            case Report(view, released, held):
                error = self._mailbox.failure
                lost = error.rank if isinstance(error, PeerLost) else None
                report = str(error)[:4000], lost, sorted(view), released, [k[1:] for k in held]
                return _Notice.REPORT, json.dumps(report, separators=(",", ":")).encode(), 0
            case Copy(key):
                message = self._held[key]
                return _Notice.COPY, _COPIED.pack(*key[1:]) + message.payload, message.mark
            case Decided():
                return _Notice.DECIDED, b"", 0
