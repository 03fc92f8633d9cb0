"""Cuts a round of gradients into buckets, each of which can leave before the next is computed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from thinwire.compress.compressor import Controller
from thinwire.rounds.transfers import TransferPlan

MOST_BUCKETS = 4
_BUCKET_BYTES = 2000  # A smaller message is not worth cutting.


def backward_groups(sizes: np.ndarray, message_bytes: float) -> list[list[int]]:
    """Tensors from the last to the first, in a few groups of about equal size."""
    count = int(min(max(message_bytes // _BUCKET_BYTES, 1), MOST_BUCKETS))
    behind = np.cumsum(sizes[::-1])[::-1] - sizes
    group = behind * count // max(sizes.sum(), 1)
    return [np.flatnonzero(group == g).tolist() for g in np.unique(group)]


@dataclass(frozen=True)
class Bucket:
    """The transfers up to `end`, from where the bucket before ended, and their tensors."""

    end: int
    tensors: frozenset[int]


def buckets_of(plan: TransferPlan, lossless: bool) -> list[Bucket]:
    """A tensor's entries are chosen together, so no lossy bucket ends inside one."""
    buckets, tensors = [], set()
    for slot, transfer in enumerate(plan.transfers):
        tensors.update(transfer.tensors)
        if lossless or all(plan.last_slot[t] <= slot for t in tensors):
            buckets.append(Bucket(slot + 1, frozenset(tensors)))
            tensors = set()
    return buckets


def rebalance(shares: np.ndarray, controllers: Sequence[Controller]) -> np.ndarray:
    """Move bytes toward the buckets whose level is highest, until all share one.

    Steps shrink as rounds pass, or the shares would swing where a few bytes move a level far.
    """
    logs = np.log(np.maximum([controller.level for controller in controllers], 1e-30))
    most = max(1 / (controllers[0].rounds + 2), 0.02)
    moved = shares * np.exp(np.clip(logs - shares @ logs, -most, most))
    moved = np.maximum(moved / moved.sum(), 0.02)
    return moved / moved.sum()
