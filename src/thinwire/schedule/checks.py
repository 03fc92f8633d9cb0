"""The check that every time and size goes through."""

import math

from thinwire.errors import InputError


def amount(value: float, what: str) -> float:
    """Return `value` as a float, or raise `InputError` unless it is finite and not negative."""
    try:
        if 0 <= value < math.inf:
            return float(value)
    except TypeError, ValueError:
        pass
    raise InputError(f"{what} must be a finite number, 0 or more, not {value!r}")
