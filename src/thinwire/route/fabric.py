"""A topology as the planner sees it: hops between hosts, and the resources that they load."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from thinwire.errors import InputError
from thinwire.route.elements import Edge, listing
from thinwire.route.hops import trace_hops
from thinwire.route.paths import first_hops
from thinwire.route.plan import Tree
from thinwire.route.topology import Topology

MOST_HOSTS = 1000


class Fabric:
    """Hosts go by index, workers first. A hop is one connection between two hosts.

    A resource is a link, a limit, or what TCP can hold on a lossy hop. `uses[a, b]` lists the
    resources of hop a > b, padded with resource 0, which is free. `capacity` is in bytes a
    second, `latency[a, b]` in seconds, and `slowness[a, b]` in seconds a byte (inf for no hop).
    """

    def __init__(self, topology: Topology, hosts: tuple[str, ...] = ()) -> None:
        if len(topology.hosts) > MOST_HOSTS:
            raise InputError(f"cannot plan for {len(topology.hosts)} hosts: at most {MOST_HOSTS}")
        self.topology = topology
        self.names = hosts or _connected_hosts(topology)
        self.index = {name: i for i, name in enumerate(self.names)}
        self.size, self.workers = len(self.names), len(topology.workers)
        self.servers = [self.index[s] for s in topology.named("server") if s in self.index]

        self.capacity, self.uses, self.latency = trace_hops(topology, self.index)
        self.joined = self.uses[:, :, 0] > 0
        self.slowness = np.where(self.joined, (1 / self.capacity)[self.uses].max(axis=2), np.inf)

    @cached_property
    def uniform(self) -> bool:
        """Whether all hosts are workers, all pairs can talk, and all hops are alike."""
        if self.size > self.workers or self.joined.sum() < self.size * (self.size - 1):
            return False
        used = self.uses[self.joined]
        sharing = np.bincount(used.ravel())
        traits = (self.capacity[used], sharing[used], self.latency[self.joined])
        return all((trait == trait[:1]).all() for trait in traits)

    @property
    def plain(self) -> bool:
        """Whether there are only workers and links, so that trees can reach the cut bound."""
        return len(self.topology.nodes) == self.workers and self.uses.shape[2] == 1

    def resources(self, a: int, b: int) -> list[int]:
        """Those of the hop a > b, without the padding."""
        return [resource for resource in self.uses[a, b].tolist() if resource]

    def load(self, trees: Iterable[Tree]) -> np.ndarray:
        """The messages that each resource carries."""
        senders, receivers, shares = [], [], []
        for tree in trees:
            for a, b in tree.up + tree.edges:
                senders.append(self.index[a])
                receivers.append(self.index[b])
                shares.append(tree.share)
        used = self.uses[senders, receivers]
        return np.bincount(used.ravel(), np.repeat(shares, used.shape[1]), len(self.capacity))

    def busiest(self, trees: Iterable[Tree]) -> float:
        """The time of the busiest resource, in seconds for each byte of the message."""
        return float((self.load(trees) / self.capacity).max())

    def route(self, a: int, b: int) -> list[int]:
        """The hosts from a to b, ends included: the fewest hops, and of those the fastest."""
        path = [a]
        while path[-1] != b:
            path.append(b if self.joined[path[-1], b] else int(self._first_hop[path[-1], b]))
        return path

    @cached_property
    def _first_hop(self) -> np.ndarray:
        slowest = self.slowness[self.joined].max()
        return first_hops(1 + self.slowness / (slowest * self.size))

    def named(self, hops: Iterable[Sequence[int]]) -> tuple[Edge, ...]:
        """Hops by the names of their ends."""
        return tuple((self.names[a], self.names[b]) for a, b in hops)


def _connected_hosts(topology: Topology) -> tuple[str, ...]:
    """The hosts that can take part, in the order of `hosts`. Refuses a split network."""
    part = topology.connected
    if apart := [repr(name) for name in topology.workers if name not in part]:
        inside = [repr(name) for name in topology.workers if name in part]
        raise InputError(
            f"the network is split: {listing(apart)} cannot both send to and hear from "
            f"{listing(inside, 3)}. Add links, or keep only the largest part with --largest-part "
            "(in Python, Topology.read(file, largest_part=True))"
        )
    return tuple(name for name in topology.hosts if name in part)
