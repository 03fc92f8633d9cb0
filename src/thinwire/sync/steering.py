"""Tells the deciders in `control` what this rank measures, and puts their proposals in notes."""

import math
from collections.abc import Collection, Mapping

from thinwire.control.order import TransferScheduler, is_traced
from thinwire.control.ratio import Limits, RatioController, StepTimes
from thinwire.rounds.config import Config
from thinwire.rounds.notes import NOTHING, Note, Notes
from thinwire.rounds.round import Rounds
from thinwire.rounds.timing import LinkTimer
from thinwire.sync.options import Options


class Steering:
    """A fixed ratio has no `controller`."""

    def __init__(self, rounds: Rounds, options: Options, safe: float) -> None:
        self._rounds, self._scheduler, self._timer = (
            rounds,
            TransferScheduler(),
            LinkTimer(rounds.mesh),
        )
        limits = Limits(rounds.mesh.workers, options.late_if_sparse, options.network is not None)
        self.controller = RatioController(limits, safe) if options.adaptive else None
        self.steps = 0
        """Those since this start."""
        self._began: tuple[float, float, float] | None = None
        self._queued = 0.0

    def pass_ended(self, first_uses: Mapping[int, float]) -> None:
        """The passes before a step have been made, and first used these tensors then."""
        metrics, queued = self._rounds.metrics, self._rounds.replica.queued_seconds
        metrics.step_ended()
        # On a GPU, the round's first wait is for the passes that were launched before it.
        metrics.seconds["encode"] -= queued - self._queued
        self._queued = queued
        now = (
            metrics.clock(),
            metrics.seconds["encode"] + metrics.seconds["apply"],
            metrics.seconds["wait"],
        )
        if self.controller is not None and self._began is not None:
            busy, coding, wait = (new - old for new, old in zip(now, self._began, strict=True))
            self.controller.step_ended(
                self._rounds.config, metrics.steps, StepTimes(busy - coding, coding, wait)
            )
        self._began = now
        self._scheduler.step_ended(self.steps, first_uses, now[0])

    def note(self, urgent: Collection[int] = (), at_once: bool = False) -> Note:
        """For the next round: see `TransferScheduler.propose`."""
        rounds, controller, note = self._rounds, self.controller, NOTHING
        config, rank, number = rounds.config, rounds.mesh.node, rounds.last.number + 1
        if controller is not None:
            busy = self._timer.turn(
                controller.wants_timing(rank, number), controller.chosen_at or 0
            )
            if busy is not None:
                note = Note(busy=round(busy / config.sync_every, 5))
        if rank != config.leader:
            return note
        if controller is not None:
            note |= controller.propose(config, number)
        if is_traced(self.steps - 1) or is_traced(self.steps + 2):  # The rounds before a review.
            self._scheduler.sent(rounds.usage[1])
        slowdown = controller.slowdown if controller else 1.0
        return note | self._scheduler.propose(config, urgent, at_once, slowdown)

    def hear(self, config: Config, notes: Notes) -> None:
        if self.controller is not None:
            self.controller.hear(config, self._rounds.last.number, notes)

    @property
    def lossless_seconds(self) -> float:
        """What a lossless round would take, or infinite where timing must not change the result."""
        config = self._rounds.config
        return (
            self.controller.seconds(config, 1) * config.sync_every if self.controller else math.inf
        )
