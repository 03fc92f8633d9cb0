"""From a seat to a working exchange: meet, agree, measure and plan."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from thinwire.compress.warm import warm_up
from thinwire.errors import InputError, PeerLost, ThinwireError
from thinwire.net.collective import Group
from thinwire.net.mesh import Mesh
from thinwire.net.probe import measure, node_names
from thinwire.net.rendezvous import meet
from thinwire.net.seat import Seat
from thinwire.route.topology import Topology
from thinwire.sync.exchange import Exchange
from thinwire.sync.options import Options
from thinwire.sync.routes import Routes, choose_routes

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
        cards = self.everyone.gather([digest, weight, mesh.timeout, version("thinwire")])
        for who, card in zip(mesh.labels, cards, strict=True):
            if card[3] != cards[0][3]:
                raise InputError(f"{who} has thinwire version {card[3]}, rank 0 {cards[0][3]}")
        if len({card[0] for card in cards[: mesh.workers]}) > 1:
            raise InputError(_difference(self.everyone.gather(terms)[: mesh.workers]))
        mesh.timeout = cards[0][2]  # A relay must beat as often as the ranks expect.
        total = sum(card[1] for card in cards)
        self.shares = [card[1] / total for card in cards]

    def share_routes(self, routes: Routes | None) -> Routes:
        """Rank 0's routes, put in force here. Wait for the others before using them."""
        routes = Routes.from_json(self.everyone.gather(routes and routes.to_json())[0])
        self.mesh.route(routes.routing(self.mesh.node))
        return routes


def join(
    seat: Seat, options: Options, terms: Terms, dense_bytes: int, ratio: float, merge_ratio: float
) -> Exchange:
    """This rank's exchange, for rounds of `dense_bytes` / `ratio`, or `merge_ratio` if merged."""
    network = options.network
    options.check_workers(seat.workers)
    warm_up()
    relays = network.named("relay", "server") if network else ()
    mesh, names = meet(seat, relays, options.timeout, options.stall_timeout, options.insecure)
    with closing_on_error(mesh):
        joining = Joining(mesh)
        joining.agree(options.terms() | terms, float(options.weight))
        if network is None:
            names = node_names(names)
            # A link needs measuring only as far as the messages that it may carry can tell.
            most = dense_bytes if options.adaptive else int(2 * dense_bytes / ratio)
            network = measure(Group(mesh, mesh.workers, channel=2), names, most)
        else:
            names = _place(network, names)
        routes = None
        if mesh.node == 0:
            routes = choose_routes(
                network, names, mesh.edges, options, dense_bytes, ratio, merge_ratio
            )
        exchange = Exchange(mesh, network, joining.share_routes(routes), joining.shares)
        joining.everyone.gather()
    return exchange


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
