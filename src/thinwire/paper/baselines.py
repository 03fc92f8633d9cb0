"""The multicast plans that ours is compared with: the usual three, and Algorithm 3's."""

from collections.abc import Callable

from thinwire.paper.staged import Item, staged_routes
from thinwire.route.bounds import multicast_bound
from thinwire.route.cost import costed
from thinwire.route.fabric import Fabric
from thinwire.route.plan import Plan, Tree
from thinwire.route.topology import Topology
from thinwire.route.trees import direct_trees, ring_trees, star_trees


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


def _staged_trees(fabric: Fabric) -> list[Tree]:
    workers = fabric.topology.workers
    routes = staged_routes(fabric.topology, [Item(name, workers, 1) for name in workers])
    return [Tree(name, 1.0, edges) for name, edges in zip(workers, routes.trees, strict=True)]


def _plan(topology: Topology, message_bytes: int, trees: Callable[[Fabric], list[Tree]]) -> Plan:
    fabric = Fabric(topology)
    return costed(fabric, trees(fabric), message_bytes, multicast_bound(fabric))
