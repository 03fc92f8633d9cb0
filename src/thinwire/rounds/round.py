"""A round, as a state machine.

    open      It has its number and its config. `send` fills its transfers.
    sent      All have left. `apply` waits for each in turn, and adds the ranks' mean to x.
    applied   The next config is in force. Its messages are kept, for a peer that may lack them.
    stable    A later round has come from every rank, so all have applied this one.

Each change of the weights is recorded with the change itself. So after an exception between any
two lines, the next call goes on from there.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from thinwire.compress import wire
from thinwire.compress.budget import dense_bytes
from thinwire.compress.entries import Blocks
from thinwire.compress.quantise import BITS, BLOCK, Quantised
from thinwire.errors import ThinwireError
from thinwire.net.message import Key, Message
from thinwire.rounds import signals
from thinwire.rounds.config import Config
from thinwire.rounds.exchange import Exchange
from thinwire.rounds.metrics import Metrics
from thinwire.rounds.notes import NOTHING, Note, Notes
from thinwire.rounds.transfers import TransferPlan
from thinwire.weights.atomic import Progress, resume
from thinwire.weights.replica import NotFinite, Replica

CHECK_EVERY = 100  # Rounds between checksums of the shared weights.

log = logging.getLogger("thinwire")

type Selection = Callable[[Blocks], Quantised] | bool
"""What to send: the entries that a function chooses, or all of the residual, or nothing."""


class Listener(Protocol):
    """What a round asks of its owner. After an exception, it may ask again."""

    def checksum(self) -> int:
        """Of what must be the same on all ranks between rounds."""

    def heard(self, config: Config, notes: Notes) -> None:
        """These notes came with the transfer that is about to be applied."""

    def adopt(self, config: Config, notes: Notes) -> None:
        """The round that had these notes has been applied, and `config` comes into force."""


@dataclass(frozen=True)
class Load:
    """What fills the transfers from `first` to `end`. The note goes with the first."""

    first: int
    end: int
    content: Quantised | bool
    note: Note


@dataclass
class Round:
    number: int
    config: Config
    note: Note = NOTHING
    step: object = None  # What it was opened for.
    late: bool = False  # Whether its entries stay in the residual, and so in view, until applied.
    load: Load = field(default=Load(0, 0, False, NOTHING))
    sent: list[bytes | memoryview] = field(default_factory=list)
    dense: dict[int, tuple[memoryview, np.ndarray]] = field(default_factory=dict)
    progress: Progress = field(default_factory=dict)
    applied: int = 0
    notes: Notes = field(default_factory=dict)
    over: bool = False


class Rounds:
    """A rank's rounds, of which at most one is pending: open or sent."""

    def __init__(
        self,
        replica: Replica,
        exchange: Exchange,
        config: Config,
        metrics: Metrics,
        listener: Listener,
    ) -> None:
        self.replica, self.exchange, self.config, self.metrics = replica, exchange, config, metrics
        self.mesh, self._listener = exchange.mesh, listener
        self.last = Round(-1, config, over=True)
        self.check_at = 0
        """The next round that carries a checksum."""
        self._loads: list[tuple[TransferPlan, Load]] = []  # Of the last round that was not empty.
        self.failure: ThinwireError | None = None

    @property
    def pending(self) -> Round | None:
        return None if self.last.over else self.last

    def open(self, note: Note = NOTHING, step: object = None, late: bool = False) -> None:
        """Begin the next round. What is not sent before it is applied goes empty."""
        self.apply()
        if failure := self.failure or self.mesh.mailbox.failure:
            raise failure
        number = self.last.number + 1
        if number >= self.check_at and not note.claims:
            note |= Note(checksum=self._listener.checksum())
            self.check_at = number + CHECK_EVERY
        self.last = Round(number, self.config, note, step, late)

    def send(self, selection: Selection, end: int | None = None, note: Note = NOTHING) -> int:
        """Fill the open round's next transfers, up to `end` or to the last. Returns their bytes."""
        pending, since = self.last, time.perf_counter()
        plan, first = pending.config.plan, len(pending.sent)
        content: Quantised | bool = False
        try:
            content = selection(plan.blocks) if callable(selection) else selection
        finally:  # If choosing fails, all stays in the residual, and no peer is kept waiting.
            note = note if first else pending.note | note
            pending.load = Load(first, len(plan.transfers) if end is None else end, content, note)
            self._post(pending)
        if content is not False:
            self._loads = [*(self._loads if first else ()), (plan, pending.load)]
        self.metrics.spent("encode", since)
        return sum(map(len, pending.sent[first:]))

    def _post(self, pending: Round) -> None:
        """Each transfer leaves as soon as it is packed."""
        load, plan, began = pending.load, pending.config.plan, time.perf_counter()
        if not pending.sent:
            self.metrics.round_began(pending.number)
        for slot in range(len(pending.sent), load.end):
            blocks = plan.transfers[slot].blocks
            message: bytes | memoryview = wire.EMPTY
            if isinstance(load.content, Quantised):
                message = wire.encode(load.content, plan.blocks, plan.transfers[slot].which)
            elif load.content:
                if slot not in pending.dense:
                    pending.dense[slot] = wire.dense_message(
                        blocks.size, self.replica.dense_dtype(blocks)
                    )
                whole, values = pending.dense[slot]
                resume(self.replica.drain(blocks, values), pending.progress, ("drain", slot))
                message = memoryview(wire.trimmed(whole, blocks))
            note = load.note if slot == load.first else NOTHING
            self.exchange.post(pending.config, pending.number, slot, message, note)
            pending.sent.append(message)
        self.metrics.sent(began, time.perf_counter())
        if not pending.late:
            self._take_out(pending)

    def _take_out(self, pending: Round) -> None:
        """Error feedback: what the receivers will decode leaves the residual."""
        load = pending.load
        if isinstance(load.content, Quantised):
            writes = self.replica.add(
                [(load.content.entries, -1.0)], pending.config.plan.blocks, shared=False
            )
            resume(writes, pending.progress, ("take", load.first))

    @property
    def usage(self) -> np.ndarray:
        """For each tensor, the entries and the bytes that it had in the last message."""
        usage = np.zeros((2, len(self.config.sizes)))
        for plan, load in self._loads:
            if isinstance(load.content, Quantised):
                entries, runs = load.content.entries, load.content.runs
                np.add.at(usage[0], entries.tensor, entries.counts)
                np.add.at(usage[1], plan.blocks.tensor[runs[:, BLOCK]], runs[:, BITS] / 8)
            else:
                for transfer in plan.transfers[load.first : load.end]:
                    sizes = transfer.blocks.hi - transfer.blocks.lo
                    usage[:, transfer.blocks.tensor] += sizes, dense_bytes(1) * sizes
        return usage

    def finish_sending(self, pending: Round) -> None:
        """Send whatever an exception has left unsent."""
        if pending.progress.get("sent"):
            return
        if len(pending.sent) < pending.load.end:
            self._post(pending)
        self._take_out(pending)
        if len(pending.sent) < len(pending.config.plan.transfers):
            self.send(False)
        pending.progress["sent"] = True

    def apply(self, tensor: int | None = None) -> list[int]:
        """Apply the pending round: as far as `tensor` needs, or all of it.

        Any number below 0 needs just the first transfer, which has the notes. Returns the tensors
        that this brought up to date.
        """
        done: list[int] = []
        if (pending := self.pending) is None:
            return done
        plan = pending.config.plan
        last = len(plan.transfers) - 1 if tensor is None else plan.last_slot.get(tensor, 0)
        self.finish_sending(pending)
        began = time.monotonic()
        while (slot := pending.applied) <= last and not pending.over:
            since, keys = (
                time.perf_counter(),
                self.exchange.keys(pending.config, pending.number, slot),
            )
            messages = self.mesh.mailbox.poll(keys, began, signals.PULSE)
            self.metrics.spent("wait", since)
            if messages is None:
                signals.deliver()  # A handler may apply the rest.
            else:
                self._add(pending, messages)
                done += plan.completed[slot]
        if pending.applied == len(plan.transfers) and not pending.over:
            self._conclude(pending)
        return done

    def _add(self, pending: Round, messages: list[Message]) -> None:
        since, slot, config = time.perf_counter(), pending.applied, pending.config
        self.metrics.arrived(max(message.arrived for message in messages))
        updates, notes = self.exchange.read(config, slot, messages)
        if ("add", slot) not in pending.progress:
            if notes or not slot:
                self._verify(pending.number, notes)
                self._listener.heard(config, notes)
                ranks = sorted(pending.notes | notes)
                pending.notes = {
                    r: pending.notes.get(r, NOTHING) | notes.get(r, NOTHING) for r in ranks
                }
            pending.progress["add", slot] = 0
        if not slot:
            self.mesh.mailbox.release(pending.number)
        writes = self.replica.add(updates, config.plan.transfers[slot].blocks, shared=True)
        resume(writes, pending.progress, ("add", slot))
        pending.applied += 1
        self.metrics.spent("apply", since)

    def _conclude(self, pending: Round) -> None:
        config = pending.config.after(pending.number, pending.notes)
        if config is not pending.config:
            self._listener.adopt(config, pending.notes)
            for change in config.changes_from(pending.config):
                log.info("rank %d: from round %d, %s", self.mesh.node, config.first_round, change)
        self.config = config
        self.last = self._over(pending)

    @staticmethod
    def _over(pending: Round) -> Round:
        """Lets go of its messages."""
        pending.over = True
        return Round(
            pending.number, pending.config, step=pending.step, notes=pending.notes, over=True
        )

    def _verify(self, number: int, notes: Notes) -> None:
        sums = {rank: note.checksum for rank, note in notes.items() if note.checksum is not None}
        if not sums:
            return
        if any(note.claims for note in notes.values()) or self.replica.claims:
            self.check_at = 0  # Until claims are settled, ranks may differ.
            return
        if self.mesh.node not in sums:
            sums[self.mesh.node] = self._listener.checksum()
        verify(sums, f"at round {number}")

    def awaited(self) -> list[Key]:
        """The messages that the pending round still needs."""
        if (pending := self.pending) is None:
            return []
        slots = range(pending.applied, len(pending.sent))
        return [k for s in slots for k in self.exchange.keys(pending.config, pending.number, s)]

    def fail(self, error: ThinwireError) -> ThinwireError:
        """End the run on every rank, and recover. Returns the error that came first.

        The survivors pool their messages, so all apply the same transfers of the pending round.
        Each takes back what it sent in the others.
        """
        if isinstance(error, NotFinite):
            error = ThinwireError(
                f"rank {self.mesh.node}'s update of {error} is not finite. "
                "It has not been applied, and no other rank has received it."
            )
        self.failure = self.failure or self.mesh.abort(error)
        if (pending := self.pending) is not None and not pending.progress.get("dropped"):
            with suppress(ThinwireError):
                self.apply()
        if (pending := self.pending) is not None:
            pending.progress["dropped"] = True
            self._take_back(pending)
        self.replica.settle(())
        return self.failure

    def _take_back(self, pending: Round) -> None:
        for slot in range(pending.applied, len(pending.sent)):
            blocks = pending.config.plan.transfers[slot].blocks
            update = wire.decode(pending.sent[slot], blocks)
            resume(
                self.replica.add([(update, 1.0)], blocks, shared=False),
                pending.progress,
                ("back", slot),
            )
        self.mesh.quiesce()
        self.exchange.merger.take_back(pending.number, pending.applied)
        log.info(
            "rank %d: round %d ends after %d transfers",
            self.mesh.node,
            pending.number,
            pending.applied,
        )
        self.last = self._over(pending)


def verify(sums: Mapping[int, int], when: str) -> None:
    """Raise unless all ranks have one checksum, and name those that most do not agree with."""
    usual = Counter(sums[rank] for rank in sorted(sums)).most_common(1)[0][0]
    if odd := [f"rank {rank}" for rank in sorted(sums) if sums[rank] != usual]:
        first = min(rank for rank in sums if sums[rank] == usual)
        raise ThinwireError(
            f"{when} the shared weights of {', '.join(odd)} differ from those of rank {first}. "
            "If a checkpoint was loaded, load the same on every rank."
        )
