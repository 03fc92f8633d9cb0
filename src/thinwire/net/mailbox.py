"""Where messages wait for the training thread, and where it learns that they will not come."""

import threading
import time
from collections.abc import Callable, Sequence

from thinwire.errors import PeerLost, ThinwireError
from thinwire.net.message import Key, Kind, Message


class Mailbox:
    """Safe to share between threads."""

    def __init__(self, labels: Sequence[str], stall_timeout: float) -> None:
        self._labels, self._stall_timeout = labels, stall_timeout
        self._changed = threading.Condition()
        self._messages: dict[Key, Message] = {}
        self._wanted: set[Key] = set()
        self.failure: ThinwireError | None = None
        self.progressed = time.monotonic()
        self.rounds = [0] * len(labels)
        """How many rounds each node is known to have begun."""
        self.left: dict[int, int | None] = {}
        """Nodes that have gone: the rounds that they completed, or None if they finished."""

    def put(self, message: Message) -> None:
        with self._changed:
            self._messages[message.key] = message
            if message.key in self._wanted:
                self._wanted.remove(message.key)
                if not self._wanted:
                    self._changed.notify_all()

    def fail(self, error: ThinwireError) -> bool:
        """End every wait with this error, unless another came first."""
        with self._changed:
            first = self.failure is None
            self.failure = self.failure or error
            self._changed.notify_all()
        return first

    def depart(self, node: int, rounds: int | None) -> None:
        with self._changed:
            self.left[node] = rounds
            self._changed.notify_all()

    def has(self, keys: Sequence[Key]) -> bool:
        return all(key in self._messages for key in keys)

    def take(self, keys: Sequence[Key]) -> list[Message]:
        """Wait for all these messages, which are of one kind and round."""
        with self._changed:
            began = time.monotonic()
            while missing := {key for key in keys if key not in self._messages}:
                self._check(min(missing))
                left = max(began, self.progressed) + self._stall_timeout - time.monotonic()
                if left <= 0:
                    raise ThinwireError(self._stall_report())
                self._wanted = missing
                self._changed.wait(min(left, 3600))
            return [self._messages.pop(key) for key in keys]

    def wait_until(self, done: Callable[[], bool], seconds: float | None = None) -> None:
        """Wait until departures make `done` true, the run fails or time is up."""
        with self._changed:
            self._changed.wait_for(lambda: done() or self.failure is not None, seconds)

    def _check(self, key: Key) -> None:
        if self.failure is not None:
            raise self.failure
        for node, rounds in self.left.items():
            if rounds is not None and (key.kind != Kind.ROUND or key.round >= rounds):
                raise PeerLost(
                    node, f"{self._labels[node]} left after {rounds} rounds, without finish()"
                )

    def _stall_report(self) -> str:
        places = (f"{who} at round {n}" for who, n in zip(self._labels, self.rounds, strict=True))
        return (
            f"no progress for {self._stall_timeout:g} s, though all ranks are alive: "
            f"{', '.join(places)}. Each rank must call optimizer.step() or sync.skip() as often "
            "as the others, or else sync.finish(). If a rank needs this long, raise stall_timeout."
        )
