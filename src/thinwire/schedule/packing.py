"""Group consecutive blocks into transfers: more groups overlap more, and each has a cost."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from thinwire.errors import InputError
from thinwire.schedule.checks import amount

type Floats = NDArray[np.float64]
type Indices = NDArray[np.intp]

MAX_GROUPS = 32
NEGLIGIBLE = 0.01


def pack(
    sizes: Sequence[float], compute: Sequence[float], rate: float, overhead: float
) -> list[int]:
    """The end index (exclusive) of each group, so that the forward pass ends early.

    Block i has `sizes[i]` bytes, and `compute[i]` seconds run between its first use and the next
    block's. Groups follow one another at `rate` bytes/s, a block can be used once its whole group
    has arrived, and each group adds `overhead` seconds that nothing hides. So k groups end at

        k·overhead + max over groups [i, j) of (sum(sizes[:j]) / rate + sum(compute[i:])).

    Returns the fewest groups that end within 1% of the best that up to 32 groups can do.
    """
    if len(sizes) != len(compute):
        raise InputError(f"there are {len(sizes)} sizes but {len(compute)} compute times")
    if not rate > 0:
        raise InputError(f"the rate must be more than 0 bytes/s, not {rate!r}")
    overhead = amount(overhead, "the overhead")
    arrival = np.cumsum([0.0, *(amount(size, "a block's size") for size in sizes)]) / rate
    done = np.cumsum([0.0, *(amount(seconds, "a compute time") for seconds in compute)])
    left = done[-1] - done

    best = arrival + left[0]
    starts = [np.zeros(len(best), dtype=np.intp)]
    finish = [best[-1] + overhead]
    for groups in range(2, min(MAX_GROUPS, len(sizes)) + 1):
        best, start = _add_group(best, arrival, left)
        starts.append(start)
        finish.append(best[-1] + groups * overhead)

    enough = int(np.argmax(np.array(finish) <= min(finish) * (1 + NEGLIGIBLE)))
    ends = [len(sizes)]
    for start in starts[enough::-1]:
        ends.append(int(start[ends[-1]]))
    return sorted(set(ends) - {0})


def _add_group(best: Floats, arrival: Floats, left: Floats) -> tuple[Floats, Indices]:
    """For each j, the least max(best[i], arrival[j] + left[i]) over i ≤ j, and that i.

    `best[i]` is the least end for the first i blocks with one group fewer. It rises with i while
    `left[i]` falls, so the best i is on one side or the other of where the two terms cross.
    """
    j = np.arange(len(best))
    crossing = np.searchsorted(best - left, arrival)
    start = np.clip([crossing - 1, crossing], 0, j)
    ends = np.maximum(best[start], arrival + left[start])
    side = ends.argmin(axis=0)
    return ends[side, j], start[side, j]
