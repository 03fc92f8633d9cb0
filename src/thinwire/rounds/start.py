"""From a rendezvous to a working mesh: meet, agree, measure and plan."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from thinwire.compress.warm import warm_up
from thinwire.errors import InputError, PeerLost, ThinwireError
from thinwire.net.collective import Group
from thinwire.net.environment import Rendezvous
from thinwire.net.mesh import Mesh
from thinwire.net.probe import measure, node_names
from thinwire.net.rendezvous import meet
from thinwire.net.routing import Edge
from thinwire.rounds.routes import Routes
from thinwire.route.topology import Topology

Terms = dict[str, Any]


@contextmanager
def closing_on_error(mesh: Mesh) -> Iterator[None]:
    """Tell the other nodes of any error, and leave."""
    try:
        yield
    except BaseException as error:
        mesh.abort(as_failure(mesh, error))
        mesh.close(0)
        raise


def as_failure(mesh: Mesh, error: BaseException) -> ThinwireError:
    """What the other nodes should raise when this one stops with `error`."""
    if isinstance(error, ThinwireError):
        return error
    return PeerLost(mesh.node, f"{mesh.labels[mesh.node]} stopped with {error!r}")


class Joining:
    """The steps of the start that relays take too."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.everyone = mesh, Group(mesh, len(mesh.labels), channel=0)
        self.shares: list[float] = []

    def agree(self, terms: Terms | None, weight: float) -> None:
        """Check that all ranks have the same terms, and learn their shares of the mean."""
        mesh = self.mesh
        digest = hashlib.sha256(json.dumps(terms).encode()).hexdigest()[:16]
        gathered = self.everyone.gather([digest, weight, mesh.timeout, version("thinwire")])
        digests, weights, timeouts, versions = zip(*gathered, strict=True)
        for who, theirs in zip(mesh.labels, versions, strict=True):
            if theirs != versions[0]:
                raise InputError(f"{who} has thinwire version {theirs}, rank 0 {versions[0]}")
        if len(set(digests[: mesh.workers])) > 1:
            raise InputError(_difference(self.everyone.gather(terms)[: mesh.workers]))
        mesh.timeout = timeouts[0]  # A relay must send heartbeats as often as the ranks expect.
        total = sum(weights)
        self.shares = [weight / total for weight in weights]

    def share_routes(self, routes: Routes | None, planner: int = 0) -> Routes:
        """The planner's routes, put in force here. Wait for the others before using them."""
        routes = Routes.from_json(self.everyone.broadcast(routes and routes.to_json(), planner))
        self.mesh.route(routes.routing(self.mesh.node))
        return routes


@dataclass(frozen=True)
class Request:
    """What a rank brings to the start."""

    terms: Terms  # What must be the same on all ranks.
    weight: float
    timeout: float
    stall_timeout: float
    insecure: bool
    network: Topology | None  # None has the links measured, with trains of up to `probe_bytes`.
    probe_bytes: int
    plan: Callable[[Topology, Sequence[str], frozenset[Edge]], Routes]


@dataclass(frozen=True)
class Start:
    """What it comes away with. `shares` are the nodes' parts in the mean, and sum to 1."""

    mesh: Mesh
    network: Topology
    routes: Routes
    shares: Sequence[float]


def join(rendezvous: Rendezvous, request: Request) -> Start:
    """Meet the others, and return once the routes are in force on every node."""
    network = request.network
    warm_up()
    relays = network.named("relay", "server") if network else ()
    mesh, names = meet(rendezvous, relays, request.timeout, request.stall_timeout, request.insecure)
    with closing_on_error(mesh):
        joining = Joining(mesh)
        joining.agree(request.terms, request.weight)
        if network is None:
            names = node_names(names)
            network = measure(Group(mesh, mesh.workers, channel=2), names, request.probe_bytes)
        else:
            names = _place(network, names)
        routes = joining.share_routes(
            None if mesh.node else request.plan(network, names, mesh.edges)
        )
        joining.everyone.gather()
    return Start(mesh, network, routes, joining.shares)


def _place(network: Topology, given: Sequence[str]) -> list[str]:
    """Each node's name in the topology: THINWIRE_NODE, or else the worker of its rank."""
    names = [name or network.hosts[node] for node, name in enumerate(given)]
    for rank, name in enumerate(names[: len(network.workers)]):
        if name not in network.workers:
            raise InputError(f"rank {rank}'s THINWIRE_NODE, {name!r}, is no worker of the topology")
        if (first := names.index(name)) != rank:
            raise InputError(f"ranks {first} and {rank} are both {name!r}: check THINWIRE_NODE")
    return names


def _difference(terms: Sequence[Terms]) -> str:
    first = terms[0]
    for rank, other in enumerate(terms):
        for key in [*first, *other]:
            ours, theirs = first.get(key, "absent"), other.get(key, "absent")
            if ours != theirs:
                return f"the ranks differ in {key}: {ours} on rank 0, {theirs} on rank {rank}"
    return "the ranks' models have their parameters in different orders"
