"""What to build for a topology. Everything is numbered, so no node's name reaches a command."""

import math
from collections import deque
from dataclasses import dataclass
from itertools import pairwise, permutations
from typing import Any

from thinwire.errors import InputError
from thinwire.lab.launch import MAX_WORKERS, check_workers
from thinwire.route.topology import Edge, Link, Node, Topology
from thinwire.route.units import format_duration, format_rate

MAX_HOSTS = MAX_WORKERS
MAX_NODES = 1000
MAX_GATES = 1000
SLOWEST = 10e3  # bit/s; the kernel's token bucket must earn a whole frame within a few seconds.
UNSHAPED = 100e9  # bit/s; one machine cannot fill a faster link, so that needs no queue.
LONGEST_DELAY = 10.0  # Seconds; TCP gives up connecting not far past this.

SUBNET = "10.213.0.0/24"
FRAME = 1514  # Bytes in a full Ethernet frame.
_EXACT_UP_TO = 100e6  # bit/s
_LARGEST_BUNDLE = 20
_BURST_SECONDS = 0.001  # Enough to make up for a late timer, and too little to hide a message.


@dataclass(frozen=True)
class Route:
    """The gates that packets cross between two hosts, and the whole path's delay and loss."""

    source: int
    target: int
    gates: list[int]
    delay: float
    loss: float

    @property
    def impaired(self) -> bool:
        return self.delay > 0 or self.loss > 0


@dataclass(frozen=True)
class Layout:
    """A network as token buckets.

    `rates` has one bucket for each link and each limit, in bit/s. `gates` gives each gate's
    bucket: a link has one gate, and a limit has one on each of its links, since a packet that
    crosses a Wi-Fi cell twice pays twice. `bundles` says how many frames each host may hand to
    the kernel as one packet.
    """

    rates: list[float]
    gates: list[int]
    routes: list[Route]
    bundles: list[int]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Layout:
        routes = [Route(**route) for route in fields["routes"]]
        return cls(fields["rates"], fields["gates"], routes, fields["bundles"])


def address(host: int) -> str:
    return SUBNET.replace("0/24", str(host + 1))


def hostname(host: int) -> str:
    return f"host{host}"


def burst(rate: float) -> int:
    """The bytes that an idle link lets through at once."""
    return FRAME + round(rate / 8 * _BURST_SECONDS)


def switched(workers: int, uplink: float, downlink: float, delay: float = 0.0) -> Topology:
    """Workers round one switch. Rates are in bit/s; `delay` is one way, host to host."""
    check_workers(workers)
    names = [f"worker{rank}" for rank in range(workers)]
    links = [Link(name, "switch", uplink, delay / 2) for name in names]
    links += [Link("switch", name, downlink, delay / 2) for name in names]
    return Topology((*map(Node, names), Node("switch", "switch")), tuple(links))


def lay_out(topology: Topology) -> Layout:
    """Number the hosts as `topology.hosts` does, and route each to each other."""
    hosts = topology.hosts
    _check_size(len(hosts), MAX_HOSTS, "hosts")
    _check_size(len(topology.nodes), MAX_NODES, "nodes")
    # A bucket is a link, known by its ends, or a limit, known by its position.
    rates: dict[Edge | int, float] = {}
    crossed: dict[Edge, list[Edge | int]] = {edge: [edge] for edge in topology.link}
    for edge, link in topology.link.items():
        rates[edge] = _checked_rate(link.rate, f"link {link}")
    for position, limit in enumerate(topology.limits):
        rates[position] = _checked_rate(limit.rate, f"limit {limit.name!r}")
        for edge in limit.links:
            crossed[edge].append(position)

    buckets: dict[Edge | int, int] = {}
    gates: dict[tuple[Edge, int], int] = {}
    routes = []
    fastest = [0.0] * len(hosts)
    detours = _Detours(topology)
    for (source, a), (target, b) in permutations(enumerate(hosts), 2):
        edges = list(pairwise(topology.path(a, b) or detours.path(a, b)))
        shaped = [(edge, key) for edge in edges for key in crossed[edge] if rates[key] < UNSHAPED]
        numbered = [(edge, buckets.setdefault(key, len(buckets))) for edge, key in shaped]
        path = [gates.setdefault(gate, len(gates)) for gate in numbered]
        _check_size(len(gates), MAX_GATES, "queues (one a link in use, and one a limit on it)")
        delay = sum(topology.link[edge].latency for edge in edges)
        if delay > LONGEST_DELAY:
            raise InputError(
                f"the delay from {a!r} to {b!r} is {format_duration(delay)}, and the emulator "
                f"takes up to {format_duration(LONGEST_DELAY)}. A bare number is in seconds"
            )
        loss = 1 - math.prod(1 - topology.link[edge].loss for edge in edges)
        routes.append(Route(source, target, path, delay, loss))
        rate = min((rates[key] for _, key in shaped), default=UNSHAPED)
        fastest[source] = max(fastest[source], rate)

    return Layout(
        rates=[rates[key] for key in buckets],
        gates=[bucket for _, bucket in gates],
        routes=routes,
        bundles=_bundles(fastest, routes),
    )


def _bundles(fastest: list[float], routes: list[Route]) -> list[int]:
    """Single frames keep the counters exact, but on fast links the processor cannot keep up."""
    delayed = {route.source for route in routes if route.impaired}
    lossy = {route.source for route in routes if route.loss}
    through_line = sum(fastest[host] for host in delayed)
    bundles = []
    for host, rate in enumerate(fastest):
        load = through_line if host in delayed else rate
        wanted = 1 if load <= _EXACT_UP_TO else int(2 * load / _EXACT_UP_TO)
        # A bundle would be lost whole, where a real link loses single frames.
        most = 1 if host in lossy else min(_LARGEST_BUNDLE, burst(rate) // FRAME)
        bundles.append(min(wanted, most))
    return bundles


class _Detours:
    """Fewest-hops paths through nodes of any role, for hosts that no switches join."""

    def __init__(self, topology: Topology) -> None:
        self._neighbours: dict[str, list[str]] = {node.name: [] for node in topology.nodes}
        for link in topology.links:
            self._neighbours[link.source].append(link.target)
        self._paths: dict[str, dict[str, tuple[str, ...]]] = {}

    def path(self, a: str, b: str) -> tuple[str, ...]:
        if a not in self._paths:
            paths = self._paths[a] = {a: (a,)}
            queue = deque([a])
            while queue:
                node = queue.popleft()
                for neighbour in self._neighbours[node]:
                    if neighbour not in paths:
                        paths[neighbour] = (*paths[node], neighbour)
                        queue.append(neighbour)
        if b not in self._paths[a]:
            raise InputError(f"no links lead from {a!r} to {b!r}: every host must reach the others")
        return self._paths[a][b]


def _check_size(count: int, most: int, what: str) -> None:
    if count > most:
        raise InputError(f"this network is too large: the emulator builds up to {most} {what}")


def _checked_rate(rate: float, owner: str) -> float:
    if rate < SLOWEST:
        raise InputError(
            f"{owner} has {format_rate(rate)}, and the emulator needs at least "
            f"{format_rate(SLOWEST)}. A bare number is in bit/s"
        )
    return rate
