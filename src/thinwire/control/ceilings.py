"""The most that `ratio="auto"` compresses, by pattern. docs/results.md has the accuracies."""

import math

GRADIENT_CEILINGS = {"multicast": 16.0, "merge": 10.0}
PLAIN_CEILINGS = {"multicast": 100.0, "merge": 50.0}
"""For updates that lack some of the corrections in `corrections`, or the entropy rule."""

_LEAST_CEILING = 50.0
_EARLY_STEPS = 50, 150  # Before each of these, the ceiling is halved.
_LEAST_MESSAGE = 400  # Bytes. Below this, headers take most of what would be saved.


def tuned_ceilings(workers: int) -> dict[str, float]:
    """More workers make more progress in a step, and so bear less delay."""
    scale = math.sqrt(4 / min(max(workers, 4), 64))
    return {"multicast": float(round(1000 * scale)), "merge": float(round(200 * scale))}


def ceiling_at(steps: float, safe: float, dense_bytes: int) -> float:
    """The ceiling after so many steps, where `safe` is one of those above.

    It is lower at first, when the residual is most of what has been learnt: a run that ended
    then would jump to weights that no rank had tried.
    """
    early = safe / 2 ** sum(steps < end for end in _EARLY_STEPS)
    return min(safe, max(min(early, dense_bytes // _LEAST_MESSAGE), _LEAST_CEILING))
