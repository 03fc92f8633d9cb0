"""Which nodes can exchange messages, in both directions, through any others."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from thinwire.route.elements import Edge


def largest_part(edges: Iterable[Edge], workers: Sequence[str]) -> frozenset[str]:
    """The strongly connected part that has the most workers."""
    forward: dict[str, set[str]] = defaultdict(set)
    backward: dict[str, set[str]] = defaultdict(set)
    for a, b in edges:
        forward[a].add(b)
        backward[b].add(a)
    parts: list[set[str]] = []
    for name in workers:
        if not any(name in part for part in parts):
            parts.append(_reach(forward, name) & _reach(backward, name))
    return frozenset(max(parts, key=lambda part: len(part.intersection(workers))))


def _reach(neighbours: dict[str, set[str]], start: str) -> set[str]:
    seen, frontier = {start}, [start]
    while frontier:
        fresh = neighbours[frontier.pop()] - seen
        seen |= fresh
        frontier += fresh
    return seen
