"""Holds a rule to a byte budget, by searching for its level on real encoded sizes."""

import math
from dataclasses import dataclass, field

import numpy as np

from thinwire.compress.entries import Blocks
from thinwire.compress.quantise import HEADER_BITS, Quantised, quantise
from thinwire.compress.residual import Residual
from thinwire.compress.rules import Choice, Rule

MIN_BITS = HEADER_BITS + 48  # A header and one entry.
_TOLERANCE = 0.03  # Of all bits so far, or of the last five rounds' if that is less.
_MAX_TRIES = 32


@dataclass
class Controller:
    """All that the search carries from one round to the next."""

    level: float = 0.0
    slope: float = 2.0  # -d ln(bits) / d ln(level)
    credit: float = 0.0  # Bits budgeted but not sent; negative after an overshoot.
    rounds: int = 0


@dataclass
class Compressor:
    """Chooses and quantises each round's entries."""

    rule: Rule
    seed: int = 0
    controller: Controller = field(default_factory=Controller)
    thresholds: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """Each tensor's threshold in the last round."""

    def compress(
        self, residual: Residual, blocks: Blocks, budget_bytes: float, overshoot: float = 0.0
    ) -> Quantised:
        """The entries to send. The caller takes them from the residual."""
        state = self.controller
        state.rounds += 1
        budget = max(8 * budget_bytes, MIN_BITS)
        slack = max(_TOLERANCE * budget * min(state.rounds, 5), 12)
        target = max(budget + state.credit, MIN_BITS)
        quantised, (entries, thresholds) = self._search(residual, blocks, target, slack, overshoot)
        # A quiet spell earns no burst, and a size that cannot be reached leaves no debt.
        cap = max(budget / 2, MIN_BITS)
        state.credit = min(max(state.credit + budget - quantised.bits, -cap), cap)
        self.thresholds = thresholds[np.searchsorted(entries.tensor, range(len(residual.sizes)))]
        return quantised

    def _search(
        self, residual: Residual, blocks: Blocks, target: float, slack: float, overshoot: float
    ) -> tuple[Quantised, Choice]:
        """Newton's method on ln(bits) against ln(level), from last round's level, in a bracket."""
        state = self.controller
        lowest, highest = (math.log(end) for end in self.rule.span(residual))
        low, high = lowest - 1e-3, highest + 1e-3
        at = math.log(state.level) if state.level else highest - min(4, (highest - lowest) / 2)
        best: tuple[float, Quantised, Choice] | None = None
        last: tuple[float, float] | None = None
        for attempt in range(_MAX_TRIES):
            at = min(max(at, lowest), highest)
            choice = self._choose(residual, at, int(target) // 2)  # An entry takes 2 bits or more.
            bits = 8 * target
            if choice is not None:
                quantised = quantise(*choice, blocks, overshoot)
                bits = quantised.bits
                if best is None or abs(bits - target) < best[0]:
                    best, state.level = (abs(bits - target), quantised, choice), math.exp(at)
                if last is not None and last[1] != bits and bits > MIN_BITS:
                    slope = math.log(last[1] / bits) / (at - last[0])
                    state.slope = min(max(slope, 0.03), 200.0)
                last = at, bits
            low, high = (at, high) if bits > target else (low, at)
            if abs(bits - target) <= slack or low >= highest or high <= lowest:
                break
            if high - low < 1e-5:
                break
            # Steps double while they keep falling short, and bisection rescues a slow approach.
            bracketed = low >= lowest and high <= highest
            move = math.log(bits / target) / state.slope
            at += move if bracketed else move * 2.0 ** max(attempt - 1, 0)
            if bracketed and (not low < at < high or (attempt > 3 and attempt % 2)):
                at = (low + high) / 2
        if best is None:
            choice = self._choose(residual, min(high, highest), int(residual.sizes.sum()))
            assert choice is not None
            return quantise(*choice, blocks, overshoot), choice
        return best[1:]

    def _choose(self, residual: Residual, log_level: float, limit: int) -> Choice | None:
        seed = self.seed << 32 | self.controller.rounds
        return self.rule.choose(residual, math.exp(log_level), limit, seed)
