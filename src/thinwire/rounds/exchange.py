"""Runs a program over a plan: encoded transfers go out, and the updates to apply come back."""

import json
from collections.abc import Iterator, Sequence
from functools import partial

from thinwire.compress import wire
from thinwire.compress.entries import Update
from thinwire.errors import FrameError
from thinwire.net.mesh import Mesh
from thinwire.net.message import Key, Kind, Message
from thinwire.rounds.merge import Merger
from thinwire.rounds.notes import Note, Notes, seal, unseal
from thinwire.rounds.routes import Routes
from thinwire.rounds.transfers import VERSIONS, Program
from thinwire.route.topology import Topology


class Exchange:
    """One worker's side. `shares` are the ranks' parts in the mean, and sum to 1."""

    def __init__(
        self, mesh: Mesh, network: Topology, routes: Routes, shares: Sequence[float]
    ) -> None:
        self.mesh, self.network, self.routes, self.shares = mesh, network, routes, shares
        self.merger = Merger(mesh, routes, shares)
        self._announced: Program | None = None

    @property
    def forwards(self) -> bool:
        """Whether other ranks' updates pass through this one."""
        me, trees = self.routes.names[self.mesh.node], self.routes.trees
        return any(a == me and (t.up or t.source != me) for t in trees for a, _ in t.edges + t.up)

    def post(
        self, program: Program, number: int, slot: int, update: bytes | memoryview, note: Note
    ) -> None:
        """Send this rank's part of one transfer of round `number`. Does not block."""
        mesh, chunk = self.mesh, program.transfers[slot].chunk
        if program is not self._announced:
            self._announce(program)
        mesh.mailbox.rounds[mesh.node] = number + 1
        payload, mark = seal(update, {mesh.node: note} if note else {}, program.version)
        if chunk is None:
            cuts = self.routes.cuts(mesh.node, len(payload))
            mesh.spread(cuts, Key(Kind.ROUND, mesh.node, number, slot), payload, mark)
        else:
            message = Message(Key(Kind.UP, mesh.node, number, slot), mark, payload, 0.0)
            mesh.call(partial(self.merger.contribute, chunk[0], message))

    def keys(self, program: Program, number: int, slot: int) -> list[Key]:
        """The messages that make up one transfer's result."""
        chunk = program.transfers[slot].chunk
        if chunk is None:
            return [Key(Kind.ROUND, rank, number, slot) for rank in range(self.mesh.workers)]
        root = self.routes.number[self.routes.trees[chunk[0]].source]
        return [Key(Kind.ROUND, root, number, slot)]

    def read(
        self, program: Program, slot: int, messages: Sequence[Message]
    ) -> tuple[Iterator[tuple[Update, float]], Notes]:
        """The updates that those messages hold, each with its scale, and their notes.

        Updates are decoded one at a time, as they are far larger than their messages.
        """
        transfer, parts = program.transfers[slot], []
        notes: Notes = {}
        for message in messages:
            origin, (data, more) = message.key.origin, unseal(message)
            if message.mark % VERSIONS != program.version % VERSIONS:
                raise FrameError(f"{self.mesh.labels[origin]} follows another schedule")
            parts.append((data, self.shares[origin] if transfer.chunk is None else 1.0))
            notes |= more
        return ((wire.decode(data, transfer.blocks), scale) for data, scale in parts), notes

    def _announce(self, program: Program) -> None:
        self._announced, mesh = program, self.mesh
        mesh.call(partial(self.merger.learn, program))
        chunks = [transfer.chunk for transfer in program.transfers if transfer.chunk]
        if mesh.node == 0 and chunks and len(mesh.labels) > mesh.workers:
            sizes = (program.blocks.hi - program.blocks.lo).tolist()
            text = json.dumps([program.version, sizes, chunks]).encode()
            for relay in range(mesh.workers, len(mesh.labels)):
                mesh.send(relay, Key(Kind.PROGRAM, 0, program.version), text)
