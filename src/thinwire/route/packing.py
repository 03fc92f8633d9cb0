"""Spread messages over trees so that the busiest resource has little to do.

Each message is cut into K equal units, and each unit takes one tree. With u the busy time of a
resource and U the largest, the plan is judged by the smooth stand-in for U

    Φ = Σ capacity · exp(η · u / U),

plus a charge for the time that each host waits for its first byte. A step lifts the dearest unit
of a message and lays it on the tree that raises Φ least, much as Algorithm 3 adds an item. When
steps stop helping, K doubles. The search is bounded by a count of steps and never by the clock,
so all ranks find the same plan.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from thinwire.route.arborescence import cheapest_parents
from thinwire.route.cost import HEADER_BYTES, HOP_SECONDS, SMALLEST_PIECE
from thinwire.route.fabric import Fabric
from thinwire.route.paths import distances
from thinwire.route.plan import Tree

MOST_CHILDREN = 8  # in a merge, wherever the network leaves a choice
_SHARPNESS = 24.0  # η
_LEVEL_CHARGE = 0.05  # a level of lossy merging counts as this share of a round
_RELAY_TRIES = 3
_MOST_PASSES = 8

_Hops = tuple[tuple[int, int], ...]


@dataclass
class _Route:
    """A tree, the resources that it loads (one entry a crossing), and its hosts' summed wait."""

    root: int
    down: _Hops
    up: _Hops
    crossings: np.ndarray
    wait: float
    units: int = 0


class Packing:
    """The state of the search. Each list in `roots` is one message, and the roots it may take.

    `wait_worth` scales the charge for waiting: 1 weighs it as the round's time does, and less
    accepts deeper trees for a lighter load.
    """

    def __init__(
        self,
        fabric: Fabric,
        roots: Sequence[Sequence[int]],
        message_bytes: int,
        bound: float,
        *,
        merge: bool = False,
    ) -> None:
        self.fabric, self.roots, self.merge = fabric, roots, merge
        self.units = 1
        self.wait_worth = 1.0
        self.busiest = bound  # U, in seconds for each byte of the message
        self._routes: list[list[_Route]] = [[] for _ in roots]
        self._load = np.zeros(len(fabric.capacity))
        self._capacity = np.concatenate([[1.0], fabric.capacity[1:]])
        piece = min(message_bytes, SMALLEST_PIECE) + HEADER_BYTES
        delay = (fabric.latency + HOP_SECONDS + piece * fabric.slowness) / message_bytes
        self._delay = delay + (_LEVEL_CHARGE * bound if merge else 0.0)
        starts = [root for choices in roots for root in choices]
        self._from_root = distances(self._delay, starts)
        self._to_root = distances(self._delay.T.copy(), starts) if merge else {}
        for message, choices in enumerate(roots):
            self._step(message, choices[0])

    def refine(self, most_units: int, enough: float) -> Iterator[tuple[Tree, ...]]:
        """Yield the trees at K = 1, 2, 4, ..., until `busiest` is down to `enough`."""
        while True:
            for _ in range(_MOST_PASSES):
                before = self._measure()
                moved = sum(self._step(m, r) for m, roots in enumerate(self.roots) for r in roots)
                if self._measure() <= enough or not moved:
                    break
                if self.busiest > before * 0.99 and moved < 0.5 * sum(map(len, self.roots)):
                    break
            yield self._trees()
            if self.busiest <= enough or self.units * 2 > most_units:
                return
            self.units *= 2
            for routes in self._routes:
                for route in routes:
                    route.units *= 2

    def _trees(self) -> tuple[Tree, ...]:
        names, named = self.fabric.names, self.fabric.named
        return tuple(
            Tree(names[route.root], route.units / self.units, named(route.down), named(route.up))
            for routes in self._routes
            for route in routes
        )

    def _measure(self) -> float:
        self.busiest = float((self._load / self.fabric.capacity).max())
        return self.busiest

    def _step(self, message: int, root: int) -> bool:
        """Lay one unit of a message on a tree from `root`. True if that changed the plan."""
        routes = self._routes[message]
        self._load[0] = 0
        self.busiest = max(self.busiest, (self._load / self._capacity).max())
        height = self._height()
        # In Φ's units, the worth of one second of wait at one host for one unit.
        charge = self.wait_worth * _SHARPNESS * height.sum() / self.busiest
        charge /= self.units * len(self.roots) * self.fabric.workers
        stride = _SHARPNESS / (self.units * self.busiest * self._capacity)
        stride[0] = 0

        old = None
        if routes:
            saving = -height * np.expm1(-stride)
            old = max(routes, key=lambda r: saving[r.crossings].sum() + charge * r.wait)
            self._move(routes, old, -1)
            height = self._height()

        def rise(route: _Route) -> float:
            counts = np.bincount(route.crossings, minlength=len(height))
            return float(height @ _grown(stride * counts)) + charge * route.wait

        growth = _grown(stride)
        new = self._route(root, height * growth, growth + 1, charge)
        best = new if old is None or rise(new) < rise(old) * 0.999 else old
        self._move(routes, best, 1)
        return best is not old

    def _height(self) -> np.ndarray:
        """Each resource's term of Φ, over exp(η)."""
        height = self._capacity * np.exp(
            _SHARPNESS * (self._load / self.fabric.capacity / self.busiest - 1)
        )
        height[0] = 0
        return height

    def _move(self, routes: list[_Route], route: _Route, units: int) -> None:
        np.add.at(self._load, route.crossings, units / self.units)
        for i, other in enumerate(routes):
            if (other.root, other.down, other.up) == (route.root, route.down, route.up):
                other.units += units
                if not other.units:
                    del routes[i]
                return
        route.units = units
        routes.append(route)

    def _route(self, root: int, price: np.ndarray, growth: np.ndarray, charge: float) -> _Route:
        uses, delay = self.fabric.uses, self._delay
        down, wait = self._span(root, uses, delay, self._from_root[root], price, growth, charge)
        up: _Hops = ()
        if self.merge:
            view = (uses.swapaxes(0, 1), delay.T, self._to_root[root])
            back, wait_up = self._span(root, *view, price, growth, charge)
            up, wait = tuple((b, a) for a, b in reversed(back)), wait + wait_up
        senders, receivers = zip(*down, *up, strict=True)
        return _Route(root, down, up, uses[senders, receivers].ravel(), wait)

    def _span(
        self,
        root: int,
        uses: np.ndarray,
        delay: np.ndarray,
        distance: np.ndarray,
        price: np.ndarray,
        growth: np.ndarray,
        charge: float,
    ) -> tuple[_Hops, float]:
        """A cheap tree from `root` to all workers, and the hosts' summed wait in it.

        The cheapest arborescence cannot see depth, nor that its own edges share a resource. So it
        only gives an order, in which each host then picks its parent at the prices of the moment.
        """
        cost = price[uses].sum(axis=2) + charge * (distance[:, None] + delay)
        workers = self.fabric.workers
        order = _joining_order(cost, root, workers)
        wait = np.full(self.fabric.size, np.inf)
        wait[root] = 0
        children = np.zeros(self.fabric.size, int)
        parent = {}
        for host in order:
            arrival = wait + delay[:, host]
            offers = price[uses[:, host]].sum(axis=1) + charge * arrival
            if self.merge:
                roomy = np.where(children < MOST_CHILDREN, offers, np.inf)
                offers = roomy if roomy.min() < np.inf else offers
            parent[host] = best = int(offers.argmin())
            children[best] += 1
            wait[host] = arrival[best]
            for resource in uses[best, host].tolist():
                price[resource] = min(price.item(resource) * growth.item(resource), 1e200)
        # One order for one tree, so that equal trees are seen to be equal.
        kept = sorted(_needed(parent, order, workers), key=lambda host: (wait[host], host))
        return tuple((parent[host], host) for host in kept), float(wait[:workers].sum())


def _grown(exponent: np.ndarray) -> np.ndarray:
    """exp(x) - 1, continued as a straight line before it can overflow."""
    return np.expm1(np.minimum(exponent, 60)) * np.maximum(exponent / 60, 1)


def _joining_order(cost: np.ndarray, root: int, workers: int) -> list[int]:
    """The hosts of a cheap tree, parents first, without the root.

    Which relays to use is the Steiner problem. Start with all, and try leaving out a few.
    """

    def span(hosts: list[int]) -> tuple[float, list[int]]:
        among = cost if len(hosts) == len(cost) else cost[np.ix_(hosts, hosts)]
        parents = cheapest_parents(among, hosts.index(root))
        if parents is None:
            return np.inf, []
        parent = {host: hosts[p] for host, p in zip(hosts, parents, strict=True) if host != root}
        below: dict[int, list[int]] = {}
        for host, above in parent.items():
            below.setdefault(above, []).append(host)
        order = list(below[root])
        for host in order:
            order += below.get(host, ())
        order = _needed(parent, order, workers)
        return sum(cost.item(parent[host], host) for host in order), order

    best = span(list(range(len(cost))))
    relays = [host for host in best[1] if host >= workers]
    for relay in relays[:_RELAY_TRIES]:
        best = min(best, span(sorted({root, *best[1]} - {relay})))
    return best[1]


def _needed(parent: dict[int, int], order: list[int], workers: int) -> list[int]:
    """`order` without the relays that lead to no worker."""
    needed = set(range(workers))
    for host in reversed(order):
        if host in needed:
            needed.add(parent[host])
    return [host for host in order if host in needed]
