"""What the planner decides and the exchange runs: trees, and the share that each carries."""

from dataclasses import dataclass

from thinwire.route.elements import Edge

PATTERNS = ("multicast", "merge")
MANY_WORKERS = 256  # Past this, a tree for each worker is too much to plan and to pass round.
_MOST_GROUPS, _MOST_CHUNKS, _GROUP_BYTES = 8, 64, 4096


@dataclass(frozen=True)
class Tree:
    """One route for a share of a message.

    `edges` are (parent, child) pairs of hosts that lead from `source` to every worker, parents
    first. In a merge, `source` is the root, and `up` holds (child, parent) pairs that lead from
    every worker to it, children first.
    """

    source: str
    share: float
    edges: tuple[Edge, ...]
    up: tuple[Edge, ...] = ()

    @property
    def depth(self) -> int:
        """The most hops from `source` to a worker."""
        return _depth(self.edges)

    @property
    def levels(self) -> int:
        """The most times that a value is summed and encoded again on its way up."""
        return _depth(self.up)


@dataclass(frozen=True)
class Plan:
    """The routes of one round, and its predicted time.

    Multicast: each worker's shares sum to 1, and cut its encoded message. Merge: all shares sum
    to 1, and cut the weights. Hosts store and forward whole pieces of `piece_bytes`.
    """

    pattern: str
    trees: tuple[Tree, ...]
    seconds: float
    lower_bound_seconds: float
    piece_bytes: int


def merge_groups(message_bytes: int, trees: int) -> int:
    """How many chunks follow one another through each tree of a merge.

    A chunk is summed only once it is whole, so a large message must be cut to be pipelined.
    """
    return max(min(message_bytes // (trees * _GROUP_BYTES), _MOST_GROUPS, _MOST_CHUNKS // trees), 1)


def _depth(edges: tuple[Edge, ...]) -> int:
    hops: dict[str, int] = {}
    for a, b in edges:
        hops[b] = max(hops.get(b, 0), hops.get(a, 0) + 1)
    return max(hops.values(), default=0)
