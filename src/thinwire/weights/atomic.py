"""Changes that an exception cannot cut in two.

Python raises, and runs signal handlers, only between its own instructions. So native calls that
are made from native code, one after the other, happen together or not at all.
"""

import operator
from collections import deque
from collections.abc import Hashable, Iterable
from functools import partial

from thinwire.weights.backends.passes import Write

type Progress = dict[Hashable, int]
"""For each job, how many of its writes have been made."""


def commit(*writes: Write) -> None:
    """Make all of these writes, with no Python in between."""
    deque(map(operator.call, writes), maxlen=0)


def resume(writes: Iterable[Write], progress: Progress, job: Hashable) -> None:
    """Make those of a job's writes that have not been made yet."""
    for number, write in enumerate(writes, 1):
        if number > progress.get(job, 0):
            commit(write, partial(progress.__setitem__, job, number))
