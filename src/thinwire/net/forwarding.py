"""Messages leave in pieces, follow the routing tables, and are put together where they arrive."""

import time
from collections.abc import Callable, Sequence

from thinwire.errors import FrameError
from thinwire.net.link import URGENT
from thinwire.net.links import Links
from thinwire.net.mailbox import Mailbox
from thinwire.net.message import MAX_PIECE, NO_TREE, Assembler, Kind, Message, Piece
from thinwire.net.routing import Routing

_UP = int(Kind.UP)


class Forwarder:
    """Only the network thread may call it."""

    def __init__(self, links: Links, workers: int, mailbox: Mailbox) -> None:
        self._links, self._node, self._mailbox = links, links.node, mailbox
        self._is_worker = links.node < workers
        self.routing = Routing({peer: peer for peer in links.to})
        self.handlers: dict[int, Callable[[Message], None]] = {}
        self._assembler = Assembler()
        self._frozen = False

    def route(self, routing: Routing) -> None:
        self.routing = routing
        for peer, window in routing.windows.items():
            self._links.to[peer].queue.window = window

    def freeze(self) -> None:
        """From now on no part of a round is sent, passed on or taken in."""
        self._frozen = True
        for link in self._links.to.values():
            link.queue.keep_urgent()

    def send(self, target: int, message: Message, direct: bool) -> None:
        for piece in self._cut(message, NO_TREE, 0, len(message.payload)):
            self._pass(piece, target, direct)

    def send_on_link(self, target: int, message: Message) -> None:
        """Send without the routing tables, so that it arrives whatever becomes of other nodes."""
        for piece in self._cut(message, NO_TREE, 0, len(message.payload)):
            self._links.to[target].send(URGENT, (piece.header(target), piece.data))

    def spread(self, cuts: Sequence[tuple[int, int]], message: Message) -> None:
        key, mailbox = message.key, self._mailbox
        if self._frozen or mailbox.has([key]) or key.round < mailbox.released:
            return
        turns, start = [], 0
        for tree, end in cuts:
            row = self._cut(message, tree, start, end)
            turns += [(i / len(row), piece) for i, piece in enumerate(row)]
            start = end
        if len(cuts) > 1:
            # Trees take turns by their shares, so that all start at once on a link that they share.
            turns.sort(key=lambda turn: turn[0])
        for _, piece in turns:
            self._branch(piece)
        if self._is_worker:
            mailbox.put(message)

    def receive(self, contents: memoryview) -> None:
        piece = Piece.parse(contents)
        self._pass(piece, piece.target, direct=False)

    def _cut(self, message: Message, tree: int, start: int, end: int) -> list[Piece]:
        routes = self.routing if tree == NO_TREE else self.routing.branch(tree)
        count = -((start - end) // min(routes.piece_bytes, MAX_PIECE)) or 1
        key, mark, data, pieces = message.key, message.mark, memoryview(message.payload), []
        for i in range(count):
            lo, hi = start + (end - start) * i // count, start + (end - start) * (i + 1) // count
            pieces.append(Piece(key, mark, self._node, tree, lo, len(data), data[lo:hi]))
        return pieces

    def _pass(self, piece: Piece, target: int, direct: bool) -> None:
        key, links = piece.key, self._links
        of_a_round = key.kind <= _UP
        if of_a_round and self._frozen:
            return
        if target == self._node:
            return self._accept(piece)
        direct = direct and target in links.state.neighbours[self._node]
        link = links.to.get(target if direct else self.routing.next_hop.get(target, -1))
        if link is None:
            raise FrameError(f"a piece is for node {target}, which cannot be reached")
        urgency = (key.round, key.slot) if of_a_round else URGENT
        link.send(urgency, (piece.header(target), piece.data))

    def _branch(self, piece: Piece) -> None:
        branch = self.routing.branch(piece.tree)
        for child in branch.children:
            self._pass(piece, child, branch.direct)

    def _accept(self, piece: Piece) -> None:
        key, mailbox = piece.key, self._mailbox
        if key.origin >= len(mailbox.rounds):
            raise FrameError(f"a piece comes from node {key.origin}, which is not in the run")
        if key.kind <= _UP and key.round >= mailbox.rounds[key.origin]:
            mailbox.rounds[key.origin] = key.round + 1
        if piece.tree != NO_TREE:
            self._branch(piece)
            if not self._is_worker:
                return
        if (payload := self._assembler.add(piece)) is not None:
            message = Message(key, piece.mark, payload, time.perf_counter())
            self.handlers.get(key.kind, mailbox.put)(message)
