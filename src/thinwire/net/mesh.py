"""One node's place in a run: a thread that sends, forwards and receives, and watches the peers."""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from thinwire.errors import ThinwireError
from thinwire.net.forwarding import Forwarder
from thinwire.net.link import Link
from thinwire.net.links import Links
from thinwire.net.linkstate import PULSES
from thinwire.net.mailbox import Mailbox
from thinwire.net.membership import Membership
from thinwire.net.message import Key, Message
from thinwire.net.routing import Edge, Routing
from thinwire.net.transport import Transport


class Mesh:
    """Nodes 0 to `workers` - 1 are the ranks, and any others are relays.

    Only the thread touches the links. Other threads hand it work through `call`, which is one
    append to a queue: so a method that an exception cuts short has done all its work or none.
    The thread ends, and closes the transport, once this node has left or a failure is settled.
    """

    def __init__(
        self,
        node: int,
        labels: Sequence[str],
        workers: int,
        transport: Transport,
        timeout: float,
        stall_timeout: float,
    ) -> None:
        self.node, self.labels, self.workers = node, labels, workers
        self.on_loopback = False
        self.mailbox = Mailbox(labels, stall_timeout)
        self._links = Links(node, labels, transport, timeout)
        self._forwarder = Forwarder(self._links, workers, self.mailbox)
        self._membership = Membership(self._links, self._forwarder, workers, self.mailbox)
        self._calls: deque[Callable[[], None]] = deque()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="thinwire", daemon=True)
        self._thread.start()

    @property
    def handlers(self) -> dict[int, Callable[[Message], None]]:
        """Kinds of message that are dealt with on the thread, and not put in the mailbox."""
        return self._forwarder.handlers

    @property
    def links(self) -> dict[int, Link]:
        """The link to each peer that this node has a connection to."""
        return {peer: self._links.to[peer] for peer in self._links.neighbours}

    @property
    def edges(self) -> frozenset[Edge]:
        """The pairs that could talk at the start."""
        rows = enumerate(self._links.state.neighbours)
        return frozenset((a, b) for a, row in rows for b in row)

    @property
    def timeout(self) -> float:
        return self._links.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._links.timeout = seconds

    def call(self, work: Callable[[], None]) -> None:
        """Run `work` on the thread, after all that was handed to it before.

        Once the thread has ended, the caller runs it.
        """
        if threading.current_thread() is self._thread:
            return work()
        self._calls.append(work)
        self._links.transport.wake()
        if self._stopped:
            self._thread.join()
            self._work()

    def quiesce(self) -> None:
        """Wait until the thread has done all the work that was handed to it.

        After a failure, it has by then also called `handlers[Kind.UP]` for the last time.
        """
        done: SimpleQueue[None] = SimpleQueue()
        self.call(partial(done.put, None))
        while True:
            with suppress(Empty):
                return done.get(timeout=1.0)
            if not self._thread.is_alive():  # As in a child process.
                return

    def connect(self, neighbours: Sequence[Collection[int]]) -> None:
        """Keep the connections between these neighbours, and watch them from now on."""
        self.call(partial(self._links.connect, neighbours))
        self.quiesce()

    def route(self, routing: Routing) -> None:
        """Follow these tables for all that is sent from now on."""
        self.call(partial(self._forwarder.route, routing))

    def send(
        self,
        target: int,
        key: Key,
        payload: bytes | memoryview,
        mark: int = 0,
        direct: bool = False,
    ) -> None:
        """Send to one node: by the best path, or if `direct` by the link to it."""
        self.call(partial(self._forwarder.send, target, Message(key, mark, payload, 0.0), direct))

    def spread(
        self, cuts: Sequence[tuple[int, int]], key: Key, payload: bytes | memoryview, mark: int = 0
    ) -> None:
        """Send a ROUND message to all workers, this one too. A worker's repeats are ignored.

        Each (tree, end) of `cuts` carries the bytes from the last end to its own.
        """
        message = Message(key, mark, payload, time.perf_counter())
        self.call(partial(self._forwarder.spread, cuts, message))

    def abort(self, error: ThinwireError) -> ThinwireError:
        """End the run on every node, with a flush. Returns the error that came first."""
        self.call(partial(self._membership.fail, error))
        return self.mailbox.fail(error)

    def close(self, rounds: int | None = None) -> None:
        """Leave: having finished, or else after `rounds` whole rounds. Returns in bounded time."""
        self.call(partial(self._membership.leave, rounds))
        self._thread.join()

    def all_workers_left(self) -> bool:
        return self._membership.all_workers_left()

    def traffic(self) -> tuple[int, int]:
        """The bytes sent and received, forwarded ones included."""
        links = self._links.to.values()
        return sum(k.bytes_sent for k in links), sum(k.bytes_received for k in links)

    def start_timing(self) -> None:
        """Time the links' work on all that is handed to this node from now on."""

        def work() -> None:
            for link in self.links.values():
                link.start_timing()

        self.call(work)

    def stop_timing(self) -> float | None:
        """The seconds of the busiest link, or None if it is too soon to tell."""
        watches = [k.stopwatch for peer, k in self.links.items() if peer not in self.mailbox.left]
        for watch in watches:
            watch.running = False
        if not all(watch.settled for watch in watches):
            return None
        return max((watch.busy for watch in watches), default=0.0)

    def _run(self) -> None:
        links, ticked = self._links, time.monotonic()
        try:
            while self._membership.running(now := time.monotonic()):
                busy = not links.connected or self.node in self.mailbox.left
                interval = min(links.timeout / PULSES / 4, 0.02 if busy else 0.5)
                try:
                    if now - ticked >= interval:
                        seconds, ticked = now - ticked, now
                        if lost := links.tick(seconds):
                            self._membership.lose(lost)
                    self._receive(max(ticked + interval - now, 0.001))
                except Exception as error:
                    self._crash(error)
                    self._work()
        finally:
            self._stopped = True
            links.exclude(links.to)
            self._work()
            self.mailbox.seal()
            links.transport.close()

    def _receive(self, seconds: float) -> None:
        frames = self._links.transport.receive(seconds)
        self._work()  # Our own messages leave first, and routes are in force before they are used.
        now = time.monotonic()
        for peer, frame in frames:
            if (contents := self._links.receive(peer, frame)) is not None:
                self.mailbox.progressed = now
                if contents:
                    self._forwarder.receive(contents)

    def _work(self) -> None:
        while self._calls:
            try:
                self._calls.popleft()()
            except Exception as error:
                self._crash(error)

    def _crash(self, error: Exception) -> None:
        """Whatever went wrong, no rank may be left waiting."""
        self._membership.fail(ThinwireError(f"{self.labels[self.node]} failed: {error!r}"))
