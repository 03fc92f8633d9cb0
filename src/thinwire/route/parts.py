"""Which hosts can exchange messages, in both directions, through any others."""

from thinwire.errors import InputError
from thinwire.route.topology import Limit, Topology, listing


def connected_hosts(topology: Topology) -> tuple[str, ...]:
    """The hosts that can take part, in the order of `hosts`. Refuses a split network."""
    part = _largest(topology)
    if apart := [repr(name) for name in topology.workers if name not in part]:
        inside = [repr(name) for name in topology.workers if name in part]
        raise InputError(
            f"the network is split: {listing(apart)} cannot both send to and hear from "
            f"{listing(inside, 3)}. Add links, or keep only the largest part with --largest-part "
            "(in Python, Topology.read(file, largest_part=True))"
        )
    return tuple(name for name in topology.hosts if name in part)


def keep_largest_part(topology: Topology) -> Topology:
    """The connected part with the most workers."""
    part = _largest(topology)
    limits = (
        Limit(limit.name, limit.rate, tuple(e for e in limit.links if part.issuperset(e)))
        for limit in topology.limits
    )
    return Topology(
        tuple(node for node in topology.nodes if node.name in part),
        tuple(link for edge, link in topology.link.items() if part.issuperset(edge)),
        tuple(limit for limit in limits if limit.links),
    )


def _largest(topology: Topology) -> set[str]:
    forward: dict[str, set[str]] = {node.name: set() for node in topology.nodes}
    backward: dict[str, set[str]] = {node.name: set() for node in topology.nodes}
    for a, b in topology.link:
        forward[a].add(b)
        backward[b].add(a)
    parts: list[set[str]] = []
    for name in topology.workers:
        if not any(name in part for part in parts):
            parts.append(_reach(forward, name) & _reach(backward, name))
    return max(parts, key=lambda part: len(part.intersection(topology.workers)))


def _reach(neighbours: dict[str, set[str]], start: str) -> set[str]:
    seen, frontier = {start}, [start]
    while frontier:
        fresh = neighbours[frontier.pop()] - seen
        seen |= fresh
        frontier += fresh
    return seen
