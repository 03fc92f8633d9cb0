"""One end's options: how much goes in a message, and by which rule."""

import math
from numbers import Real

from thinwire.compress.budget import budget_bytes, is_lossless
from thinwire.compress.rules import RULES, Rule
from thinwire.errors import InputError


class Sender:
    """Compresses at a ratio, by a rule. It holds no state: a client's must live in its context."""

    def __init__(self, ratio: float | str, rule: Rule | str) -> None:
        if isinstance(ratio, bool) or not isinstance(ratio, Real) or not 1 <= ratio < math.inf:
            raise InputError(f"ratio must be 'auto' or a number of at least 1, not {ratio!r}")
        chosen = RULES.get(rule) if isinstance(rule, str) else rule
        if not isinstance(chosen, Rule) or isinstance(chosen, type):
            raise InputError(f"rule must be one of {', '.join(RULES)} or a rule, not {rule!r}")
        self.ratio: float = float(ratio)
        self.rule: Rule = chosen

    def budget(self, weights: int) -> float | None:
        """The bytes of a message for so many weights; None if it is lossless."""
        return None if is_lossless(self.ratio) else budget_bytes(weights, self.ratio)
