"""A network: its nodes, its directed links, and the capacities that links share."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path

from thinwire.errors import InputError
from thinwire.route.elements import Edge, Limit, Link, Node, listing
from thinwire.route.parts import largest_part
from thinwire.route.units import parse_rate
lazy from thinwire.route.files import read
lazy from thinwire.route.files.draft import at
lazy from thinwire.route.files.writer import to_toml

__all__ = ["Edge", "Limit", "Link", "Node", "Topology", "access_limits", "listing"]


@dataclass(frozen=True)
class Topology:
    """Nodes, links and limits. Parallel links become one, whose rate is their sum.

    It need not be connected, so that a probe can record what it found; the planner checks.
    """

    nodes: tuple[Node, ...]
    links: tuple[Link, ...]
    limits: tuple[Limit, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "nodes", tuple(self.nodes))
        object.__setattr__(self, "links", _add_parallel(self.links))
        object.__setattr__(self, "limits", tuple(self.limits))
        counts = Counter(node.name for node in self.nodes)
        if twice := [repr(name) for name, count in counts.items() if count > 1]:
            raise InputError(f"more than one node is called {listing(twice)}")
        if unknown := sorted({repr(end) for e in self.link for end in e if end not in counts}):
            raise InputError(f"links lead to nodes that are not listed: {listing(unknown)}")
        for limit in self.limits:
            if absent := [f"{a!r} > {b!r}" for a, b in limit.links if (a, b) not in self.link]:
                raise InputError(f"limit {limit.name!r} names no such link: {listing(absent)}")
        if not self.workers:
            raise InputError("a topology needs at least one worker")

    @cached_property
    def workers(self) -> tuple[str, ...]:
        """The nodes that train, in file order."""
        return self.named("worker")

    @cached_property
    def hosts(self) -> tuple[str, ...]:
        """The nodes that run our code: workers, then relays and servers."""
        return self.workers + self.named("relay", "server")

    @cached_property
    def link(self) -> dict[Edge, Link]:
        """Each link, by (source, target)."""
        return {(link.source, link.target): link for link in self.links}

    def named(self, *roles: str) -> tuple[str, ...]:
        """The nodes that have one of these roles, in file order."""
        return tuple(node.name for node in self.nodes if node.role in roles)

    def path(self, a: str, b: str) -> tuple[str, ...] | None:
        """The nodes that a connection from `a` to `b` crosses, both ends included.

        Only switches lie between the ends. As in OSPF, the path has the least sum of 1/rate.
        """
        return self.paths_from(a).get(b)

    def paths_from(self, source: str) -> dict[str, tuple[str, ...]]:
        """`path(source, b)` for every b that has one."""
        if source not in self._paths and (link := self.access_link(source)):
            onward = self.paths_from(link.target).items()
            self._paths[source] = {b: (source, *path) for b, path in onward} | {source: (source,)}
        if source not in self._paths:
            found: dict[str, tuple[str, ...]] = {}
            queue: list[tuple[float, tuple[str, ...]]] = [(0.0, (source,))]
            while queue:
                cost, path = heapq.heappop(queue)
                if (end := path[-1]) in found:
                    continue
                found[end] = path
                if end == source or end in self._switches:
                    for link in self._leaving.get(end, ()):
                        heapq.heappush(queue, (cost + 1 / link.rate, (*path, link.target)))
            self._paths[source] = found
        return self._paths[source]

    def access_link(self, host: str) -> Link | None:
        """The link to a switch, if no other leaves this host."""
        match self._leaving.get(host):
            case [link] if link.target in self._switches and host not in self._switches:
                return link
        return None

    @cached_property
    def _paths(self) -> dict[str, dict[str, tuple[str, ...]]]:
        return {}

    @cached_property
    def _switches(self) -> frozenset[str]:
        return frozenset(self.named("switch"))

    @cached_property
    def _leaving(self) -> dict[str, list[Link]]:
        leaving: dict[str, list[Link]] = {}
        for link in self.links:
            leaving.setdefault(link.source, []).append(link)
        return leaving

    @cached_property
    def connected(self) -> frozenset[str]:
        """The part with the most workers, in which all nodes can exchange messages both ways."""
        return largest_part(self.link, self.workers)

    @classmethod
    def read(
        cls,
        path: str | PathLike[str],
        *,
        default_rate: float | str | None = None,
        largest_part: bool = False,
    ) -> Topology:
        """Read a UTF-8 file of TOML, CSV, GraphML, GML or NetJSON, as its suffix says.

        `default_rate` is for links that have no capacity. `largest_part` drops the nodes outside
        the connected part that has the most workers.
        """
        rate = parse_rate(default_rate) if isinstance(default_rate, str) else default_rate
        with at(str(path)):
            topology = cls(*read(Path(path), rate))
        return topology._within(topology.connected) if largest_part else topology

    def _within(self, part: frozenset[str]) -> Topology:
        limits = (
            Limit(limit.name, limit.rate, tuple(e for e in limit.links if part.issuperset(e)))
            for limit in self.limits
        )
        return Topology(
            tuple(node for node in self.nodes if node.name in part),
            tuple(link for edge, link in self.link.items() if part.issuperset(edge)),
            tuple(limit for limit in limits if limit.links),
        )

    def to_toml(self) -> str:
        """The text of a file that `read` turns into an equal topology."""
        return to_toml(self.nodes, self.links, self.limits)

    @classmethod
    def uniform(cls, names: Sequence[str], rate: float, latency: float = 0.0) -> Topology:
        """A full mesh in which each node sends, and receives, `rate` bit/s in all."""
        links = [Link(a, b, rate, latency) for a in names for b in names if a != b]
        limits = [limit for name in names for limit in access_limits(name, names, rate)]
        return cls(tuple(map(Node, names)), tuple(links), tuple(limits))

    @classmethod
    def star(
        cls,
        workers: Sequence[str],
        server: str,
        rate: float,
        latency: float = 0.0,
        server_rate: float = math.inf,
    ) -> Topology:
        """Devices that each reach only a server, which trains nothing, at `rate` bit/s.

        `server_rate` is what the server can send, and receive, in all.
        """
        links = [Link(*e, rate, latency) for w in workers for e in ((w, server), (server, w))]
        limits = access_limits(server, workers, server_rate) if server_rate < math.inf else ()
        return cls((*map(Node, workers), Node(server, "server")), tuple(links), limits)


def access_limits(name: str, peers: Sequence[str], rate: float) -> tuple[Limit, ...]:
    """A node's uplink and downlink, shared by its links to and from `peers`."""
    others = [peer for peer in peers if peer != name]
    return (
        Limit(f"{name} uplink", rate, tuple((name, peer) for peer in others)),
        Limit(f"{name} downlink", rate, tuple((peer, name) for peer in others)),
    )


def _add_parallel(links: Iterable[Link]) -> tuple[Link, ...]:
    """Rates add up; a message is whole only when its slowest part is, so the rest is the worst."""
    joined: dict[Edge, Link] = {}
    for link in links:
        edge = (link.source, link.target)
        if old := joined.get(edge):
            latency, loss = max(old.latency, link.latency), max(old.loss, link.loss)
            link = Link(*edge, old.rate + link.rate, latency, loss)
        joined[edge] = link
    return tuple(joined.values())
