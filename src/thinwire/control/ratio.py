"""Chooses the automatic ratio, and keeps it right as links and steps change.

The leader scales the ratio so that the busiest link is at work for a tenth of a step. If a round is
still too long for a forward pass to hide, it has the rounds applied a step late.
"""

import math
import statistics
from collections import deque
from dataclasses import dataclass

from thinwire.control.ceilings import ceiling_at
from thinwire.control.traffic import Traffic
from thinwire.rounds.config import Config
from thinwire.rounds.notes import NOTHING, Note, Notes
from thinwire.route.units import format_size

LATE_FROM = 200.0
"""From this ratio up, a residual delays an update so much that one more step costs little."""

_FORWARD_SHARE = 0.4  # Of a step. The schedule can hide a round this long, and no more.
_TRANSFER_SHARE = 0.1
_CODING_SHARE = 0.03  # Of a step, for the entries. Unlike a transfer, coding cannot be hidden.
_CODING_SECONDS = 8e-8  # For each byte of a message, on a quick processor.
_LEAST_RATIO = 2.0
_TELLING_MESSAGE = 24_000  # A smaller one may pass a shaper in one burst, and hide the rate.
_FIRST_CHOICE, _MOST_PATIENCE, _TIMED_EVERY = 4, 512, 16  # Steps, rounds and rounds.
_LONG_WAIT = 0.1  # Seconds. Timing a round doubles its frames, which a short step would feel.
_NEAR = 0.005  # Seconds. A busy processor can make any link seem to have this delay.

type Choice = tuple[float, str]


@dataclass(frozen=True)
class StepTimes:
    """The seconds of one step on one rank."""

    compute: float
    coding: float
    wait: float


@dataclass(frozen=True)
class Limits:
    """What the user's options leave to choose."""

    workers: int
    may_be_late: bool
    given_network: bool  # Its rates are the most that we may count on.


@dataclass
class _Backoff:
    """Each fall that has to be taken back makes the next one wait longer."""

    rounds: int = 0
    fell: bool = False

    def allows(self, falls: bool, rounds_since: int) -> bool:
        if falls and rounds_since < self.rounds:
            return False
        if self.fell:
            self.rounds = 0 if falls else min(2 * self.rounds + 32, _MOST_PATIENCE)
        self.fell = falls
        return True


class RatioController:
    """Every member keeps one up to date, so that any of them can take over as the leader."""

    def __init__(self, limits: Limits, safe: float) -> None:
        self._limits, self.safe = limits, safe
        self.slowdown = 1.0
        """How many times as long the links take as they did at the start, as the leader knows."""
        self.chosen_at: int | None = None
        """The round from which the ratio was last set, if it has been for the present tensors."""
        self._compute: deque[float] = deque(maxlen=16)
        self._coding: deque[float] = deque(maxlen=8)
        self._least_coding, self._ceiling = math.inf, math.inf
        self._traffic, self._backoff, self._urgent = Traffic(), _Backoff(), False

    def step_ended(self, config: Config, steps: int, times: StepTimes) -> None:
        self._ceiling = ceiling_at(steps, self.safe, config.dense_bytes)
        self._compute.append(times.compute)
        self._coding.append(times.coding)
        self._urgent = times.wait > max(times.compute, _LONG_WAIT) and config.ratio < self._ceiling

    def hear(self, config: Config, number: int, notes: Notes) -> None:
        """Round `number`, which followed `config`, had these notes."""
        self._traffic.hear(notes)
        if any(note.new for note in notes.values()):
            self.chosen_at = None
            self._coding.clear()
        elif notes.get(config.leader, NOTHING).ratio is not None:
            self.chosen_at, self._traffic = number + 1, Traffic()
            self._coding.clear()

    def wants_timing(self, rank: int, number: int) -> bool:
        """Whether this rank should time its links in round `number`."""
        due = self._traffic.lacks(rank) or self._urgent or number % _TIMED_EVERY == 0
        return due and self.chosen_at is not None

    def propose(self, config: Config, number: int) -> Note:
        """The leader's note for round `number`."""
        if not self._compute:
            return NOTHING
        step = statistics.median(self._compute)
        choice = self._review(config, number, step)
        late = self._needs_late(config, step, choice[0] if choice else config.ratio)
        changed = None if late == config.late else late
        return NOTHING if choice is None and changed is None else Note(ratio=choice, late=changed)

    def seconds(self, config: Config, ratio: float) -> float:
        """What a step's transfers would take now, at this ratio."""
        return self.slowdown * _planned(config, ratio)

    def _latency(self, config: Config) -> float:
        """The delay that a late round could hide."""
        return config.routes.latency if self._limits.may_be_late else 0.0

    def _needs_late(self, config: Config, step: float, ratio: float) -> bool:
        seconds = self._latency(config) + self.seconds(config, ratio) - _NEAR
        too_long = seconds > _FORWARD_SHARE * step / (2 if config.late else 1)
        allowed = self._limits.may_be_late and self.chosen_at is not None and ratio >= LATE_FROM
        return too_long and allowed

    def _review(self, config: Config, number: int, step: float) -> Choice | None:
        if self.chosen_at is None:
            ready = len(self._compute) >= _FIRST_CHOICE and self._coding
            return self._from_the_plan(config, step) if ready else None
        if config.ratio > self._ceiling:
            return self._ceiling, "the safe ceiling, as the loop writes to many weights"
        transfer = self._traffic.seconds(config, _TRANSFER_SHARE * step, 2 * step)
        if transfer is None:
            return None
        if self._limits.given_network:
            transfer = max(transfer, _planned(config, config.ratio))
        choice = self._from_the_links(config, step, transfer)
        if choice is None or choice[0] == config.ratio:
            return None
        return (
            choice
            if self._backoff.allows(choice[0] < config.ratio, number - self.chosen_at)
            else None
        )

    def _predicted(self, config: Config, step: float) -> float:
        """The lossy ratio to begin from."""
        transfer = self.slowdown * config.routes.byte_seconds / _TRANSFER_SHARE
        needed = config.dense_bytes * max(transfer, _CODING_SECONDS / _CODING_SHARE) / step
        return max(needed, _LEAST_RATIO)

    def _from_the_plan(self, config: Config, step: float) -> Choice:
        self._least_coding, lossless = min(self._coding), self.seconds(config, 1)
        cause = f"{format_size(config.dense_bytes)} would take {lossless:.3g} s"
        fits = lossless <= _TRANSFER_SHARE * step
        return self._explained(config, 1 if fits else self._predicted(config, step), cause, step)

    def _from_the_links(self, config: Config, step: float, transfer: float) -> Choice | None:
        ratio, allowed = config.ratio, _TRANSFER_SHARE * step
        cause = f"at ratio {ratio:g} a link was busy for {transfer:.3g} s"
        slowdown = transfer / max(_planned(config, ratio), 1e-12)
        telling = config.message_bytes >= _TELLING_MESSAGE or config.round_ratio <= 2 * _LEAST_RATIO
        self.slowdown = slowdown if telling else max(slowdown, min(self.slowdown, 1.0))
        # The margins on either side of a tenth keep noise from switching back and forth.
        if config.lossless:
            if transfer <= 2 * allowed:
                return None
            return self._explained(config, self._predicted(config, step), cause, step)
        if telling and self.seconds(config, 1) <= allowed / 2:
            return self._explained(config, 1, cause, step)
        self._least_coding = min(self._least_coding, max(self._coding, default=math.inf))
        measured = min(self._coding, default=0.0) - self._least_coding
        coding = max(measured, _CODING_SECONDS * config.dense_bytes / ratio)
        if (load := coding / (_CODING_SHARE * step)) > transfer / allowed:
            cause = f"at ratio {ratio:g} coding the entries took about {coding:.3g} s"
        load = max(load, transfer / allowed, 0.5)
        if 0.6 < load < 1.25:
            return None
        return self._explained(config, max(ratio * load, _LEAST_RATIO), cause, step)

    def _explained(self, config: Config, ratio: float, cause: str, step: float) -> Choice:
        cause, latency = f"{cause} of a {step:.3g} s step", self._latency(config)
        if ratio < LATE_FROM <= self._ceiling and latency > _FORWARD_SHARE * step + _NEAR:
            return LATE_FROM, f"enough for late rounds, as a link's delay is {latency:.3g} s"
        if ratio == 1:
            return 1.0, f"lossless, as {cause}"
        # Below this, a multicast would send more than a lossless ring does.
        least = self._limits.workers / 2 * (config.routes.pattern == "multicast")
        ratio = max(round(ratio), max(least, _LEAST_RATIO) * config.sync_every)
        if ratio >= self._ceiling:
            return self._ceiling, f"the safe ceiling, as {cause}"
        return ratio, f"enough to keep up with the steps, as {cause}"


def _planned(config: Config, ratio: float) -> float:
    """A step's transfer time on the links as they were at the start."""
    if ratio == 1:
        return config.dense_bytes * config.routes.lossless_byte_seconds / config.sync_every
    return config.dense_bytes * config.routes.byte_seconds / max(ratio, config.sync_every)
