"""Carries transfers along the routes: encoded messages go out, and updates to apply come back."""

import json
from collections.abc import Iterator, Sequence
from functools import partial

from thinwire.compress import wire
from thinwire.compress.entries import Update
from thinwire.errors import FrameError
from thinwire.net.message import Key, Kind, Message
from thinwire.rounds.config import Config
from thinwire.rounds.merge import Merger
from thinwire.rounds.notes import EPOCHS, Note, Notes, seal, unseal
from thinwire.rounds.start import Start
from thinwire.rounds.usage import Usage


class Exchange:
    """One worker's side."""

    def __init__(self, start: Start) -> None:
        self.mesh, self.network, self._routes = start.mesh, start.network, start.routes
        self.merger = Merger(start.mesh, start.routes, start.shares)
        self.usage = Usage(start.mesh)
        self._epoch, self._posted = -1, (-1, 0)  # Only the network thread uses these.

    @property
    def forwards(self) -> bool:
        """Whether other ranks' updates pass through this one."""
        me, trees = self._routes.names[self.mesh.node], self._routes.trees
        return any(a == me and (t.up or t.source != me) for t in trees for a, _ in t.edges + t.up)

    def post(
        self, config: Config, number: int, slot: int, update: bytes | memoryview, note: Note
    ) -> None:
        """Send this rank's part of one transfer of round `number`, once. Does not block."""
        mesh = self.mesh
        mesh.mailbox.rounds[mesh.node] = number + 1
        self.usage.publish(number)
        payload, mark = seal(update, {mesh.node: note}, config.epoch)
        mesh.call(partial(self._send, config, number, slot, payload, mark))

    def _send(
        self, config: Config, number: int, slot: int, payload: bytes | memoryview, mark: int
    ) -> None:
        if (number, slot) <= self._posted:
            return
        mesh, chunk, self._posted = self.mesh, config.plan.transfers[slot].chunk, (number, slot)
        if chunk is None:
            cuts = self._routes.cuts(mesh.node, len(payload))
            return mesh.spread(cuts, Key(Kind.ROUND, mesh.node, number, slot), payload, mark)
        if config.epoch != self._epoch:
            self._announce(config)
        self.merger.contribute(
            chunk[0], Message(Key(Kind.UP, mesh.node, number, slot), mark, payload, 0.0)
        )

    def _announce(self, config: Config) -> None:
        """Tell those that sum, and have no config of their own, how rounds are cut up."""
        mesh, plan, self._epoch = self.mesh, config.plan, config.epoch
        self.merger.learn(config.epoch, plan)
        if mesh.node == config.leader:
            chunks = [transfer.chunk for transfer in plan.transfers]
            text = json.dumps([config.epoch, config.sizes.tolist(), chunks]).encode()
            for relay in range(mesh.workers, len(mesh.labels)):
                mesh.send(relay, Key(Kind.PROGRAM, mesh.node, config.epoch), text)

    def keys(self, config: Config, number: int, slot: int) -> list[Key]:
        """The messages that make up one transfer's result."""
        chunk = config.plan.transfers[slot].chunk
        if chunk is None:
            return [Key(Kind.ROUND, rank, number, slot) for rank in range(self.mesh.workers)]
        root = self._routes.number[self._routes.trees[chunk[0]].source]
        return [Key(Kind.ROUND, root, number, slot)]

    def read(
        self, config: Config, slot: int, messages: Sequence[Message]
    ) -> tuple[Iterator[tuple[Update, float]], Notes]:
        """The updates that those messages hold, each with its scale, and their notes.

        Updates are decoded one at a time, as they are far larger than their messages.
        """
        transfer, parts = config.plan.transfers[slot], []
        notes: Notes = {}
        for message in messages:
            origin, (data, more) = message.key.origin, unseal(message)
            if message.mark % EPOCHS != config.epoch % EPOCHS:
                raise FrameError(f"{self.mesh.labels[origin]} follows another config")
            parts.append((data, config.shares[origin] if transfer.chunk is None else 1.0))
            notes |= more
        return ((wire.decode(data, transfer.blocks), scale) for data, scale in parts), notes
