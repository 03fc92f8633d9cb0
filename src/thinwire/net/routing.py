"""Where one node sends each piece next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from thinwire.errors import FrameError

Edge = tuple[int, int]


@dataclass(frozen=True)
class Branch:
    """One node's part in a tree."""

    children: tuple[int, ...]
    piece_bytes: int
    direct: bool  # Whether its edges are real links, and not just wherever the best path goes.


@dataclass
class Routing:
    """One node's tables."""

    next_hop: Mapping[int, int]
    branches: Sequence[Branch] = ()
    piece_bytes: int = 16384  # For what follows no tree.
    windows: Mapping[int, float] = field(default_factory=dict)

    @property
    def forwards(self) -> bool:
        """Whether some paths have more than one hop."""
        return any(hop != target for target, hop in self.next_hop.items())

    def branch(self, tree: int) -> Branch:
        if tree >= len(self.branches):
            raise FrameError(f"a piece follows tree {tree}, which is not in the plan")
        return self.branches[tree]


def next_hops(nodes: int, costs: Mapping[Edge, float]) -> np.ndarray:
    """[a, b] is where the cheapest path from a to b goes first, or -1 (Floyd and Warshall)."""
    cost, hop = np.full((nodes, nodes), np.inf), np.full((nodes, nodes), -1)
    for (a, b), value in costs.items():
        cost[a, b], hop[a, b] = value, b
    np.fill_diagonal(cost, 0)
    np.fill_diagonal(hop, np.arange(nodes))
    for via in range(nodes):
        through = cost[:, via, None] + cost[via]
        better = through < cost
        cost, hop = np.where(better, through, cost), np.where(better, hop[:, via, None], hop)
    return hop
