"""The usual ways to send every worker's message to all the others, as multicast plans.

Where two hosts cannot talk, their traffic takes the fewest hops. A host that a message has
already passed is not sent it again.
"""

from collections.abc import Callable, Iterable
from itertools import pairwise

import numpy as np

from thinwire.route.bounds import multicast_bound
from thinwire.route.cost import costed
from thinwire.route.fabric import Fabric
from thinwire.route.plan import Plan, Tree
from thinwire.route.staged import Item, staged_routes
from thinwire.route.topology import Topology


def direct(topology: Topology, message_bytes: int) -> Plan:
    """Each worker sends to each of the others."""
    return _plan(topology, message_bytes, direct_trees)


def ring(topology: Topology, message_bytes: int) -> Plan:
    """Each message goes round the workers, in file order."""
    return _plan(topology, message_bytes, ring_trees)


def star(topology: Topology, message_bytes: int) -> Plan:
    """Each message goes to the server, or else the best-connected host, and on to the others."""
    return _plan(topology, message_bytes, star_trees)


def staged(topology: Topology, message_bytes: int) -> Plan:
    """Algorithm 3's trees, with one item for each worker, but pipelined like the other plans."""
    return _plan(topology, message_bytes, _staged_trees)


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


def _staged_trees(fabric: Fabric) -> list[Tree]:
    workers = fabric.topology.workers
    routes = staged_routes(fabric.topology, [Item(name, workers, 1) for name in workers])
    return [Tree(name, 1.0, edges) for name, edges in zip(workers, routes.trees, strict=True)]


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


def _plan(topology: Topology, message_bytes: int, trees: Callable[[Fabric], list[Tree]]) -> Plan:
    fabric = Fabric(topology)
    return costed(fabric, trees(fabric), message_bytes, multicast_bound(fabric))
