"""Measures the links: pair by pair, and then all at once to find the capacity that they share."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched

from thinwire.net.collective import Group
from thinwire.net.message import Key, Kind, Message
from thinwire.net.routing import Edge
from thinwire.route.topology import Limit, Link, Node, Topology

_BURST = 6_000  # Bytes that a shaper may let through at once. They are sent, but not timed.
_LEAST, _MOST = 6_000, 4 << 20
_ONE_BY_ONE = 8  # With more nodes than this, all measure at the same time, to keep it short.
_ALL_PEERS = 16  # With more nodes than this, a quick probe times trains to only a few of them,
_SAMPLES, _SAMPLE_BYTES = 8, 24_000  # so that its cost to a node does not grow with the run.
_ALIKE = 1.6  # Rates this close to the median are taken as equal to it: the rest is noise.


def node_names(given: Sequence[str]) -> list[str]:
    """The nodes' own names, if they all have one and no two are equal."""
    if all(name and name.isprintable() for name in given) and len(set(given)) == len(given):
        return list(given)
    return [f"rank{node}" for node in range(len(given))]


def measure(group: Group, names: Sequence[str], most: int, thorough: bool = False) -> Topology:
    """The network, the same on all nodes.

    Trains of bytes grow until one takes long enough to time, or has `most` bytes.
    """
    probe, nodes, me = _Probe(group), group.size, group.node
    peers = timed = sorted(group.mesh.links, key=lambda peer: (peer - me) % nodes)
    most, seconds = min(max(most, _LEAST), _MOST), 0.2 if thorough else 0.03
    if nodes > _ALL_PEERS and not thorough:
        timed, most = peers[:: -(-len(peers) // _SAMPLES)], min(most, _SAMPLE_BYTES)
    trips: dict[int, float] = {}
    alone: dict[int, float] = {}
    for turn in range(nodes if nodes <= _ONE_BY_ONE else 1):
        group.gather()
        if turn == me or nodes > _ONE_BY_ONE:
            trips = probe.trips(peers)
            alone = {peer: probe.rate(peer, trips[peer], most, seconds) for peer in timed}
    delays = _gather_links(group, {peer: trip / 2 for peer, trip in trips.items()})
    rates = _evened(estimate_rates(_gather_links(group, alone), delays))
    limits: list[Limit] = []
    if group.mesh.on_loopback:  # All pairs are alike, and only the processors' load differs.
        rates = dict.fromkeys(rates, statistics.median(rates.values()))
        delays = dict.fromkeys(delays, min(delays.values()))
    elif nodes > 2:
        sizes = {peer: max(int(min(rates[me, peer] * seconds, most)), _LEAST) for peer in timed}
        took, carried = _gather_links(group, probe.together(sizes)), _gather_links(group, sizes)
        loaded = {e: (carried[e], max(took[e] - 2 * delays[e], 1e-6)) for e in took}
        limits = _limits(names, rates, loaded)
    links = [Link(names[a], names[b], 8 * rate, delays[a, b]) for (a, b), rate in rates.items()]
    return Topology(tuple(map(Node, names)), tuple(links), tuple(limits))


def _gather_links(group: Group, mine: Mapping[int, float]) -> dict[Edge, float]:
    """Every node's figure for each of its links, to three digits: the rest is noise."""
    rows = group.gather([list(mine), [float(f"{value:.3g}") for value in mine.values()]])
    return {(a, b): value for a, row in enumerate(rows) for b, value in zip(*row, strict=True)}


def estimate_rates(timed: dict[Edge, float], delays: dict[Edge, float]) -> dict[Edge, float]:
    """A rate for each link of `delays`.

    One that was not timed is taken to be as slow as the slower of its ends was on the timed link
    of most nearly the same delay, as that link probably leads to the same site.
    """
    at_end: dict[tuple[int, int], list[tuple[float, float]]] = defaultdict(list)
    for edge, rate in timed.items():
        for end in enumerate(edge):
            at_end[end].append((delays[edge], rate))

    def estimate(edge: Edge) -> float:
        ends = [at_end[end] for end in enumerate(edge) if end in at_end]
        return min(min(end, key=lambda found: abs(found[0] - delays[edge]))[1] for end in ends)

    return {edge: timed.get(edge) or estimate(edge) for edge in delays}


class _Probe:
    def __init__(self, group: Group) -> None:
        self._mesh, self._count = group.mesh, 0
        self._mesh.handlers[Kind.PROBE] = self._echo

    def _echo(self, message: Message) -> None:
        key = Key(Kind.ECHO, self._mesh.node, message.key.round)
        self._mesh.send(message.key.origin, key, b"", direct=True)

    def _send(self, peer: int, size: int) -> Key:
        self._count += 1
        key = Key(Kind.PROBE, self._mesh.node, self._count)
        self._mesh.send(peer, key, bytes(size), direct=True)
        return Key(Kind.ECHO, peer, self._count)

    def _time(self, trains: Iterable[tuple[int, int]]) -> list[float]:
        """When the echo of each (peer, bytes) came back."""
        began = time.perf_counter()
        echoes = self._mesh.mailbox.take([self._send(*train) for train in trains])
        return [echo.arrived - began for echo in echoes]

    def trips(self, peers: Sequence[int]) -> dict[int, float]:
        """The round trip to each peer. A few go at once, as more would wait for one another."""
        found: dict[int, float] = {}
        for batch in batched(peers, len(peers) // _ALL_PEERS + 1, strict=False):
            tries = [self._time((peer, 0) for peer in batch) for _ in range(2)]
            found |= dict(zip(batch, map(min, *tries, strict=True), strict=True))
        return found

    def rate(self, peer: int, trip: float, most: int, seconds: float) -> float:
        """The bytes a second to a peer."""
        size, rates = _LEAST, []
        while True:
            first, last = self._time([(peer, _BURST), (peer, size)])
            # A busy processor can squeeze the two echoes together, but not shorten the whole.
            took = max(last - first, (last - trip) * size / (size + _BURST) / 2, 1e-6)
            rates.append(size / took)
            if took > 3 * seconds or (len(rates) > 1 and (took > seconds or size == most)):
                return max(rates[-2:])
            size = int(min(max(1.3 * seconds * rates[-1], size), 8 * size, most))

    def together(self, sizes: dict[int, int]) -> dict[int, float]:
        """Load these links at once; the time that each took."""
        return dict(zip(sizes, self._time(sizes.items()), strict=True))


def _evened(rates: dict[Edge, float]) -> dict[Edge, float]:
    usual = statistics.median(rates.values())
    return {e: usual if 1 / _ALIKE < rate / usual < _ALIKE else rate for e, rate in rates.items()}


def _limits(
    names: Sequence[str], rates: dict[Edge, float], loaded: dict[Edge, tuple[float, float]]
) -> list[Limit]:
    """Sets of links that carried much less together than their rates add up to."""

    def limit(name: str, edges: list[Edge]) -> list[Limit]:
        fastest = max(rates[edge] for edge in edges)
        # A link that is slow by itself says nothing of what the others share.
        quick = [edge for edge in edges if edge in loaded and rates[edge] > fastest / 4]
        if len(quick) < 2:
            return []
        carried = sum(loaded[e][0] for e in quick) / max(loaded[e][1] for e in quick)
        if carried > 0.65 * sum(rates[edge] for edge in quick):
            return []
        links = tuple((names[a], names[b]) for a, b in edges)
        return [Limit(name, 8 * (carried if carried > _ALIKE * fastest else fastest), links)]

    cell = limit("shared airtime", list(rates))
    if cell and cell[0].rate <= 8 * max(rates.values()):
        return cell
    ends: dict[str, list[Edge]] = {f"{n} {way}link": [] for n in names for way in ("up", "down")}
    for a, b in rates:
        ends[f"{names[a]} uplink"].append((a, b))
        ends[f"{names[b]} downlink"].append((a, b))
    return [found for name, edges in ends.items() for found in limit(name, edges)]
