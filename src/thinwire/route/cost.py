"""How long a round takes: a queueing simulation of pieces on trees.

On each resource of its hop, a piece of p bytes takes 1.045 · (p + 130) / capacity, and 30 µs on
the processor at either end. Each resource serves pieces in the order that they became ready. A
piece arrives one latency after its last resource is done, and may then leave again. On the way up
a merge, a chunk leaves only once all the children's copies of it are whole.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

from thinwire.route.fabric import Fabric
from thinwire.route.plan import Plan, Tree, merge_groups

HEADER_BYTES = 130
WIRE_FACTOR = 1.045  # TCP/IP and Ethernet headers
HOP_SECONDS = 60e-6  # processor time for one piece, half at each end
SMALLEST_PIECE, LARGEST_PIECE = 1024, 1 << 20
SMALLEST_CHUNK = 500  # for one tree; below this, headers outweigh the balance gained
_EVENTS, _MOST_BATCHES = 1000, 32


@dataclass(slots=True)
class _Stop:
    """One host's place in one tree, on the way up or down."""

    host: int
    share: float
    inputs: int = 0
    sums: bool = False
    onward: list[_Stop] = field(default_factory=list)
    slowness: float = 0.0  # seconds a byte, summed over the slowest path that leads here
    slowest: float = 0.0  # that path's slowest hop


def costed(fabric: Fabric, trees: Sequence[Tree], message_bytes: int, bound: float) -> Plan:
    """These trees as a plan, with a piece size and a time. `bound` is in seconds a byte."""
    stops = [stop for tree in trees for stop in _stops(fabric, tree)]
    piece = _piece_bytes(fabric, stops, message_bytes, fabric.busiest(trees))
    groups = merge_groups(message_bytes, len(trees)) if trees[0].up else 0
    seconds = _simulate(fabric, stops, message_bytes, piece, groups)
    pattern = "merge" if groups else "multicast"
    return Plan(pattern, tuple(trees), seconds, bound * message_bytes, piece)


def _stops(fabric: Fabric, tree: Tree) -> list[_Stop]:
    root = _Stop(fabric.index[tree.source], tree.share)
    found = [root]
    for edges, rising in ((tree.up, True), (tree.edges, False)):
        stops = {tree.source: root}
        for edge in edges:
            for name in edge:
                if name not in stops:
                    stops[name] = _Stop(fabric.index[name], tree.share)
                    found.append(stops[name])
            a, b = stops[edge[0]], stops[edge[1]]
            a.onward.append(b)
            b.inputs, b.sums = b.inputs + 1, rising
            hop = fabric.slowness.item(a.host, b.host)
            if not rising and a.slowness + hop > b.slowness:
                b.slowness, b.slowest = a.slowness + hop, max(a.slowest, hop)
    return found


def _piece_bytes(fabric: Fabric, stops: list[_Stop], message_bytes: int, busiest: float) -> int:
    """The p that minimises overhead / p + fill · p, but no more than makes the overhead 0.5%.

    `fill` is the time a byte spends on the hops of a path other than its slowest. Pieces stay
    small even where nothing is forwarded, as an urgent one must wait for the one on the wire.
    """
    handled = [0.0] * fabric.size
    for stop in stops:
        handled[stop.host] += stop.share * (stop.inputs + len(stop.onward))
    overhead = busiest * HEADER_BYTES + max(handled) * HOP_SECONDS / 2
    piece = 200 * overhead / busiest if busiest else LARGEST_PIECE
    if fill := max(stop.slowness - stop.slowest for stop in stops):
        piece = min(piece, math.sqrt(overhead * message_bytes / fill))
    return int(min(max(piece, SMALLEST_PIECE), LARGEST_PIECE))


def _simulate(
    fabric: Fabric, stops: list[_Stop], message_bytes: int, piece: int, groups: int
) -> float:
    """The time at which the last piece arrives.

    To bound the work, a long run of pieces moves as a batch, known by the times at which its
    first and its last piece are ready. In a merge, each of a tree's `groups` chunks is a batch.
    """
    most = min(max(_EVENTS // len(stops), 1), _MOST_BATCHES)
    per_byte = (WIRE_FACTOR / fabric.capacity).tolist()
    free = [0.0] * len(per_byte)
    processor = [0.0] * fabric.size
    resources = cache(fabric.resources)

    def batches(stop: _Stop) -> tuple[int, float, float]:
        """How many there are, and the pieces in each, and a piece's bytes with its header."""
        size = stop.share * message_bytes
        chunks = groups or 1
        pieces = chunks * max(math.ceil(size / chunks / piece), 1)
        count = groups or min(pieces, most)
        return count, pieces / count, size / pieces + HEADER_BYTES

    queue = [
        (0.0, batch, order, 0.0, stop)
        for order, stop in enumerate(stops)
        if not stop.inputs
        for batch in range(batches(stop)[0])
    ]
    heapq.heapify(queue)
    partial: dict[tuple[int, int], tuple[int, float]] = {}
    end, order = 0.0, len(stops)
    while queue:
        ready, batch, _, complete, stop = heapq.heappop(queue)
        _, pieces, size = batches(stop)
        for target in stop.onward:
            first = last = alone = 0.0
            for resource in resources(stop.host, target.host):
                one = size * per_byte[resource]
                start = max(free[resource], ready)
                free[resource] = done = start + one * pieces
                first, last, alone = max(first, start + one), max(last, done), max(alone, one)
            for host in (stop.host, target.host):
                processor[host] = done = max(processor[host], ready) + pieces * HOP_SECONDS / 2
                last = max(last, done - HOP_SECONDS / 2)
            delay = fabric.latency.item(stop.host, target.host) + HOP_SECONDS
            first, last = first + delay, max(last, complete + alone) + delay
            end = max(end, last)
            if not target.onward:
                continue
            if target.sums:
                seen, others = partial.pop((id(target), batch), (0, 0.0))
                first = last = max(last, others)
                if seen + 1 < target.inputs:
                    partial[id(target), batch] = (seen + 1, last)
                    continue
            order += 1
            heapq.heappush(queue, (first if pieces > 1 else last, batch, order, last, target))
    return end
