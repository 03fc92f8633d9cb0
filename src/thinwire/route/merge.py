"""Choose the trees on which chunks are summed on the way to a root, and sent back down."""

from thinwire.route.cost import SMALLEST_CHUNK, costed
from thinwire.route.fabric import MOST_HOSTS, Fabric
from thinwire.route.packing import MOST_CHILDREN, Packing
from thinwire.route.plan import MANY_WORKERS, Plan, Tree
from thinwire.route.trees import hubs

_LEVEL_MARGIN = 1.1  # each level of lossy merging must pay for itself by this factor
_MOST_ROOTS = 8
_UNITS_A_ROOT = 4
_MOST_EDGES = MANY_WORKERS**2  # of all rotated trees together


def plan_merge(fabric: Fabric, message_bytes: int, bound: float) -> Plan:
    """The best of the rotated trees and of ever finer packings. `bound` is in seconds a byte."""
    chunks = max(message_bytes // SMALLEST_CHUNK, 1)
    workers = fabric.workers
    plans = []
    if not fabric.servers and fabric.joined[:workers, :workers].sum() == workers * (workers - 1):
        plans.append(costed(fabric, _rotated(fabric, chunks), message_bytes, bound))
        if fabric.uniform:
            return plans[0]
    # A step's work grows with the square of the size, so large networks get fewer steps.
    effort = min(_MOST_ROOTS, MOST_HOSTS // fabric.size)
    roots = hubs(fabric)[:effort]
    packing = Packing(fabric, [roots], message_bytes, bound, merge=True)
    for trees in packing.refine(min(chunks, _UNITS_A_ROOT * effort), 1.02 * bound):
        plans.append(costed(fabric, trees, message_bytes, bound))
    return min(plans, key=_handicapped)


def _handicapped(plan: Plan) -> float:
    """The time, raised for each level of merging, and a little for each tree."""
    levels = sum(tree.share * tree.levels for tree in plan.trees)
    return plan.seconds * _LEVEL_MARGIN**levels * len(plan.trees) ** 0.02


def _rotated(fabric: Fabric, chunks: int) -> list[Tree]:
    """Copies of one shallow tree, each turned further round the ring of workers.

    With N copies each worker takes each place once, and so sends 2(N - 1)/N of a message, as in
    a ring all-reduce. With fewer, the inner places of the copies overlap as little as they can.
    """
    n = fabric.workers
    count, fan = min(chunks, n, _MOST_EDGES // n), _least_fan(n)
    trees = []
    for root in (copy * n // count for copy in range(count)):
        turned = fabric.names[root:n] + fabric.names[:root]
        down = tuple((turned[(place - 1) // fan], turned[place]) for place in range(1, n))
        trees.append(Tree(turned[0], 1 / count, down, tuple((b, a) for a, b in reversed(down))))
    return trees


def _least_fan(n: int) -> int:
    """The fewest children a node that keep a tree of n nodes as shallow as it may be."""
    depth = 1
    while True:
        for fan in range(1, MOST_CHILDREN + 1):
            if sum(fan**level for level in range(depth + 1)) >= n:
                return fan
        depth += 1
