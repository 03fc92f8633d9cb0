"""Chooses the routes of a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from thinwire.rounds.routes import LAST_RESORT, Routes
from thinwire.route.plan import Plan, merge_groups
from thinwire.route.topology import Topology

_NOMINAL_RATE = 10e6  # Of the even network that stands in where timing must not matter.
_LARGE = 10**7  # Bytes. On an even network, a merge for this many sends just what a ring does.
_COARSER = 256  # A coarse merge is cut as if its message were this many times smaller.


@dataclass(frozen=True)
class Demand:
    """Messages of `dense_bytes` / `ratio` a round, with `merge_ratio` in its place if merged."""

    dense_bytes: int
    ratio: float
    merge_ratio: float
    pattern: str
    adaptive: bool  # Whether the ratio may yet fall to 1, and the result depend on timing.
    given: bool  # Whether the network was given, and not measured.

    @property
    def probe_bytes(self) -> int:
        """A link needs measuring only as far as the messages that it may carry can tell."""
        return self.dense_bytes if self.adaptive else int(2 * self.dense_bytes / self.ratio)


def choose_routes(
    network: Topology,
    names: Sequence[str],
    talking: frozenset[tuple[int, int]],
    demand: Demand,
) -> Routes:
    """The plans for this network, among nodes `names` of which the pairs `talking` can talk.

    Who sums what changes the numbers. So with a fixed ratio on measured links, the pattern and
    the merge trees are those of an even network, and only their edges follow the measurements.
    """
    from thinwire.route.planner import MERGE_BYTES, make_plan  # Only rank 0 pays for the import.

    dense_bytes, ratio, merge_ratio = demand.dense_bytes, demand.ratio, demand.merge_ratio
    workers, size = len(network.workers), max(int(dense_bytes / ratio), 1)
    trusted = demand.given or demand.adaptive
    basis = network if trusted else Topology.uniform(network.workers, _NOMINAL_RATE)
    pattern, multicast, merge = demand.pattern, None, None
    # Multicast must never send more than a dense ring all-reduce would.
    if pattern == "auto" and ratio < workers / 2:
        pattern = "merge"
    merge_bytes = size
    if ratio == 1 and pattern == "merge" and not trusted and size > 1000 * workers:
        size = max(size, _LARGE)
    chosen = make_plan(basis, size, pattern, max(ratio / merge_ratio, MERGE_BYTES))
    if chosen.pattern == "merge":
        merge = chosen
    else:
        multicast = chosen if trusted else make_plan(network, size, "multicast")
        if demand.adaptive and pattern == "auto" and workers > 2:
            merge, merge_bytes = make_plan(basis, dense_bytes, "merge"), dense_bytes

    hops = []
    for a, b in sorted(talking):
        if path := network.path(names[a], names[b]):
            links = [network.link[edge] for edge in pairwise(path)]
            hops.append((a, b, min(k.rate for k in links) / 8, sum(k.latency for k in links)))
    latency = max((hop[3] for hop in hops), default=0.0)

    def byte_seconds(plan: Plan, planned_bytes: int) -> float:
        delay = latency * max(tree.depth + tree.levels for tree in plan.trees)
        return max(plan.seconds - delay, plan.lower_bound_seconds) / planned_bytes

    lossy = byte_seconds(multicast or chosen, size)
    if not trusted and merge is not None:
        lossy *= _NOMINAL_RATE / 8 / min((hop[2] for hop in hops), default=math.inf)
    lossless = byte_seconds(merge, merge_bytes) if merge and multicast else lossy
    known = {hop[:2] for hop in hops}
    hops += [(a, b, LAST_RESORT, 0.0) for a, b in sorted(talking) if (a, b) not in known]
    # Where a lossless merge is quick, or its trees are shallow, the cost of each chunk matters
    # more than a pipeline does.
    coarse = multicast is not None or (ratio == 1 and not trusted)
    groups = merge_groups(merge_bytes // (_COARSER if coarse else 1), len((merge or chosen).trees))
    plans = chosen.pattern, multicast, merge, trusted, merge_bytes, groups
    return Routes(names, *plans, hops, lossy, lossless)
