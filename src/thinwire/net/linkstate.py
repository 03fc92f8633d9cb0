"""Which links are up, the way round those that are not, and which nodes no one can reach.

This is link-state routing, as in OSPF: each node advertises the neighbours that it cannot hear,
passes on the others' adverts, and uses a link only if both its ends hear each other. It is told
the time and the adverts, and does no I/O.
"""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from thinwire.errors import FrameError

PULSES = 16  # Heartbeats in one timeout, which is the unit of all times here.
_DOWN = 4  # A link that is silent for this long is down.
_LOST = 10  # Then a node may be out of reach for this long. The rest is left for the flush.


class Advert(NamedTuple):
    number: int  # The highest of a node's adverts is its latest.
    silent: frozenset[int]


_ALL_WELL = Advert(0, frozenset())


class LinkState:
    """One node's picture of the network. `neighbours[a]` could talk to a at the start."""

    def __init__(self, node: int, neighbours: Sequence[Collection[int]]) -> None:
        self.node, self.neighbours = node, neighbours
        self.gone: set[int] = set()
        """Nodes that are out of the run for good."""
        self.detours: dict[int, int] = {}
        """The first hop to each node that can be reached, but not by the link to it."""
        self.adverts = b""
        """All that this node knows, for its neighbours. It is empty until a link has been down."""
        self._adverts: dict[int, Advert] = {}
        self._silence = dict.fromkeys(neighbours[node], 0.0)
        self._parents: dict[int, int] = {}  # The tree of shortest paths from here.
        self._absence: dict[int, float] = {}
        self._causes: dict[int, int] = {}  # For each absent node, the nearest that went with it.
        self._search()

    @property
    def silent(self) -> frozenset[int]:
        """The neighbours that this node does not hear."""
        return self._advert(self.node).silent

    def tick(self, pulses: float, heard: Collection[int]) -> dict[int, int]:
        """Let time pass, in which these neighbours were heard.

        Returns the nodes that are now lost, each with the node to blame: itself, or the one
        through which it was reached.
        """
        for node in self._absence:
            self._absence[node] += pulses
        for peer, silence in self._silence.items():
            self._silence[peer] = 0.0 if peer in heard else silence + pulses
        silent = frozenset(peer for peer, silence in self._silence.items() if silence >= _DOWN)
        if silent != self.silent:
            self._adopt({self.node: Advert(self._advert(self.node).number + 1, silent)})
        lost = {node: self._causes[node] for node, age in self._absence.items() if age >= _LOST}
        return {node: node if cause in self._parents else cause for node, cause in lost.items()}

    def merge(self, adverts: bytes) -> None:
        """Take in what a neighbour knows."""
        if not adverts or adverts == self.adverts:
            return
        try:
            theirs = {a: Advert(n, frozenset(silent)) for a, n, silent in json.loads(adverts)}
            news = {a: new for a, new in theirs.items() if new.number > self._advert(a).number}
            if news:
                self._adopt(news)
        except (ValueError, TypeError) as error:
            raise FrameError(f"a heartbeat is malformed: {error}") from None

    def exclude(self, nodes: Iterable[int]) -> None:
        """Count these nodes as gone, and those too that could only ever be reached through them."""
        self.gone.update(nodes)
        self.gone.update(set(range(len(self.neighbours))) - self._tree(hopeful=True).keys())
        self._search()

    def _advert(self, node: int) -> Advert:
        return self._adverts.get(node, _ALL_WELL)

    def _adopt(self, news: dict[int, Advert]) -> None:
        self._adverts |= news
        rows = [(a, n, sorted(silent)) for a, (n, silent) in sorted(self._adverts.items())]
        self.adverts = json.dumps(rows, separators=(",", ":")).encode()
        self._search()

    def _tree(self, hopeful: bool = False) -> dict[int, int]:
        """Each reachable node's parent, nearest first. If `hopeful`, every link counts as up."""
        parents, queue = {self.node: self.node}, [self.node]
        rest = set(range(len(self.neighbours))) - self.gone - {self.node}
        for a in queue:
            for b in sorted(rest.intersection(self.neighbours[a])):
                if hopeful or not (b in self._advert(a).silent or a in self._advert(b).silent):
                    parents[b] = a
                    queue.append(b)
                    rest.remove(b)
        return parents

    def _search(self) -> None:
        parents, first = self._tree(), dict[int, int]()
        for node, parent in parents.items():
            first[node] = node if parent == self.node else first[parent]
        self.detours = {node: hop for node, hop in first.items() if hop != node}
        for node, parent in self._parents.items():
            if node not in parents:
                self._absence[node] = 0.0
                self._causes[node] = node if parent in parents else self._causes[parent]
        self._absence = {
            node: age
            for node, age in self._absence.items()
            if node not in parents and node not in self.gone
        }
        self._parents = parents
