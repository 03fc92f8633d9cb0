"""Sums chunks on their way to a root. What does not fit the merged message waits here."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from thinwire.compress import feedback, wire
from thinwire.compress.compressor import Compressor
from thinwire.compress.entries import Blocks, Entries, Update
from thinwire.compress.residual import HostResidual
from thinwire.compress.rules import EntropyRule
from thinwire.net.mesh import Mesh
from thinwire.net.message import Key, Kind, Message
from thinwire.rounds.notes import EPOCHS, Notes, seal, unseal
from thinwire.rounds.routes import Routes
from thinwire.rounds.transfers import Chunk, TransferPlan

type Place = tuple[int, int]  # A round and a slot.
type Part = tuple[Update, float]


@dataclass
class MergeResidual:
    """One chunk's residual at one node, already scaled as a part of the mean."""

    residual: HostResidual
    compressor: Compressor = field(default_factory=lambda: Compressor(EntropyRule()))


class Merger:
    """One node's part in the merge trees. It works on the mesh's thread."""

    def __init__(self, mesh: Mesh, routes: Routes, shares: Sequence[float]) -> None:
        self._mesh, self._routes, self._shares = mesh, routes, shares
        self.residuals: dict[Chunk, MergeResidual] = {}
        self._plans: dict[int, TransferPlan] = {}
        self._inputs: dict[Place, list[Message]] = {}
        self._journal: dict[Place, tuple[Chunk, MergeResidual, list[Part]]] = {}
        """What the last round's merges added to the residuals."""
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

    @property
    def servers(self) -> list[int]:
        """The nodes that sum, and train nothing."""
        return sorted(
            {n for nodes in self._summing.values() for n in nodes if n >= self._mesh.workers}
        )

    def energy(self) -> float:
        """The sum of the residuals' squares. No merge may be under way."""
        for held in self.residuals.values():
            held.residual.measure()
        return float(sum(held.residual.moments[:, 1].sum() for held in self.residuals.values()))

    def learn(self, epoch: int, plan: TransferPlan) -> None:
        """Be ready for this epoch's messages, some of which may have come already."""
        self._plans = dict(list(self._plans.items())[-1:]) | {epoch % EPOCHS: plan}
        for place in list(self._inputs):
            self._merge_if_whole(place)

    def contribute(self, tree: int, message: Message) -> None:
        """Start this worker's own part on its way up."""
        if self._children[tree]:
            self._receive(message)
        else:
            self._send_up(tree, message.key, message.payload, message.mark)

    def take_back(self, number: int, first: int) -> None:
        """Undo the merges of round `number` from slot `first` on, as their senders will."""
        for place in [place for place in self._journal if place >= (number, first)]:
            chunk, held, parts = self._journal.pop(place)
            self.residuals[chunk] = held
            for part, scale in parts:
                held.residual.add(part, -scale)

    def _send_up(self, tree: int, key: Key, payload: bytes | memoryview, mark: int) -> None:
        self._mesh.send(self._parent[tree], key, payload, mark, self._routes.merge_follows_links)

    def _receive(self, message: Message) -> None:
        place = message.key.round, message.key.slot
        self._inputs.setdefault(place, []).append(message)
        self._merge_if_whole(place)

    def _merge_if_whole(self, place: Place) -> None:
        mesh, inputs = self._mesh, self._inputs[place]
        if (plan := self._plans.get(inputs[0].mark % EPOCHS)) is None:
            return
        transfer = plan.transfers[place[1]]
        assert transfer.chunk is not None
        tree = transfer.chunk[0]
        if len(inputs) < self._children[tree] + (mesh.node < mesh.workers):
            return
        del self._inputs[place]
        if self._journal and next(iter(self._journal))[0] < place[0]:
            self._journal = {}

        # To this node each block is a tensor of its own, which encodes the same.
        blocks = Blocks.whole(transfer.blocks.hi - transfer.blocks.lo)
        parts, size = [], 0
        notes: Notes = {}
        for message in sorted(inputs, key=lambda message: message.key.origin):
            origin, (data, more) = message.key.origin, unseal(message)
            scaled = origin != mesh.node and origin in self._summing[tree]
            parts.append((wire.decode(data, blocks), 1.0 if scaled else self._shares[origin]))
            notes, size = notes | more, max(size, len(data))
        payload, mark = seal(
            self._sum(place, transfer.chunk, blocks, parts, size), notes, inputs[0].mark
        )
        if tree in self._parent:
            self._send_up(tree, Key(Kind.UP, mesh.node, *place), payload, mark)
        else:
            mesh.spread([(tree, len(payload))], Key(Kind.ROUND, mesh.node, *place), payload, mark)

    def _sum(
        self, place: Place, chunk: Chunk, blocks: Blocks, parts: list[Part], size: int
    ) -> bytes | memoryview:
        """The merged message: lossless if a part is, and else no larger than the largest."""
        if dense := [(part, scale) for part, scale in parts if not isinstance(part, Entries)]:
            message, total = wire.dense_message(blocks.size, dense[0][0].dtype)
            np.multiply(dense[0][0], total.dtype.type(dense[0][1]), out=total)
            for values, scale in dense[1:]:
                total += total.dtype.type(scale) * values
            if (held := self.residuals.pop(chunk, None)) is not None:
                total += held.residual.values
                self._journal[place] = chunk, held, []
            return memoryview(wire.trimmed(message, blocks))
        if size == len(wire.EMPTY):
            return wire.EMPTY
        if chunk not in self.residuals:
            self.residuals[chunk] = MergeResidual(HostResidual(blocks.hi))
        held = self.residuals[chunk]
        for part, scale in parts:
            held.residual.add(part, scale)
        sent = feedback.take(held.residual, held.compressor, size)
        self._journal[place] = chunk, held, [*parts, (sent.update, -1.0)]
        return sent.message
