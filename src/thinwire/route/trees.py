"""The usual ways to send every worker's message to all the others: direct, ring and star.

Where two hosts cannot talk, their traffic takes the fewest hops. A host that a message has
already passed is not sent it again.
"""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from thinwire.route.fabric import Fabric
from thinwire.route.plan import Tree


def direct_trees(fabric: Fabric) -> list[Tree]:
    workers = range(fabric.workers)
    return [_tree(fabric, source, ((source, w) for w in workers)) for source in workers]


def ring_trees(fabric: Fabric) -> list[Tree]:
    n = fabric.workers
    return [_tree(fabric, s, pairwise((s + i) % n for i in range(n))) for s in range(n)]


def star_trees(fabric: Fabric) -> list[Tree]:
    workers, hub = range(fabric.workers), hubs(fabric)[0]
    return [_tree(fabric, s, [(s, hub), *((hub, w) for w in workers)]) for s in workers]


def hubs(fabric: Fabric) -> list[int]:
    """The servers, or else all hosts: first those that reach most workers, then the fastest."""
    both_ways = (fabric.slowness + fabric.slowness.T)[:, : fabric.workers]
    np.fill_diagonal(both_ways, 0)
    apart = np.isinf(both_ways)
    missing, slowness = apart.sum(axis=1), np.where(apart, 0, both_ways).sum(axis=1)
    return sorted(fabric.servers or range(fabric.size), key=lambda h: (missing[h], slowness[h]))


def _tree(fabric: Fabric, source: int, legs: Iterable[tuple[int, int]]) -> Tree:
    """Follow each leg from the last host on it that has the message."""
    reached = {source}
    edges: list[tuple[int, int]] = []
    for a, b in legs:
        path = fabric.route(a, b)
        start = max(i for i, host in enumerate(path) if host in reached)
        edges += pairwise(path[start:])
        reached.update(path[start:])
    needed = set(range(fabric.workers))
    for a, b in reversed(edges):
        if b in needed:
            needed.add(a)
    return Tree(fabric.names[source], 1.0, fabric.named(e for e in edges if e[1] in needed))
