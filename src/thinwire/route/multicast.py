"""Choose the trees on which every worker's message reaches all the others unchanged."""

from thinwire.route.baselines import direct_trees, ring_trees, star_trees
from thinwire.route.cost import SMALLEST_CHUNK, WIRE_FACTOR, costed
from thinwire.route.fabric import Fabric
from thinwire.route.packing import Packing
from thinwire.route.plan import Plan

CLEAR_MARGIN = 1.04  # a plan must be this much faster than a simpler one to replace it
LARGE_MESSAGE = 1_000_000
_ENOUGH, _NEAR = 1.04, 1.09  # the busiest link over the bound: where the search ends, or may end
_MOST_UNITS = 64


def plan_multicast(fabric: Fabric, message_bytes: int, bound: float) -> Plan:
    """The fastest of the baselines and of ever finer packings. `bound` is in seconds a byte.

    A large message takes the fastest of the plans that load the links near the bound, unless
    latency makes that slower than a baseline. Link time is what no overlap of one layer's
    transfer with the next can hide.
    """
    plans = [costed(fabric, direct_trees(fabric), message_bytes, bound)]
    if fabric.uniform or plans[0].seconds <= CLEAR_MARGIN * WIRE_FACTOR * bound * message_bytes:
        return plans[0]
    for trees in (star_trees, ring_trees):
        plans.append(costed(fabric, trees(fabric), message_bytes, bound))
    baseline = _fastest(plans)

    packing = Packing(fabric, [[worker] for worker in range(fabric.workers)], message_bytes, bound)

    def search(most_units: int, enough: float) -> None:
        for packed in packing.refine(most_units, enough * bound):
            plans.append(costed(fabric, packed, message_bytes, bound))

    search(min(message_bytes // SMALLEST_CHUNK, _MOST_UNITS), _ENOUGH)
    if message_bytes < LARGE_MESSAGE:
        return _fastest(plans)
    if packing.busiest > _NEAR * bound and fabric.plain:
        packing.wait_worth /= 30
        search(4 * _MOST_UNITS, _NEAR)
    near = [
        plan
        for plan in plans
        if plan.seconds <= CLEAR_MARGIN * baseline.seconds
        and fabric.busiest(plan.trees) <= _NEAR * bound
    ]
    return _fastest(near or plans)


def _fastest(plans: list[Plan]) -> Plan:
    """The first, and so the simplest, that no other beats by a clear margin."""
    least = min(plan.seconds for plan in plans)
    return next(plan for plan in plans if plan.seconds <= CLEAR_MARGIN * least)
