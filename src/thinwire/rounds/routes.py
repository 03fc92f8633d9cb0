"""The routes of a run, which each node turns into its own tables."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from thinwire.net.routing import Branch, Routing, next_hops
from thinwire.route.plan import Plan, Tree

LAST_RESORT = 1e-6  # The rate given to pairs that can talk, but that the topology does not join.
_PIECE_SECONDS = 0.004
_LEAST_CUT = 200  # Bytes. A smaller part of a message is not worth a header of its own.
_PIECE = 4096  # Paths are the quickest for a piece of this size, or for a merge's chunk.
_DETOUR_SECONDS = 0.02  # A further hop doubles the traffic, so noise in a probe must not earn one.


@dataclass(frozen=True)
class Routes:
    """Node i is `names[i]`. Trees are numbered through `multicast` and then through `merge`."""

    names: Sequence[str]
    pattern: str  # Of lossy rounds. Lossless ones merge if there is a plan for it.
    multicast: Plan | None
    merge: Plan | None
    merge_follows_links: bool
    merge_bytes: int
    merge_groups: int
    hops: Sequence[tuple[int, int, float, float]]  # From, to, bytes a second, latency.
    byte_seconds: float  # What each byte of a worker's message adds to a lossy round.
    lossless_byte_seconds: float  # And each byte of the weights to a lossless one.

    def to_json(self) -> dict[str, Any]:
        """Not `asdict`, which would copy every edge of every tree."""
        data = {field.name: getattr(self, field.name) for field in fields(self)}
        for key in ("multicast", "merge"):
            if plan := data[key]:
                data[key] = vars(plan) | {"trees": list(map(vars, plan.trees))}
        return data

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Routes:
        for key in ("multicast", "merge"):
            if plan := data[key]:
                data[key] = Plan(**plan | {"trees": [Tree(**tree) for tree in plan["trees"]]})
        return cls(**data)

    @cached_property
    def number(self) -> dict[str, int]:
        return {name: node for node, name in enumerate(self.names)}

    @cached_property
    def trees(self) -> list[Tree]:
        return [tree for plan in (self.multicast, self.merge) if plan for tree in plan.trees]

    @property
    def merge_trees(self) -> range:
        return range(len(self.multicast.trees) if self.multicast else 0, len(self.trees))

    @property
    def latency(self) -> float:
        """The longest delay of any link, in seconds."""
        return max((hop[3] for hop in self.hops), default=0.0)

    def cuts(self, node: int, size: int) -> list[tuple[int, int]]:
        """How a worker's multicast message is shared among its trees: see `Mesh.spread`."""
        trees = self._trees_from[node]
        used = [trees[0], *(pair for pair in trees[1:] if pair[0] * size >= _LEAST_CUT)]
        total, done, cuts = sum(share for share, _ in used), 0.0, []
        for share, tree in used:
            done += share
            cuts.append((tree, round(size * done / total)))
        return cuts

    @cached_property
    def _trees_from(self) -> dict[int, list[tuple[float, int]]]:
        found: dict[int, list[tuple[float, int]]] = {}
        for number, tree in enumerate(self.trees[: self.merge_trees.start]):
            found.setdefault(self.number[tree.source], []).append((tree.share, number))
        return {node: sorted(trees, reverse=True) for node, trees in found.items()}

    def routing(self, node: int) -> Routing:
        """One node's tables."""
        size = max(_PIECE, self.merge_bytes / len(self.names) * (self.pattern == "merge"))
        costs = {(a, b): size / rate + delay + _DETOUR_SECONDS for a, b, rate, delay in self.hops}
        next_hop = dict(enumerate(next_hops(len(self.names), costs)[node].tolist()))
        me = self.names[node]
        plan = self.multicast or self.merge
        assert plan is not None
        # Quick links have no use for small pieces, least of all for chunks that are summed whole.
        slowest = min(rate for _, _, rate, _ in self.hops if rate > LAST_RESORT)
        bulk = max(plan.piece_bytes, int(slowest * _PIECE_SECONDS))
        piece = max(plan.piece_bytes, bulk // 4)
        branches = [
            Branch(
                tuple(self.number[b] for a, b in tree.edges if a == me),
                bulk if tree.up else piece,
                not tree.up or self.merge_follows_links,
            )
            for tree in self.trees
        ]
        # Where others' pieces share a link with ours, little is kept in flight, so that the
        # schedule's order holds. It must still cover the wait for an acknowledgement.
        shared = {
            child
            for tree, branch in zip(self.trees, branches, strict=True)
            if tree.source != me
            for child in branch.children
        }
        windows = {
            b: 4 * piece + 3 * rate * (2 * latency + 0.03)
            for a, b, rate, latency in self.hops
            if a == node and b in shared
        }
        return Routing(next_hop, branches, bulk, windows)
