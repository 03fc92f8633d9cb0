"""One node's place in a run: a thread that sends, forwards and receives, and watches the peers."""

import json
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from thinwire.errors import FrameError, PeerLost, ThinwireError
from thinwire.net.link import Link
from thinwire.net.mailbox import Mailbox
from thinwire.net.message import MAX_PIECE, NO_TREE, Assembler, Key, Kind, Message, Piece
from thinwire.net.routing import Edge, Routing
from thinwire.net.transport import Transport

_LEFT, _FAILED = 0, 1  # The slots of notices.
_GRACE = 2.0  # Seconds for which a node that leaves abruptly still tries to tell the others.


class Mesh:
    """Nodes 0 to `workers` - 1 are the ranks, and any others are relays.

    Only the thread touches the links. Other threads hand it work through `call`.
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
        self.node, self.labels, self.workers, self.timeout = node, labels, workers, timeout
        self.links = {p: Link(p, transport) for p in range(len(labels)) if p != node}
        self.edges: frozenset[Edge] = frozenset()
        """The pairs that can talk. Until it is set, links are greeted and not watched."""
        self.on_loopback = False
        self.routing = Routing({peer: peer for peer in self.links})
        self.mailbox = Mailbox(labels, stall_timeout)
        self.handlers: dict[int, Callable[[Message], None]] = {Kind.NOTICE: self._on_notice}
        """Kinds of message that are dealt with on the thread, and not put in the mailbox."""
        self._transport, self._assembler = transport, Assembler()
        self._calls: deque[Callable[[], None]] = deque()
        self._notices: set[Key] = set()
        self._watched = time.monotonic()
        self._closing = self._stopped = False
        self._thread = threading.Thread(target=self._run, name="thinwire", daemon=True)
        self._thread.start()

    def call(self, work: Callable[[], None]) -> None:
        """Run `work` on the thread, after all that was handed to it before."""
        if threading.current_thread() is self._thread:
            work()
        else:
            self._calls.append(work)
            self._transport.wake()

    def connect(self, edges: frozenset[Edge], routing: Routing) -> None:
        """Keep the links among `edges`, and begin to watch them. Returns when that is done."""
        done = threading.Event()

        def work() -> None:
            unused = [peer for peer in self.links if (self.node, peer) not in edges]
            self.links = {p: link for p, link in self.links.items() if p not in unused}
            self.edges = edges
            done.set()
            for peer in unused:
                self._transport.hang_up(peer)

        self.route(routing)
        self.call(work)
        done.wait()

    def route(self, routing: Routing) -> None:
        """Follow these tables from now on."""
        self.routing = routing
        for peer, link in self.links.items():
            link.window = routing.windows.get(peer, link.window)

    def send(
        self,
        target: int,
        key: Key,
        payload: bytes | memoryview,
        mark: int = 0,
        direct: bool = False,
    ) -> None:
        """Send to one node: by the best path, or if `direct` by the link to it."""
        pieces = self._cut(key, mark, NO_TREE, payload, 0, len(payload))

        def work() -> None:
            for piece in pieces:
                self._pass(piece, target, direct)

        self.call(work)

    def spread(
        self, cuts: Sequence[tuple[int, int]], key: Key, payload: bytes | memoryview, mark: int = 0
    ) -> None:
        """Send to all workers, this one too.

        Each (tree, end) of `cuts` carries the bytes from the last end to its own. A call that is
        cut short sends all or nothing, and a ROUND message that is spread again is sent only once.
        """
        rows, start = [], 0
        for tree, end in cuts:
            rows.append(self._cut(key, mark, tree, payload, start, end))
            start = end
        # Trees take turns by their shares, so that all start at once on a link that they share.
        turns = [(i / len(row), piece) for row in rows for i, piece in enumerate(row)]
        turns.sort(key=lambda turn: turn[0])

        def work() -> None:
            if self.mailbox.has([key]) or key.round < self.mailbox.released:
                return
            for _, piece in turns:
                self._branch(piece)
            if self.node < self.workers:
                self.mailbox.put(Message(key, mark, payload, time.perf_counter()))

        self.call(work)

    def abort(self, error: ThinwireError) -> ThinwireError:
        """End the run on every node. Returns the error that came first."""
        if self.mailbox.fail(error):
            lost = error.rank if isinstance(error, PeerLost) else None
            self._announce(_FAILED, {"text": str(error)[:4000], "lost": lost})
        assert self.mailbox.failure is not None
        return self.mailbox.failure

    def close(self, rounds: int | None = None) -> None:
        """Leave: having finished, or else after `rounds` whole rounds. Returns in bounded time."""
        if self._closing:
            return
        self._closing = True
        mailbox = self.mailbox
        self._announce(_LEFT, {"rounds": rounds})
        # Others' last messages may have to pass through this node.
        forwards = any(hop != target for target, hop in self.routing.next_hop.items())
        patience = self.timeout if rounds is None else _GRACE * forwards
        mailbox.wait_until(self.all_workers_left, patience)
        self.call(self._ask_all)
        began = time.monotonic()
        while self._thread.is_alive() and (self._calls or self._owed()):
            if mailbox.failure is not None and time.monotonic() > began + _GRACE:
                break
            time.sleep(0.002)
        self._stopped = True
        self._transport.wake()
        self._thread.join()

    def all_workers_left(self) -> bool:
        return all(rank in self.mailbox.left for rank in range(self.workers))

    def traffic(self) -> tuple[int, int]:
        """The bytes sent and received, forwarded ones included."""
        links = self.links.values()
        return sum(k.bytes_sent for k in links), sum(k.bytes_received for k in links)

    def start_timing(self) -> None:
        """Time the links' work on all that is handed to this node from now on."""
        for link in self.links.values():
            self.call(link.start_timing)

    def stop_timing(self) -> float | None:
        """The seconds of the busiest link, or None if it is too soon to tell."""
        watches = [k.stopwatch for peer, k in self.links.items() if peer not in self.mailbox.left]
        for watch in watches:
            watch.running = False
        if not all(watch.settled for watch in watches):
            return None
        return max((watch.busy for watch in watches), default=0.0)

    def _owed(self) -> bool:
        """Whether a peer that is still there has yet to confirm something."""
        now = time.monotonic()
        return any(
            not link.settled
            and now - (link.heard or 0) < (0.5 if peer in self.mailbox.left else self.timeout)
            for peer, link in self.links.items()
        )

    def _ask_all(self) -> None:
        for link in self.links.values():
            link.beat(ask=True)

    def _cut(
        self, key: Key, mark: int, tree: int, payload: bytes | memoryview, start: int, end: int
    ) -> list[Piece]:
        routes = self.routing if tree == NO_TREE else self.routing.branch(tree)
        most = min(routes.piece_bytes, MAX_PIECE)
        data, count = memoryview(payload), max(math.ceil((end - start) / most), 1)
        ends = [start + (end - start) * i // count for i in range(count + 1)]
        return [
            Piece(key, mark, self.node, tree, ends[i], len(data), data[ends[i] : ends[i + 1]])
            for i in range(count)
        ]

    def _pass(self, piece: Piece, target: int, direct: bool) -> None:
        if target == self.node:
            return self._accept(piece)
        hop = target if direct and target in self.links else self.routing.next_hop.get(target)
        if hop not in self.links:
            raise FrameError(f"a piece is for node {target}, which cannot be reached")
        key = piece.key
        urgency = (key.round, key.slot) if key.kind <= Kind.UP else (-1, 0)
        self.links[hop].send(urgency, (piece._replace(target=target).header(), piece.data))

    def _branch(self, piece: Piece) -> None:
        branch = self.routing.branch(piece.tree)
        for child in branch.children:
            self._pass(piece, child, branch.direct)

    def _accept(self, piece: Piece) -> None:
        key, mailbox = piece.key, self.mailbox
        if key.origin >= len(self.labels):
            raise FrameError(f"a piece comes from node {key.origin}, which is not in the run")
        if key.kind <= Kind.UP:
            mailbox.rounds[key.origin] = max(mailbox.rounds[key.origin], key.round + 1)
        if piece.tree != NO_TREE:
            self._branch(piece)
            if self.node >= self.workers:
                return
        if (payload := self._assembler.add(piece)) is not None:
            message = Message(key, piece.mark, payload, time.perf_counter())
            self.handlers.get(key.kind, mailbox.put)(message)

    def _announce(self, slot: int, notice: dict[str, object]) -> None:
        key = Key(Kind.NOTICE, self.node, 0, slot)
        self.call(partial(self._on_notice, Message(key, 0, json.dumps(notice).encode(), 0.0)))

    def _on_notice(self, message: Message) -> None:
        """Act on a notice once, and pass it to the neighbours that its origin cannot reach."""
        key = message.key
        if key in self._notices:
            return
        self._notices.add(key)
        for peer in self.links:
            if key.origin == self.node or (
                (key.origin, peer) not in self.edges and peer != key.origin
            ):
                self.send(peer, key, message.payload, direct=True)
        notice = json.loads(bytes(message.payload))
        if key.slot == _LEFT:
            self.mailbox.depart(key.origin, notice["rounds"])
        elif notice["lost"] is None:
            self.mailbox.fail(ThinwireError(notice["text"]))
        else:
            self.mailbox.fail(PeerLost(notice["lost"], notice["text"]))

    def _run(self) -> None:
        due = 0.0
        while not self._stopped:
            try:
                for peer, frame in self._transport.receive(max(due - time.monotonic(), 0.001)):
                    self._on_frame(peer, frame)
                while self._calls:
                    try:
                        self._calls[0]()
                    finally:
                        self._calls.popleft()  # Only now, so that `close` waits for it.
                if time.monotonic() >= due:
                    due = time.monotonic() + self._watch()
            except Exception as error:  # Whatever went wrong, no rank may be left waiting.
                self.abort(ThinwireError(f"{self.labels[self.node]} failed: {error!r}"))
        self._transport.close()

    def _on_frame(self, peer: int, frame: bytes) -> None:
        link = self.links.get(peer)
        if link is not None and (contents := link.receive(frame)):
            self.mailbox.progressed = time.monotonic()
            piece = Piece.parse(contents)
            self._pass(piece, piece.target, direct=False)

    def _watch(self) -> float:
        """Send heartbeats and look for silence. Returns the seconds until the next look."""
        now, pulse = time.monotonic(), self.timeout / 16
        away, self._watched = now - self._watched, now
        if not self.edges:
            for link in self.links.values():
                if link.heard is None and now - link.spoke > 0.25:
                    link.beat(ask=True)
            return 0.02
        present = [link for peer, link in self.links.items() if peer not in self.mailbox.left]
        for link in present:
            if away > 4 * pulse:  # This machine slept, and that silence was not the peer's.
                link.heard = min((link.heard or 0) + away, now)
            if now - link.spoke >= (pulse if link.settled else min(pulse, 1.0)):
                link.beat(ask=not link.settled)
        quietest = min(present, key=lambda link: link.heard or 0, default=None)
        if quietest is not None and now - (quietest.heard or 0) > self.timeout - pulse:
            who = self.labels[quietest.peer]
            self.abort(
                PeerLost(
                    quietest.peer,
                    f"{who} is lost: {self.labels[self.node]} has not heard from it in "
                    f"{self.timeout:g} s",
                )
            )
        return min(pulse / 2, 0.5)
