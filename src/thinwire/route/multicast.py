"""Choose the trees on which every worker's message reaches all the others unchanged."""

from collections.abc import Iterator

from thinwire.route.cost import SMALLEST_CHUNK, WIRE_FACTOR, costed
from thinwire.route.fabric import Fabric
from thinwire.route.packing import Packing
from thinwire.route.plan import Plan, Tree
from thinwire.route.trees import direct_trees, ring_trees, star_trees

CLEAR_MARGIN = 1.04  # a plan must be this much faster than a simpler one to replace it
LARGE_MESSAGE, HUGE_MESSAGE = 1_000_000, 10_000_000
_ENOUGH, _NEAR = 1.04, 1.09  # the busiest link over the bound: where the search ends, or may end
_FEW_UNITS, _MANY_UNITS, _MOST_UNITS = 8, 32, 256


def plan_multicast(fabric: Fabric, message_bytes: int, bound: float) -> Plan:
    """The fastest of the baselines and of ever finer packings. `bound` is in seconds a byte.

    A large message goes out layer by layer, which hides waits at relays that the cost model
    counts in full, but cannot hide link time. So it takes the fastest plan that loads the links
    near the bound, unless that is clearly slower than a baseline, as long latencies can make it.
    """
    plans = [costed(fabric, direct_trees(fabric), message_bytes, bound)]
    if fabric.uniform or plans[0].seconds <= CLEAR_MARGIN * WIRE_FACTOR * bound * message_bytes:
        return plans[0]
    for trees in (star_trees, ring_trees):
        plans.append(costed(fabric, trees(fabric), message_bytes, bound))
    baseline = min(plan.seconds for plan in plans)
    for packed in _packings(fabric, message_bytes, bound):
        plans.append(costed(fabric, packed, message_bytes, bound))

    if message_bytes < LARGE_MESSAGE:
        return _fastest(plans)
    near = [plan for plan in plans if fabric.busiest(plan.trees) <= _NEAR * bound]
    allowed = baseline * (CLEAR_MARGIN if message_bytes < HUGE_MESSAGE else 1.25)
    return _fastest([plan for plan in near if plan.seconds <= allowed] or plans)


def _packings(fabric: Fabric, message_bytes: int, bound: float) -> Iterator[tuple[Tree, ...]]:
    """Where the bound can be reached, a large message presses on, and gives up depth for it."""
    presses_on = fabric.plain and message_bytes >= LARGE_MESSAGE
    most_units = _MOST_UNITS if presses_on else min(message_bytes // SMALLEST_CHUNK, _MANY_UNITS)
    packing = Packing(fabric, [[worker] for worker in range(fabric.workers)], message_bytes, bound)
    for trees in packing.refine(most_units, _ENOUGH * bound):
        yield trees
        if packing.units >= _MANY_UNITS and packing.busiest <= _NEAR * bound:
            return
        if presses_on and packing.units >= _FEW_UNITS:
            packing.wait_worth /= 8


def _fastest(plans: list[Plan]) -> Plan:
    """The first, and so the simplest, that no other beats by a clear margin."""
    least = min(plan.seconds for plan in plans)
    return next(plan for plan in plans if plan.seconds <= CLEAR_MARGIN * least)
