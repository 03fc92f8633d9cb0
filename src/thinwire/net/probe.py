"""Measures the links: pair by pair, and then all at once to find the capacity that they share."""

import statistics
import time
from collections.abc import Sequence

from thinwire.net.collective import Group
from thinwire.net.message import Key, Kind, Message
from thinwire.net.routing import Edge
from thinwire.route.topology import Limit, Link, Node, Topology

_BURST = 6_000  # Bytes that a shaper may let through at once. They are sent, but not timed.
_LEAST, _MOST = 6_000, 4 << 20
_ONE_BY_ONE = 8  # With more nodes than this, all measure at the same time, to keep it short.
_ALIKE = 1.6  # Rates this close to the median are taken as equal to it: the rest is noise.


def node_names(given: Sequence[str]) -> list[str]:
    """The nodes' own names, if they all have one and no two are equal."""
    if all(name and name.isprintable() for name in given) and len(set(given)) == len(given):
        return list(given)
    return [f"rank{node}" for node in range(len(given))]


def measure(group: Group, names: Sequence[str], most: int, seconds: float = 0.03) -> Topology:
    """The network, the same on all nodes.

    Trains of bytes grow until one takes `seconds`, or has `most` bytes.
    """
    probe, nodes, me = _Probe(group), group.size, group.node
    peers = sorted(group.mesh.links, key=lambda peer: (peer - me) % nodes)
    most = min(max(most, _LEAST), _MOST)
    alone: dict[int, tuple[float, float]] = {}
    for turn in range(nodes if nodes <= _ONE_BY_ONE else 1):
        group.gather()
        if turn == me or nodes > _ONE_BY_ONE:
            alone = {peer: probe.link(peer, most, seconds) for peer in peers}
    rows = group.gather([[peer, *found] for peer, found in alone.items()])
    rates = _evened({(a, b): rate for a in range(nodes) for b, rate, _ in rows[a]})
    delays = {(a, b): delay for a in range(nodes) for b, _, delay in rows[a]}
    limits: list[Limit] = []
    if group.mesh.on_loopback:  # All pairs are alike, and only the processors' load differs.
        rates = dict.fromkeys(rates, statistics.median(rates.values()))
        delays = dict.fromkeys(delays, min(delays.values()))
    elif nodes > 2:
        sizes = {peer: int(min(rates[me, peer] * seconds, most)) for peer in peers}
        rows = group.gather(list(probe.together(sizes).items()))
        loaded = {
            (a, b): (size, max(took - 2 * delays[a, b], 1e-6))
            for a in range(nodes)
            for b, (size, took) in rows[a]
        }
        limits = _limits(names, rates, loaded)
    links = [Link(names[a], names[b], 8 * rate, delays[a, b]) for (a, b), rate in rates.items()]
    return Topology(tuple(map(Node, names)), tuple(links), tuple(limits))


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

    def _time(self, peer: int, *sizes: int) -> list[float]:
        """When the echo of each train came back."""
        began = time.perf_counter()
        echoes = self._mesh.mailbox.take([self._send(peer, size) for size in sizes])
        return [echo.arrived - began for echo in echoes]

    def link(self, peer: int, most: int, seconds: float) -> tuple[float, float]:
        """The bytes a second to a peer, and the one-way latency."""
        trip = min(self._time(peer, 0)[0] for _ in range(2))
        size, rates = _LEAST, []
        while True:
            first, last = self._time(peer, _BURST, size)
            # A busy processor can squeeze the two echoes together, but not shorten the whole.
            took = max(last - first, (last - trip) * size / (size + _BURST) / 2, 1e-6)
            rates.append(size / took)
            if took > 3 * seconds or (len(rates) > 1 and (took > seconds or size == most)):
                return max(rates[-2:]), trip / 2
            size = int(min(max(1.3 * seconds * rates[-1], size), 8 * size, most))

    def together(self, sizes: dict[int, int]) -> dict[int, tuple[int, float]]:
        """Load all links at once; the bytes that each carried, and the time that it took."""
        sizes = {peer: max(size, _LEAST) for peer, size in sizes.items()}
        began = time.perf_counter()
        echoes = self._mesh.mailbox.take([self._send(*pair) for pair in sizes.items()])
        return {e.key.origin: (sizes[e.key.origin], e.arrived - began) for e in echoes}


def _evened(rates: dict[Edge, float]) -> dict[Edge, float]:
    usual = statistics.median(rates.values())
    return {e: usual if 1 / _ALIKE < rate / usual < _ALIKE else rate for e, rate in rates.items()}


def _limits(
    names: Sequence[str], rates: dict[Edge, float], loaded: dict[Edge, tuple[int, float]]
) -> list[Limit]:
    """Sets of links that carried much less together than their rates add up to."""

    def limit(name: str, edges: list[Edge]) -> list[Limit]:
        fastest = max(rates[edge] for edge in edges)
        # A link that is slow by itself says nothing of what the others share.
        quick = [edge for edge in edges if rates[edge] > fastest / 4]
        carried = sum(loaded[e][0] for e in quick) / max(loaded[e][1] for e in quick)
        if len(quick) < 2 or carried > 0.65 * sum(rates[edge] for edge in quick):
            return []
        links = tuple((names[a], names[b]) for a, b in edges)
        return [Limit(name, 8 * (carried if carried > _ALIKE * fastest else fastest), links)]

    cell = limit("shared airtime", list(rates))
    if cell and cell[0].rate <= 8 * max(rates.values()):
        return cell
    return [
        found
        for node, name in enumerate(names)
        for side, word in enumerate(("uplink", "downlink"))
        for found in limit(f"{name} {word}", [edge for edge in rates if edge[side] == node])
    ]
