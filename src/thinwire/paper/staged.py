"""The paper's Algorithm 3: a tree for each item, under the staged cost of DGCL (Cai et al., 2021).

An edge belongs to stage k if its sender is at depth k. Within a stage, load is summed on each
link and limit. A stage lasts as long as its slowest one, and a plan costs the sum of its stages.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from thinwire.errors import InputError
from thinwire.route.fabric import Fabric
from thinwire.route.topology import Edge, Topology

_HOP_CHARGE = 1e-6  # of the hop's own time: among free routes, the short and fast one wins


@dataclass(frozen=True)
class Item:
    """`size` bytes that must get from `source` to each of `destinations`."""

    source: str
    destinations: tuple[str, ...]
    size: float


@dataclass(frozen=True)
class StagedRoutes:
    """Each item's (parent, child) edges, parents first, and the staged cost in seconds."""

    trees: tuple[tuple[Edge, ...], ...]
    seconds: float


class _Stages:
    """The seconds of load on each resource in each stage."""

    def __init__(self, fabric: Fabric) -> None:
        self.fabric = fabric
        self.load: dict[tuple[int, int], float] = defaultdict(float)
        self.length: dict[int, float] = defaultdict(float)
        self.onward: list[list[int]] = [row.nonzero()[0].tolist() for row in fabric.joined]

    def after(self, stage: int, a: int, b: int, size: float) -> dict[int, float]:
        """The load on each resource of a hop, were it to carry `size` more bytes."""
        used = self.fabric.resources(a, b)
        return {
            r: self.load[stage, r] + used.count(r) * size / self.fabric.capacity.item(r)
            for r in used
        }

    def weight(self, stage: int, a: int, b: int, size: float) -> float:
        """The rise in the plan's cost, plus a little."""
        rise = max(self.after(stage, a, b, size).values()) - self.length[stage]
        return max(rise, 0.0) + _HOP_CHARGE * size * self.fabric.slowness.item(a, b)

    def add(self, stage: int, a: int, b: int, size: float) -> None:
        for resource, seconds in self.after(stage, a, b, size).items():
            self.load[stage, resource] = seconds
            self.length[stage] = max(self.length[stage], seconds)


def staged_routes(topology: Topology, items: Iterable[Item]) -> StagedRoutes:
    """Grow each item's tree from its source, by the cheapest path to a missing destination.

    Any host may relay. Only the destinations need to be reachable.
    """
    fabric = Fabric(topology, topology.hosts)
    stages = _Stages(fabric)
    trees = []
    for item in items:
        for name in (item.source, *item.destinations):
            if name not in fabric.index:
                raise InputError(f"{name!r} is not a host of this topology")
        depth = {fabric.index[item.source]: 0}
        edges: list[tuple[int, int]] = []
        while missing := {fabric.index[name] for name in item.destinations} - depth.keys():
            path = _cheapest_path(stages, depth, missing, item.size)
            if not path:
                raise InputError(f"{item.source!r} cannot reach {fabric.names[min(missing)]!r}")
            for a, b in path:
                stages.add(depth[a], a, b, item.size)
                depth[b] = depth[a] + 1
            edges += path
        trees.append(fabric.named(edges))
    return StagedRoutes(tuple(trees), sum(stages.length.values()))


def _cheapest_path(
    stages: _Stages, depth: dict[int, int], missing: set[int], size: float
) -> tuple[tuple[int, int], ...]:
    """Dijkstra from the whole tree. An edge's weight depends on the depth at which it is met."""
    queue: list[tuple[float, int, int, tuple[tuple[int, int], ...]]]
    queue = sorted((0.0, stage, host, ()) for host, stage in depth.items())
    reached = set()
    while queue:
        cost, stage, a, path = heapq.heappop(queue)
        if a in missing:
            return path
        if a in reached:
            continue
        reached.add(a)
        for b in stages.onward[a]:
            if b not in reached and b not in depth:
                total = cost + stages.weight(stage, a, b, size)
                heapq.heappush(queue, (total, stage + 1, b, (*path, (a, b))))
    return ()
