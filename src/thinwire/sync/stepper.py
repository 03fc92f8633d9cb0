"""A step under `attach`: the optimizer's change goes into the residual, and a round leaves."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from thinwire.compress.budget import budget_bytes, dense_bytes
from thinwire.compress.compressor import Compressor
from thinwire.control.ceilings import PLAIN_CEILINGS
from thinwire.control.order import is_traced
from thinwire.errors import ThinwireError
from thinwire.hooks.backward import in_backward
from thinwire.hooks.gate import can_gate
from thinwire.hooks.steps import Step, Steps, refuse_capture
from thinwire.rounds.notes import Note
from thinwire.rounds.round import Selection
from thinwire.sync.access import Access
from thinwire.sync.claims import Claims
from thinwire.sync.growth import all_announced, announcement
from thinwire.sync.member import Member
from thinwire.sync.registry import Registry
from thinwire.weights.backends.passes import KEEP, LEAD
from thinwire.weights.corrections import Corrections, moves_unused, overshoot
from thinwire.weights.pieces import checksum


class Stepper:
    """The listener to `Steps`, whose methods come in the order in which a step calls them."""

    def __init__(self, member: Member, registry: Registry) -> None:
        self._member, self._registry, rounds = member, registry, member.rounds
        self.compressor = Compressor(member.options.chosen_rule, member.group.node)
        self.corrections = Corrections(rounds.config.shares, member.options.sync_every == 1)
        self.claims = Claims(rounds)
        self.late = rounds.config.late
        """Whether this rank applies its rounds a step late."""
        self.closed = False
        """Whether `finish` has begun."""
        self._signs: str | None = None
        self._moved = 0  # The most weights that a step has moved since the last round.
        for optimizer in registry.optimizers:
            registry.follows(optimizer)
        self.steps = Steps(self, registry.stepping, registry.follows, member.undo)
        self.access = Access(member, registry, self.steps.end_if_paused)
        self.take_on()

    def take_on(self) -> None:
        """Note the parameters that can have no gate."""
        self.access.gate.unproved |= {
            t for t, p in enumerate(self._registry.parameters) if not can_gate(p)
        }

    def guarded[T](self, work: Callable[..., T], *args: Any) -> T:
        return self._member.guarded(work, *args)

    def aside(self, work: Callable[..., None], *args: Any) -> None:
        self.guarded(self.access.gate.aside()(work), *args)

    def refuse_if_showing(self, what: str) -> None:
        if self.access.blocks:
            raise ThinwireError(f"{what} cannot be called inside `with sync.shared()`")

    def written(self) -> int | None:
        replica = self._member.rounds.replica
        self.access.follow_storage()
        if self.access.was_loaded and not self.access.blocks:
            self._absorb()
        written = replica.written()
        return checksum(replica.weights[t] for t in written) if written else None

    def check(self) -> None:
        refuse_capture()

    def begin(self, moved: bool = False, goes_on: bool = False) -> Step:
        member, rounds = self._member, self._member.rounds
        self.refuse_if_showing("optimizer.step()")
        if rounds.failure or self.closed:
            raise rounds.failure or ThinwireError("a step was taken after finish() had begun")
        first_uses = self.access.pass_ended()
        if not self.late:
            rounds.apply()
        member.steering.pass_ended(first_uses)
        if not moved:
            self._absorb()
        return Step(rounds.metrics.steps + (not goes_on), rounds.replica.holding())

    def _absorb(self) -> None:
        rounds, controller, since = (
            self._member.rounds,
            self._member.steering.controller,
            time.perf_counter(),
        )
        self.access.follow_storage()
        wrote, sizes = self.claims.absorb(self.access.was_loaded), rounds.config.sizes
        self.access.restored()
        if wrote and controller and sizes[rounds.replica.edits > 0].sum() > sizes.sum() / 10:
            controller.safe = min(controller.safe, PLAIN_CEILINGS[rounds.config.routes.pattern])
        rounds.metrics.spent("encode", since)

    def prepare(self, optimizer: Optimizer) -> None:
        self.access.gate.open_all()
        if any(p.requires_grad for p in self._registry.seen(optimizer).idle):
            self._registry.notice_new(optimizer)
        rounds = self._member.rounds
        exact = rounds.config.lossless and rounds.config.sync_every == 1 and not self.late
        if exact and moves_unused(optimizer) and not in_backward():
            self._fill_unused(optimizer)

    def _fill_unused(self, optimizer: Optimizer) -> None:
        """Give a gradient of zero to the tensors that only other ranks have used, as DDP does."""
        rounds, parameters = self._member.rounds, self._registry.parameters
        unused = {t for t, parameter in enumerate(parameters) if parameter.grad is None}
        rounds.exchange.usage.publish(rounds.last.number + 1, unused)
        rows = (t for row in self._registry.seen(optimizer).rows for t in row.tolist())
        if unused and (asked := [t for t in rows if t in unused and parameters[t].requires_grad]):
            for t in rounds.exchange.usage.used_elsewhere(rounds.last.number + 1, asked):
                parameters[t].grad = torch.zeros_like(parameters[t].data)

    def record(self, step: Step, optimizer: Optimizer) -> None:
        """Now, as the loop may clear the gradients or change the rate before the step ends."""
        config, corrections, parameters = (
            self._member.rounds.config,
            self.corrections,
            self._registry.parameters,
        )
        if len(step.coefficients) == len(parameters):
            rows = self._registry.seen(optimizer).rows
            corrections.fill(
                step.coefficients, optimizer, rows, parameters, config.round_ratio, self.late
            )
        due = corrections.gains(optimizer) and corrections.gain.is_due(
            step.number - 1, config.message_bytes
        )
        if due and self._signs is None:
            self._signs = corrections.gain.sketch(parameters, step.number - 1)

    def pause(self, step: Step) -> None:
        self._member.rounds.metrics.steps = step.number
        self.access.close_all()

    def send(self, step: Step) -> None:
        member, rounds = self._member, self._member.rounds
        if rounds.last.step is step:
            return rounds.finish_sending(rounds.last) if rounds.pending else None
        again, step.ending = step.ending, True
        self.access.gate.open_all()
        self._accumulate(step, again)
        rounds.metrics.steps = step.number
        member.steering.steps += 1
        # The clock may have ended the first part on this rank alone, so the rest adds no round.
        waits = step.goes_on and step.overdue
        if step.number % member.options.sync_every or waits or rounds.failure:
            return None
        rounds.apply()
        config, replica = rounds.config, rounds.replica
        # What the loop writes must be written over all ranks' updates.
        self.late = (
            config.late
            and not replica.claims
            and (member.options.late is True or not replica.edits.any())
        )
        if not step.moved and self._moved:
            replica.residual.measure()
        note, budget = member.buffer_note(budget_bytes(self._moved, config.round_ratio))
        note |= self.news() | member.steering.note(
            self.access.gate.unproved, self.late or not replica.on_host
        )
        rounds.open(note | Note(signs=self._signs) if self._signs else note, step, self.late)
        selection = self._selection(budget) if self._moved else False
        self._signs, self._moved = None, 0
        rounds.metrics.encoded_bytes += rounds.send(selection)
        return None

    def news(self) -> Note:
        """What the next round must tell, even in `finish`."""
        return announcement(self._registry) | self.claims.note()

    def _accumulate(self, step: Step, again: bool) -> None:
        if not step.moved:
            return
        rounds, since = self._member.rounds, time.perf_counter()
        replica, table, sizes = rounds.replica, step.coefficients, rounds.config.sizes
        self.access.follow_storage()
        if again or len(table) != len(sizes):
            table = replica.holding()
        if replica.edits.any():
            table[replica.edits > 0, LEAD] = 0
        self.corrections.calm.observe(replica.accumulate(table))
        replica.resume()
        stepped = int(sizes @ (table[:, KEEP] == 0)) if None not in step.moved else 0
        moved = stepped or int(sizes.sum())
        self._moved = max(self._moved, moved)
        rounds.metrics.dense_bytes += dense_bytes(moved)
        rounds.metrics.spent("encode", since)

    def _selection(self, budget: float) -> Selection:
        rounds = self._member.rounds
        if rounds.config.lossless:
            return True
        excess = overshoot(rounds.config.round_ratio)
        return partial(
            self.compressor.compress, rounds.replica.residual, budget_bytes=budget, overshoot=excess
        )

    def hold_back(self) -> None:
        member, rounds = self._member, self._member.rounds
        if (pending := rounds.pending) is not None and pending.note.new:
            rounds.apply()
            if all_announced(rounds.config, rounds.last.notes):  # Their first update leaves now.
                rounds.open()
                rounds.metrics.encoded_bytes += rounds.send(
                    self._selection(rounds.config.message_bytes)
                )
                rounds.apply()
        if not (member.options.schedule or self.late):
            rounds.apply()
        self.access.hold_back(
            member.options.schedule and is_traced(member.steering.steps), self.late
        )
