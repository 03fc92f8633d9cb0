"""Where messages wait for the training thread, and where it learns that they will not come.

An exception or a signal may stop the training thread between any two lines, and a lock that it
held would then stay held. So there is none: each change is one operation on a dict, and each wait
has a queue of its own.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from queue import Empty, SimpleQueue

from thinwire.errors import PeerLost, ThinwireError
from thinwire.net.message import Key, Kind, Message


class Mailbox:
    """The network thread puts messages in, and any other thread may wait for them."""

    def __init__(self, labels: Sequence[str], stall_timeout: float) -> None:
        self._labels, self._stall_timeout = labels, stall_timeout
        self._messages: dict[Key, Message] = {}
        self._waiters: dict[SimpleQueue[None], frozenset[Key]] = {}
        self._failures: list[ThinwireError] = []
        self._sealed = False
        self.released = 0
        """Every worker has applied the rounds before this one."""
        self.progressed = time.monotonic()
        self.rounds = [0] * len(labels)
        """How many rounds each node is known to have begun."""
        self.left: dict[int, int | None] = {}
        """Nodes that have gone: the rounds that they completed, or None if they finished."""

    @property
    def failure(self) -> ThinwireError | None:
        """What ended the run."""
        return self._failures[0] if self._failures else None

    def put(self, message: Message) -> None:
        key = message.key
        self._messages[key] = message
        for waiter, keys in self._waiters.copy().items():
            if key in keys and self.has(keys):
                self._waiters.pop(waiter, None)
                waiter.put(None)

    def fail(self, error: ThinwireError) -> ThinwireError:
        """End the waits with this error, unless another came first. Returns the first.

        Waits for ROUND messages go on until `seal`, as the flush may yet bring them.
        """
        if not self._failures:
            self._failures.append(error)
        self._wake_all()
        return self._failures[0]

    def seal(self) -> None:
        """No more ROUND messages will be put in."""
        self._sealed = True
        self._wake_all()

    def held(self) -> dict[Key, Message]:
        """The ROUND messages."""
        return {k: message for k, message in self._messages.copy().items() if k.kind == Kind.ROUND}

    def depart(self, node: int, rounds: int | None) -> None:
        self.left[node] = rounds
        self._wake_all()

    def has(self, keys: Iterable[Key]) -> bool:
        return all(map(self._messages.__contains__, keys))

    def poll(self, keys: Sequence[Key], since: float, seconds: float) -> list[Message] | None:
        """These messages, which are of one kind and round, if all come within `seconds`.

        They stay in the mailbox. It raises if they never will come, or if nothing has arrived for
        `stall_timeout`, counted from no earlier than `since` on `time.monotonic`'s clock.

        After a failure, ROUND messages are returned on every survivor if any of them holds each,
        and else the failure is raised on all. An error that came before the failure is no such
        verdict: abort the run with it, and poll again.
        """
        deadline = time.monotonic() + seconds

        def ready() -> bool:
            return self.has(keys) or self._obstacle(keys[0]) is not None

        while True:
            # First, as a message can arrive just ahead of the news that no more will.
            obstacle = self._obstacle(keys[0]) if keys else None
            found = [message for message in map(self._messages.get, keys) if message]
            if len(found) == len(keys):
                return found
            if keys[0].kind == Kind.ROUND and keys[0].round < self.released:
                return None  # A signal handler has finished this round while we waited.
            if obstacle is not None:
                raise obstacle
            now, stalls = time.monotonic(), max(since, self.progressed) + self._stall_timeout
            if self._failures:
                stalls = math.inf  # The flush has its own bounds.
            if now >= stalls:
                raise ThinwireError(self._stall_report())
            if now >= deadline:
                return None
            self._sleep(ready, min(stalls, deadline) - now, keys)

    def take(self, keys: Sequence[Key]) -> list[Message]:
        """Wait for all these messages as `poll` does, and remove them."""
        messages = self.poll(keys, time.monotonic(), math.inf)
        assert messages is not None, "they were released"
        self.discard(keys)
        return messages

    def discard(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._messages.pop(key, None)

    def release(self, round: int) -> None:
        """Forget the ROUND messages of the rounds before this one."""
        self.released = max(self.released, round)
        self.discard([key for key in self.held() if key.round < round])

    def wait_until(self, done: Callable[[], bool], seconds: float = math.inf) -> None:
        """Wait until departures make `done` true, the run fails or time is up."""
        deadline = time.monotonic() + seconds

        def ready() -> bool:
            return done() or self.failure is not None

        while not ready() and (left := deadline - time.monotonic()) > 0:
            self._sleep(ready, left)

    def _sleep(self, ready: Callable[[], bool], seconds: float, keys: Sequence[Key] = ()) -> None:
        """Until all `keys` are here or there is news. Whoever wakes a waiter also removes it."""
        waiter: SimpleQueue[None] = SimpleQueue()
        self._waiters[waiter] = frozenset(keys)
        try:
            if not ready():
                waiter.get(timeout=min(seconds, 1.0))  # Windows runs no signal handler in a wait.
        except Empty:
            pass
        finally:
            self._waiters.pop(waiter, None)

    def _wake_all(self) -> None:
        for waiter in self._waiters.copy():
            waiter.put(None)
            self._waiters.pop(waiter, None)

    def _obstacle(self, key: Key) -> ThinwireError | None:
        """Why this message, if it is not here, will never be."""
        if self._failures:
            return self.failure if self._sealed or key.kind != Kind.ROUND else None
        for node, rounds in self.left.copy().items():
            if rounds is not None and (key.kind != Kind.ROUND or key.round >= rounds):
                return PeerLost(
                    node, f"{self._labels[node]} left after {rounds} rounds, without finish()"
                )
        return None

    def _stall_report(self) -> str:
        places = (f"{who} at round {n}" for who, n in zip(self._labels, self.rounds, strict=True))
        return (
            f"no progress for {self._stall_timeout:g} s, though all ranks are alive: "
            f"{', '.join(places)}. Each rank must call optimizer.step() or sync.skip() as often "
            "as the others, or else sync.finish(). If a rank needs this long, raise stall_timeout."
        )
