"""How a round is cut into transfers, and the order in which they leave."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from thinwire.compress.entries import Blocks, starts_of
from thinwire.rounds.routes import Routes

type Chunk = tuple[int, int, int]
"""A merge tree, and the range of all weights laid end to end that is summed along it."""


@dataclass(frozen=True)
class Transfer:
    """One message from each worker: `blocks`, which are rows `which` of the plan's table."""

    which: np.ndarray
    blocks: Blocks
    chunk: Chunk | None = None  # None for multicast.

    @cached_property
    def tensors(self) -> list[int]:
        return self.blocks.tensor.tolist()


@dataclass(frozen=True)
class TransferPlan:
    """A transfer's place in it is its slot."""

    blocks: Blocks
    transfers: Sequence[Transfer]

    @cached_property
    def last_slot(self) -> dict[int, int]:
        """For each tensor, the last transfer that carries a part of it."""
        return {t: slot for slot, transfer in enumerate(self.transfers) for t in transfer.tensors}

    @cached_property
    def completed(self) -> list[list[int]]:
        """For each transfer, the tensors for which it is the last."""
        return [
            [t for t in transfer.tensors if self.last_slot[t] == slot]
            for slot, transfer in enumerate(self.transfers)
        ]


def multicast_plan(sizes: np.ndarray, groups: Sequence[Sequence[int]]) -> TransferPlan:
    """A transfer for each group of tensors. The blocks are the tensors, whatever the groups."""
    blocks = Blocks.whole(sizes)
    rows = [np.sort(np.array(group, np.int64)) for group in groups]
    return TransferPlan(blocks, [Transfer(which, blocks[which]) for which in rows])


def merge_plan(sizes: Sequence[int], chunks: Sequence[Chunk]) -> TransferPlan:
    """A transfer for each chunk, in the order given. Tensors are cut where chunks meet."""
    starts = starts_of(sizes)
    edges = np.union1d(starts, [end for chunk in chunks for end in chunk[1:]])
    tensor = np.searchsorted(starts, edges[:-1], "right") - 1
    blocks = Blocks(tensor, edges[:-1] - starts[tensor], edges[1:] - starts[tensor])
    rows = [np.arange(*np.searchsorted(edges, chunk[1:])) for chunk in chunks]
    transfers = [Transfer(w, blocks[w], chunk) for w, chunk in zip(rows, chunks, strict=True)]
    return TransferPlan(blocks, transfers)


def cut_chunks(routes: Routes, lo: int, hi: int) -> list[Chunk]:
    """Deal weights `lo` to `hi` to the merge trees by their shares, group by group."""
    trees = routes.merge_trees
    if not trees:
        return []
    shares = np.cumsum([routes.trees[tree].share for tree in trees] * routes.merge_groups)
    ends = [lo, *(lo + np.round(shares / shares[-1] * (hi - lo))).astype(np.int64).tolist()]
    chunks = [(trees[i % len(trees)], ends[i], ends[i + 1]) for i in range(len(shares))]
    return [chunk for chunk in chunks if chunk[1] < chunk[2]]
