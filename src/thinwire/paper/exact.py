"""The best order of a few transfers, by dynamic programming over the set already sent."""

import numpy as np

from thinwire.paper.graph import members
from thinwire.paper.waits import Indices, Waits, unpack, weigh


def best_order(waits: Waits) -> Indices:
    """An order with the least makespan, in O(n·2ⁿ) time.

    If r arrives last of the set S, the work that S∖r does not release cannot start before T(S):
    end(S) = min over r in S of max(end(S∖r), T(S) + blocked(S∖r)).
    """
    n = len(waits.link)
    bits = 1 << np.arange(n)
    released = np.bincount(waits.needs @ bits, waits.work, minlength=1 << n)
    for bit in bits:
        halves = released.reshape(-1, 2, bit)
        halves[:, 1] += halves[:, 0]
    blocked = (released[-1] - released).tolist()
    arrival = weigh(unpack(range(1 << n), n), waits.link).tolist()

    # Among equal ends, -r keeps transfers in the order in which they were declared.
    best = [(0.0, 0)]
    for sent in range(1, 1 << n):
        before = ((r, sent ^ (1 << r)) for r in members(sent))
        best.append(min((max(best[s][0], arrival[sent] + blocked[s]), -r) for r, s in before))

    backwards = []
    sent = (1 << n) - 1
    while sent:
        backwards.append(-best[sent][1])
        sent ^= 1 << backwards[-1]
    return np.array(backwards[::-1], dtype=np.intp)
