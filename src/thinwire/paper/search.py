"""A good order for a graph of any size: greedy starts, each improved by moving transfers."""

import numpy as np
from numpy.typing import NDArray

from thinwire.paper.tictac import johnson
from thinwire.paper.waits import Floats, Indices, Waits, weigh

# The moves tried on each start. A count and not a deadline, so that every rank finds one order.
MOVES = 128
SWEEPS = 3


def good_order(waits: Waits) -> Indices:
    """The best of three improved starts. One is the paper's, so the result is never worse."""
    _, forwards = _greedy(waits.needs, waits.feeds, waits.link, waits.work)
    # With time reversed, the processor feeds the link: a transfer waits for the jobs that use it.
    backwards, _ = _greedy(waits.feeds, waits.needs, waits.work, waits.link)
    improved = [_improve(waits, start) for start in (johnson(waits), forwards, backwards[::-1])]
    return min(improved, key=lambda result: result[0])[1]


def _greedy(
    needs: NDArray[np.bool_], feeds: NDArray[np.bool_], price: Floats, reward: Floats
) -> tuple[Indices, Indices]:
    """Finish the rows of `needs` one at a time, each by paying for the columns that it lacks.

    The next row is the cheapest of those whose reward covers their cost, or else the one with the
    least cost for its reward. Unlike P, this sees work that waits for several transfers.
    Returns the rows in the order finished, and the columns in the order paid for.
    """
    cost = weigh(needs, price)
    missing = needs.sum(axis=1)
    unpaid = np.ones(len(price), dtype=bool)
    waiting = np.arange(len(reward))
    rows: list[int] = []
    columns: list[int] = []
    while len(waiting):
        owed, offered = cost[waiting], reward[waiting]
        gains = owed <= offered
        if gains.any():
            row = waiting[np.where(gains, owed, np.inf).argmin()]
        else:
            row = waiting[(offered / owed).argmax()]
        for column in np.flatnonzero(needs[row] & unpaid).tolist():
            unpaid[column] = False
            cost -= price[column] * feeds[column]
            missing -= feeds[column]
            columns.append(column)
        done = missing[waiting] == 0
        rows.extend(waiting[done])
        waiting = waiting[~done]
    return np.array(rows, dtype=np.intp), np.array(columns, dtype=np.intp)


def _improve(waits: Waits, order: Indices) -> tuple[float, Indices]:
    """Move transfers, longest first, each to its best place. Returns the makespan and the order."""
    end = np.inf
    last = _last_needed(waits.needs, order)
    for r in np.tile(np.argsort(-waits.link, kind="stable"), SWEEPS)[:MOVES]:
        was = int((order == r).argmax())
        others = np.delete(order, was)
        released = last == was
        last -= last > was
        last[released] = _last_needed(waits.needs[released], others[:was])
        ends = _ends_by_place(waits, others, last, r)
        # The latest of equal places, which makes room ahead for the moves that follow.
        place = len(others) - int(ends[::-1].argmin())
        end = ends[place]
        order = np.insert(others, place, r)
        last += last >= place
        last[waits.feeds[r] & (last < place)] = place
    return end, order


def _last_needed(needs: NDArray[np.bool_], order: Indices) -> Indices:
    """For each job, the place in `order` of the last transfer that it needs, or -1."""
    latest_first = np.ones((len(needs), len(order) + 1), dtype=bool)
    latest_first[:, :-1] = needs.take(order[::-1], axis=1)
    return len(order) - 1 - latest_first.argmax(axis=1)


def _ends_by_place(waits: Waits, others: Indices, last: Indices, r: int) -> Floats:
    """The makespan with r put at each place among `others`, all in linear time.

    The makespan is the greatest, over places k, of arrival(k) + the work not released before k.
    `last` is `_last_needed` for `others`.
    """
    places = len(others) + 1
    free = np.cumsum(np.bincount(last + 1, waits.work * ~waits.feeds[r], minlength=places))
    held = np.cumsum(np.bincount(last + 1, waits.work * waits.feeds[r], minlength=places))
    blocked_until_r = free[-1] - free + held[-1]
    blocked_after_r = blocked_until_r - held
    start = np.concatenate(([0.0], np.cumsum(waits.link[others])))

    ends = start + waits.link[r] + blocked_until_r
    ahead = np.maximum.accumulate(start[1:] + blocked_until_r[:-1])
    behind = np.maximum.accumulate((start[1:] + waits.link[r] + blocked_after_r[:-1])[::-1])
    ends[1:] = np.maximum(ends[1:], ahead)
    ends[:-1] = np.maximum(ends[:-1], behind[::-1])
    return ends
