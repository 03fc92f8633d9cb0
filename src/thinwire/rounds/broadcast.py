"""Makes tensors the same on all ranks, sending only those that differ to only those ranks."""

import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from thinwire.net.collective import Group

_BATCH_BYTES = 64 << 20


def raw(tensor: torch.Tensor) -> np.ndarray:
    """A tensor's bytes in logical order, on the host."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.view(torch.uint8).numpy() if len(flat) else np.zeros(0, np.uint8)


def from_raw(data: np.ndarray | bytes | memoryview, like: torch.Tensor) -> torch.Tensor:
    """The inverse of `raw`, as a new tensor on the host."""
    tensor = torch.empty(like.shape, dtype=like.dtype, device="cpu")
    raw(tensor)[:] = np.frombuffer(data, np.uint8)
    return tensor


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    total = 0
    for tensor in tensors:
        total = zlib.crc32(raw(tensor).data, total)
    return total


def differences(group: Group, tensors: Sequence[torch.Tensor], source: int) -> list[list[int]]:
    """For each tensor, the ranks on which it differs from the source's.

    A buffer whose size differs among the ranks is a local matter, and counts as equal.
    """
    marks = [[tensor.nbytes, checksum([tensor])] for tensor in tensors]
    if len(set(group.gather(zlib.crc32(repr(marks).encode())))) == 1:
        return [[] for _ in tensors]
    return [
        [rank for rank, mark in enumerate(row) if mark != row[source]]
        if len({size for size, _ in row}) == 1
        else []
        for row in zip(*group.gather(marks), strict=True)
    ]


def align(group: Group, tensors: Sequence[torch.Tensor], source: int = 0) -> None:
    """Give every rank the source's values."""
    lacking: dict[tuple[int, ...], list[torch.Tensor]] = {}
    for tensor, ranks in zip(tensors, differences(group, tensors, source), strict=True):
        if ranks:
            lacking.setdefault(tuple(ranks), []).append(tensor)
    for needy, wanted in lacking.items():
        copy_along(group, [source, *needy], wanted)


def copy_along(group: Group, chain: Sequence[int], tensors: Sequence[torch.Tensor]) -> None:
    """Copy the first rank's tensors into those of the others. Ranks outside `chain` call too."""
    for batch in _batches(tensors):
        if group.node == chain[0]:
            data = np.concatenate([raw(tensor) for tensor in batch])
        else:
            data = np.empty(sum(tensor.nbytes for tensor in batch), np.uint8)
        group.pass_along(chain, data.data)
        if group.node in chain[1:]:
            for tensor in batch:
                tensor.data.copy_(from_raw(data[: tensor.nbytes], tensor))
                data = data[tensor.nbytes :]


def average(group: Group, tensors: Sequence[torch.Tensor], weights: Sequence[np.ndarray]) -> None:
    """Replace each tensor by its mean over the ranks, with a weight for each rank.

    The sum is in float64 and in rank order, so all ranks get the same bits, and a bound that
    holds on every rank holds for the mean.
    """
    rows = iter(weights)
    for batch in _batches(tensors):
        copies, at = group.gather_bytes(np.concatenate([raw(t) for t in batch]).data), 0
        for tensor in batch:
            row, wide = next(rows), torch.promote_types(tensor.dtype, torch.float64)
            total = torch.zeros(tensor.shape, dtype=wide, device="cpu")
            for data, weight in zip(copies, (row / row.sum()).tolist(), strict=True):
                if weight:
                    total += from_raw(data[at : at + tensor.nbytes], tensor).to(wide) * weight
            tensor.data.copy_(total)
            at += tensor.nbytes


def _batches(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    batch, size = [], 0
    for tensor in tensors:
        batch.append(tensor)
        size += tensor.nbytes
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
