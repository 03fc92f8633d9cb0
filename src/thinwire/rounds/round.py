"""One round, written once: encode and send the residual, then wait for the mean and apply it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

from thinwire.compress import wire
from thinwire.compress.compressor import Compressor
from thinwire.compress.entries import Entries
from thinwire.compress.quantise import BITS, BLOCK, Quantised
from thinwire.compress.residual import deviations, entropy
from thinwire.errors import ThinwireError
from thinwire.net.message import Key
from thinwire.rounds.broadcast import checksum
from thinwire.rounds.config import LOSSLESS_BELOW, Agenda
from thinwire.rounds.exchange import Exchange
from thinwire.rounds.metrics import Metrics
from thinwire.rounds.notes import Note, Notes, said
from thinwire.rounds.transfers import Program
from thinwire.weights.corrections import overshoot
from thinwire.weights.replica import NotFinite, Replica, make

CHECK_EVERY = 100  # Rounds between checksums of the shared weights.


@dataclass
class Flight:
    """A round that has been sent, and not yet applied in full."""

    number: int
    program: Program
    sent: list[bytes | memoryview] = field(default_factory=list)
    applied: int = 0
    notes: Notes = field(default_factory=dict)
    late: bool = False
    kept: Entries | None = None
    """What a late round has sent, but leaves in the residual, and so in view, until it lands."""


class Rounds:
    """At most one round is in flight. `on_landed(notes)` is called when it has been applied."""

    def __init__(
        self,
        replica: Replica,
        exchange: Exchange,
        agenda: Agenda,
        compressor: Compressor,
        metrics: Metrics,
    ) -> None:
        self.replica, self.exchange, self.agenda = replica, exchange, agenda
        self.compressor, self.metrics, self.mesh = compressor, metrics, exchange.mesh
        self.on_landed: Callable[[Notes], None] = lambda notes: None
        self.count = 0
        self.finished: set[int] = set()
        """The ranks that have called `finish`, and now only relay and apply."""
        self.flight: Flight | None = None
        self.usage = np.zeros((2, len(replica.sizes)))
        """For each tensor, the entries and the bytes that it had in the last message."""
        self.checking = True
        self.checked: Callable[[], Sequence[torch.Tensor]] = lambda: replica.x
        """What must be the same on all ranks between rounds."""
        self.failure: ThinwireError | None = None
        agenda.extend(replica.sizes)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Make an error here the error of every rank, and keep this rank's state whole."""
        try:
            yield
        except ThinwireError as error:
            if isinstance(error, NotFinite):
                error = ThinwireError(
                    f"rank {self.mesh.node}'s update of {error} is not finite. "
                    "It has not been applied, and no other rank has received it."
                )
            self.failure = self.failure or self.mesh.abort(error)
            self._take_back()
            raise self.failure from None

    def send(self, ratio: float | None, note: Note, check: bool = False, late: bool = False) -> int:
        """Send a whole round at this ratio, or an empty one for None. Returns its bytes."""
        since, flight = time.perf_counter(), self.begin()
        passes, blocks, flight.late = self.replica.passes, flight.program.blocks, late
        if self.checking and (check or self.count % CHECK_EVERY == 0):
            note = note | {"checksum": checksum(self.checked())}
        quantised = None
        if ratio is not None and ratio >= LOSSLESS_BELOW:
            budget = 4 * self.replica.size / ratio
            quantised = self.compressor.compress(passes.residual, blocks, budget, overshoot(ratio))
        self.emit(len(flight.program.transfers), quantised, ratio is None, note)
        self.metrics.spent("encode", since)
        return sum(map(len, flight.sent))

    def begin(self) -> Flight:
        """Open the next round, whose transfers `emit` then sends."""
        if failure := self.failure or self.mesh.mailbox.failure:
            raise failure
        self.flight = Flight(self.count, self.agenda.program)
        self.count += 1
        return self.flight

    def emit(self, end: int, quantised: Quantised | None, empty: bool, note: Note) -> None:
        """Send the transfers up to `end`: these entries, or else nothing or all of the residual.

        Each leaves as soon as it is packed. The note goes with the first.
        """
        flight, passes, began = self.flight, self.replica.passes, time.perf_counter()
        assert flight is not None
        program = flight.program
        if not flight.sent:
            self.metrics.round_began(flight.number)
            if not empty:
                self.usage = np.zeros((2, len(self.replica.sizes)))
        for slot in range(len(flight.sent), end):
            transfer = program.transfers[slot]
            message: bytes | memoryview = wire.EMPTY
            if quantised is not None:
                message = wire.encode(quantised, program.blocks, transfer.which)
            elif not empty:
                message, values = wire.dense_message(transfer.blocks.size)
                make(passes.drain(transfer.blocks, values))
                sizes = transfer.blocks.hi - transfer.blocks.lo
                self.usage[:, transfer.blocks.tensor] += sizes, 4 * sizes
            self.exchange.post(program, flight.number, slot, message, note)
            flight.sent.append(message)
            note = {}
        self.metrics.sent(began, time.perf_counter())
        if quantised is not None:
            entries = quantised.entries
            if flight.late:
                flight.kept = entries
            else:
                make(passes.add([(entries, -1.0)], program.blocks, shared=False))
            np.add.at(self.usage[0], entries.tensor, entries.counts)
            runs = quantised.runs
            np.add.at(self.usage[1], program.blocks.tensor[runs[:, BLOCK]], runs[:, BITS] / 8)

    def land(self, tensor: int | None = None) -> list[int]:
        """Apply the round in flight: as far as `tensor` needs, or all of it.

        Returns the tensors that this brought up to date.
        """
        flight = self.flight
        done: list[int] = []
        if flight is None:
            return done
        program = flight.program
        last = len(program.transfers) - 1 if tensor is None else program.last_slot.get(tensor, -1)
        self._take_out(flight)
        while flight.applied <= last:
            slot, since = flight.applied, time.perf_counter()
            messages = self.mesh.mailbox.take(self.exchange.keys(program, flight.number, slot))
            since = self.metrics.spent("wait", since)
            self.metrics.arrived(max(message.arrived for message in messages))
            updates, notes = self.exchange.read(program, slot, messages)
            for rank, note in notes.items():
                flight.notes[rank] = flight.notes.get(rank, {}) | note
            self._verify(flight.number, said(notes, "checksum"))
            transfer = program.transfers[slot]
            make(self.replica.passes.add(updates, transfer.blocks, shared=True))
            flight.applied += 1
            done += [t for t in transfer.tensors if program.last_slot[t] == slot]
            self.metrics.spent("apply", since)
        if flight.applied == len(program.transfers):
            self.flight = None
            self.finished.update(said(flight.notes, "done"))
            self.on_landed(flight.notes)
        return done

    def awaited(self) -> list[Key]:
        """The messages that the round in flight still needs."""
        if (flight := self.flight) is None:
            return []
        slots = range(flight.applied, len(flight.sent))
        return [k for s in slots for k in self.exchange.keys(flight.program, flight.number, s)]

    def layers(self) -> dict[str, dict[str, float]]:
        """What the last round saw in each tensor."""
        replica = self.replica
        sigma = deviations(replica.passes.residual)[1]
        counts, sizes = self.usage
        density = counts / np.maximum(replica.sizes[: len(counts)], 1)
        thresholds = np.zeros(len(sigma))
        if not self.agenda.lossless:
            thresholds[: len(self.compressor.thresholds)] = self.compressor.thresholds
        rows = zip(replica.names, sigma, entropy(sigma), thresholds, density, sizes, strict=False)
        keys = "sigma", "entropy", "threshold", "density", "bytes"
        return {name: dict(zip(keys, map(float, row), strict=True)) for name, *row in rows}

    def _verify(self, number: int, sums: dict[int, int]) -> None:
        if not sums or not self.checking:
            return
        if self.mesh.node not in sums:
            sums[self.mesh.node] = checksum(self.checked())
        first = min(sums)
        if odd := [f"rank {rank}" for rank, value in sums.items() if value != sums[first]]:
            raise ThinwireError(
                f"at round {number} the shared weights of {', '.join(odd)} differ from "
                f"those of rank {first}. If a checkpoint was loaded, load the same on every rank."
            )

    def _take_out(self, flight: Flight) -> None:
        if flight.kept is not None:
            make(
                self.replica.passes.add([(flight.kept, -1.0)], flight.program.blocks, shared=False)
            )
            flight.kept = None

    def _take_back(self) -> None:
        """Return to the residual what this rank sent, but will now never apply."""
        if (flight := self.flight) is None:
            return
        self.flight = None
        self._take_out(flight)
        for slot in range(flight.applied, len(flight.sent)):
            blocks = flight.program.transfers[slot].blocks
            update = wire.decode(flight.sent[slot], blocks)
            make(self.replica.passes.add([(update, 1.0)], blocks, shared=False))
