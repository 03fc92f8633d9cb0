"""Chooses the automatic ratio, and keeps it right as links and steps change.

Rank 0 scales the ratio so that the busiest link is at work for a tenth of a step. If a round is
still too long for a forward pass to hide, it has the rounds applied a step late.
"""

import math
import statistics
from collections import deque

from thinwire.control.ceilings import ceiling_at
from thinwire.control.traffic import Traffic
from thinwire.net.mesh import Mesh
from thinwire.rounds.config import Agenda
from thinwire.rounds.notes import Note, Notes, said
from thinwire.route.units import format_size
from thinwire.sync.options import Options

LATE_FROM = 200.0
"""From this ratio up, a residual delays an update so much that one more step costs little."""

_FORWARD_SHARE = 0.4  # Of a step. The schedule can hide a round this long, and no more.
_TRANSFER_SHARE = 0.1
_CODING_SHARE = 0.03  # Of a step, for the entries. Unlike a transfer, coding cannot be hidden.
_CODING_SECONDS = 8e-8  # For each byte of a message, on a quick processor.
_LEAST_RATIO = 2.0
_TELLING_MESSAGE = 24_000  # A smaller one may pass a shaper in one burst, and hide the rate.
_FIRST_CHOICE, _MOST_PATIENCE = 4, 512  # Steps, and rounds.
_LONG_WAIT = 0.1  # Seconds. Timing a round doubles its frames, which a short step would feel.
_NEAR = 0.005  # Seconds. A busy processor can make any link seem to have this delay.

Choice = tuple[float, str]


class Throttle:
    """Every rank reports and heeds. Only rank 0 proposes."""

    def __init__(self, agenda: Agenda, mesh: Mesh, options: Options, safe: float) -> None:
        self._agenda, self._mesh, self._options, self.safe = agenda, mesh, options, safe
        self._ceiling = agenda.ratio
        delays = (hop[3] for hop in agenda.routes.hops if options.late_if_sparse)
        self._latency = max(delays, default=0.0)  # If a late round could hide it.
        self.late = False
        self.slowdown = 1.0
        """How many times as long the links take as they did at the start, as rank 0 knows."""
        self._steps: deque[float] = deque(maxlen=16)  # Seconds, without coding and waits.
        self._coding: deque[float] = deque(maxlen=8)
        self._least_coding = math.inf
        self._traffic = Traffic(mesh, options.sync_every)
        self._rounds = self._changed_at = self._patience = 0
        self._fell = self._chosen = False

    @property
    def lossless_seconds(self) -> float:
        """What a lossless round would take now."""
        return self.slowdown * self._dense_bytes * self._agenda.routes.lossless_byte_seconds

    def step_ended(self, steps: int, compute: float, coding: float, wait: float) -> None:
        self._ceiling = ceiling_at(steps, self.safe, self._dense_bytes)
        self._steps.append(compute)
        self._coding.append(coding)
        if wait > max(compute, _LONG_WAIT) and self._agenda.ratio < self._ceiling:
            self._traffic.urgent = True

    def note(self) -> Note:
        """What this rank has to say in the round that it is about to send."""
        self._rounds += 1
        note = self._traffic.note(self._rounds)
        if self._mesh.node == 0 and self._steps:
            step = statistics.median(self._steps)
            if choice := self._review(step):
                note["ratio"] = choice
            if self._needs_late(step, choice[0] if choice else self._agenda.ratio) != self.late:
                note["late"] = not self.late
        return note

    def heed(self, notes: Notes) -> None:
        self._traffic.heed(notes)
        self.late = said(notes, "late").get(0, self.late)
        for ratio, reason in said(notes, "ratio").values():
            self._agenda.set_ratio(ratio, reason)
            self._traffic.restart()
            self._coding.clear()
            self._changed_at, self._chosen = self._rounds, True

    def _needs_late(self, step: float, ratio: float) -> bool:
        seconds = self._latency + self.slowdown * self._planned(ratio) - _NEAR
        too_long = seconds > _FORWARD_SHARE * step / (2 if self.late else 1)
        return too_long and self._chosen and self._options.late_if_sparse and ratio >= LATE_FROM

    def _review(self, step: float) -> Choice | None:
        ratio = self._agenda.ratio
        if not self._chosen:
            return self._from_the_plan(step) if len(self._steps) >= _FIRST_CHOICE else None
        if ratio > self._ceiling:
            return self._ceiling, "the safe ceiling, as the loop writes to many weights"
        transfer = self._traffic.seconds(_TRANSFER_SHARE * step, 2 * step)
        if transfer is None:
            return None
        if self._options.network is not None:  # Its rates are the most that we may count on.
            transfer = max(transfer, self._planned(ratio))
        choice = self._from_the_links(step, transfer)
        if choice is None or choice[0] == ratio:
            return None
        # Each fall that has to be taken back makes the next one wait longer.
        falls = choice[0] < ratio
        if falls and self._rounds < self._changed_at + self._patience:
            return None
        if self._fell:
            self._patience = 0 if falls else min(2 * self._patience + 32, _MOST_PATIENCE)
        self._fell = falls
        return choice

    @property
    def _dense_bytes(self) -> int:
        return 4 * int(self._agenda.sizes.sum())

    def _planned(self, ratio: float) -> float:
        """A step's transfer time on the links as they were at the start."""
        routes, every = self._agenda.routes, self._options.sync_every
        if ratio == 1:
            return self._dense_bytes * routes.lossless_byte_seconds / every
        return self._dense_bytes * routes.byte_seconds / max(ratio, every)

    def _predicted(self, step: float) -> float:
        """The lossy ratio to begin from."""
        transfer = self.slowdown * self._agenda.routes.byte_seconds / _TRANSFER_SHARE
        needed = self._dense_bytes * max(transfer, _CODING_SECONDS / _CODING_SHARE) / step
        return max(needed, _LEAST_RATIO)

    def _from_the_plan(self, step: float) -> Choice:
        self._least_coding, lossless = min(self._coding), self._planned(1)
        cause = f"{format_size(self._dense_bytes)} would take {lossless:.3g} s"
        fits = lossless <= _TRANSFER_SHARE * step
        return self._explained(1 if fits else self._predicted(step), cause, step)

    def _from_the_links(self, step: float, transfer: float) -> Choice | None:
        agenda, allowed = self._agenda, _TRANSFER_SHARE * step
        ratio, message = agenda.ratio, self._dense_bytes / agenda.round_ratio
        cause = f"at ratio {ratio:g} a link was busy for {transfer:.3g} s"
        slowdown = transfer / max(self._planned(ratio), 1e-12)
        telling = message >= _TELLING_MESSAGE or agenda.round_ratio <= 2 * _LEAST_RATIO
        self.slowdown = slowdown if telling else max(slowdown, min(self.slowdown, 1.0))
        # The margins on either side of a tenth keep noise from switching back and forth.
        if agenda.lossless:
            too_slow = transfer > 2 * allowed
            return self._explained(self._predicted(step), cause, step) if too_slow else None
        if telling and slowdown * self._planned(1) <= allowed / 2:
            return self._explained(1, cause, step)
        self._least_coding = min(self._least_coding, max(self._coding, default=math.inf))
        measured = min(self._coding, default=0.0) - self._least_coding
        coding = max(measured, _CODING_SECONDS * self._dense_bytes / ratio)
        if (load := coding / (_CODING_SHARE * step)) > transfer / allowed:
            cause = f"at ratio {ratio:g} coding the entries took about {coding:.3g} s"
        load = max(load, transfer / allowed, 0.5)
        if 0.6 < load < 1.25:
            return None
        return self._explained(max(ratio * load, _LEAST_RATIO), cause, step)

    def _explained(self, ratio: float, cause: str, step: float) -> Choice:
        cause += f" of a {step:.3g} s step"
        if ratio < LATE_FROM <= self._ceiling and self._latency > _FORWARD_SHARE * step + _NEAR:
            return LATE_FROM, f"enough for late rounds, as a link's delay is {self._latency:.3g} s"
        if ratio == 1:
            return 1.0, f"lossless, as {cause}"
        # Below this, a multicast would send more than a lossless ring does.
        least = self._mesh.workers / 2 * (self._agenda.routes.pattern == "multicast")
        ratio = max(round(ratio), max(least, _LEAST_RATIO) * self._options.sync_every)
        if ratio >= self._ceiling:
            return self._ceiling, f"the safe ceiling, as {cause}"
        return ratio, f"enough to keep up with the steps, as {cause}"
