"""Sums chunks on their way to a root. What does not fit the merged message waits here."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from thinwire.compress import wire
from thinwire.compress.compressor import Compressor
from thinwire.compress.entries import Blocks, Entries, Update
from thinwire.compress.residual import HostResidual
from thinwire.compress.rules import EntropyRule
from thinwire.net.mesh import Mesh
from thinwire.net.message import Key, Kind, Message
from thinwire.rounds.notes import Notes, seal, unseal
from thinwire.rounds.routes import Routes
from thinwire.rounds.transfers import VERSIONS, Chunk, Program


@dataclass
class Leftover:
    """One chunk's residual at one node, already scaled as a part of the mean."""

    residual: HostResidual
    compressor: Compressor = field(default_factory=lambda: Compressor(EntropyRule()))


class Merger:
    """One node's part in the merge trees. It works on the mesh's thread."""

    def __init__(self, mesh: Mesh, routes: Routes, shares: Sequence[float]) -> None:
        self._mesh, self._routes, self._shares = mesh, routes, shares
        self.leftovers: dict[Chunk, Leftover] = {}
        self._programs: dict[int, Program] = {}
        self._inputs: dict[tuple[int, int], list[Message]] = {}
        self._parent: dict[int, int] = {}
        self._children: dict[int, int] = {}
        self._summing: dict[int, set[int]] = {}
        for tree in routes.merge_trees:
            up = [(routes.number[a], routes.number[b]) for a, b in routes.trees[tree].up]
            if mesh.node in dict(up):
                self._parent[tree] = dict(up)[mesh.node]
            self._children[tree] = sum(parent == mesh.node for _, parent in up)
            self._summing[tree] = {parent for _, parent in up}
        mesh.handlers[Kind.UP] = self._receive

    def learn(self, program: Program) -> None:
        """Be ready for this program's messages, some of which may have come already."""
        last = (program.version - 1) % VERSIONS
        self._programs = {v: old for v, old in self._programs.items() if v == last}
        self._programs[program.version % VERSIONS] = program
        for place in list(self._inputs):
            self._merge_if_whole(place)

    def contribute(self, tree: int, message: Message) -> None:
        """Start this worker's own part on its way up."""
        if self._children[tree]:
            self._receive(message)
        else:
            self._send_up(tree, message.key, message.payload, message.mark)

    def _send_up(self, tree: int, key: Key, payload: bytes | memoryview, mark: int) -> None:
        self._mesh.send(self._parent[tree], key, payload, mark, self._routes.merge_follows_links)

    def _receive(self, message: Message) -> None:
        place = message.key.round, message.key.slot
        self._inputs.setdefault(place, []).append(message)
        self._merge_if_whole(place)

    def _merge_if_whole(self, place: tuple[int, int]) -> None:
        mesh, inputs = self._mesh, self._inputs[place]
        program = self._programs.get(inputs[0].mark % VERSIONS)
        if program is None:
            return
        transfer = program.transfers[place[1]]
        assert transfer.chunk is not None
        tree = transfer.chunk[0]
        if len(inputs) < self._children[tree] + (mesh.node < mesh.workers):
            return
        del self._inputs[place]

        # To this node each block is a tensor of its own, which encodes the same.
        blocks = Blocks.whole(transfer.blocks.hi - transfer.blocks.lo)
        parts, size = [], 0
        notes: Notes = {}
        for message in sorted(inputs, key=lambda message: message.key.origin):
            origin, (data, more) = message.key.origin, unseal(message)
            scaled = origin != mesh.node and origin in self._summing[tree]
            parts.append((wire.decode(data, blocks), 1.0 if scaled else self._shares[origin]))
            notes, size = notes | more, max(size, len(data))
        payload, mark = seal(self._sum(transfer.chunk, blocks, parts, size), notes, program.version)
        if tree in self._parent:
            self._send_up(tree, Key(Kind.UP, mesh.node, *place), payload, mark)
        else:
            mesh.spread([(tree, len(payload))], Key(Kind.ROUND, mesh.node, *place), payload, mark)

    def _sum(
        self, chunk: Chunk, blocks: Blocks, parts: list[tuple[Update, float]], size: int
    ) -> bytes | memoryview:
        """The merged message: lossless if its parts are, and else no larger than the largest."""
        dense = [(part, scale) for part, scale in parts if not isinstance(part, Entries)]
        if dense:
            message, total = wire.dense_message(blocks.size)
            np.multiply(dense[0][0], np.float32(dense[0][1]), out=total)
            for values, scale in dense[1:]:
                total += np.float32(scale) * values
            if chunk in self.leftovers:
                total += self.leftovers.pop(chunk).residual.values
            return message
        if size == len(wire.EMPTY):
            return wire.EMPTY
        if chunk not in self.leftovers:
            self.leftovers[chunk] = Leftover(HostResidual(blocks.hi))
        leftover = self.leftovers[chunk]
        for part, scale in parts:
            leftover.residual.add(part, scale)
        leftover.residual.measure()
        quantised = leftover.compressor.compress(leftover.residual, blocks, size)
        leftover.residual.add(quantised.entries, -1)
        return wire.encode(quantised, blocks, blocks.tensor)
