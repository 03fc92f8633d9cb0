"""Dense collectives on tensors, for the start and the finish. They send only what differs."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch

from thinwire.net.collective import Group
from thinwire.net.message import Key, Kind
from thinwire.rounds.progress import shown
from thinwire.weights.pieces import checksum, from_raw, pieces, raw

_BATCH_BYTES = 2 << 20
_CHANNEL = 15  # No `Group` has it.
_AHEAD = 4  # Batches by which a sender may be ahead of the slowest receiver.


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _same(group: Group, value: object) -> bool:
    return len(set(group.gather(zlib.crc32(repr(value).encode())))) == 1


def _types(group: Group, tensors: Sequence[torch.Tensor]) -> list[list[torch.dtype]]:
    """For each tensor, its type on each rank."""
    own = [_name(tensor.dtype) for tensor in tensors]
    ranks = [own] * group.size if _same(group, own) else group.gather(own)
    return [[getattr(torch, name) for name in row] for row in zip(*ranks, strict=True)]


def differences(group: Group, tensors: Sequence[torch.Tensor], source: int) -> list[list[int]]:
    """For each tensor, the ranks on which it differs from the source's, in the coarsest type.

    A buffer whose size differs among the ranks is a local matter, and counts as equal.
    """
    coarsest = [
        min(row, key=lambda dtype: (dtype.itemsize, _name(dtype))) for row in _types(group, tensors)
    ]
    marks = [[t.numel(), checksum([t], dtype)] for t, dtype in zip(tensors, coarsest, strict=True)]
    if _same(group, marks):
        return [[] for _ in tensors]
    return [
        [rank for rank, mark in enumerate(row) if mark != row[source]]
        if len({size for size, _ in row}) == 1
        else []
        for row in zip(*group.gather(marks), strict=True)
    ]


def broadcast(group: Group, tensors: Sequence[torch.Tensor], source: int = 0) -> None:
    """Give every rank the source's values."""
    lacking: dict[tuple[int, ...], list[torch.Tensor]] = {}
    for tensor, ranks in zip(tensors, differences(group, tensors, source), strict=True):
        if ranks:
            lacking.setdefault(tuple(ranks), []).append(tensor)
    for needy, wanted in lacking.items():
        copy_along(group, [source, *needy], wanted, [row[source] for row in _types(group, wanted)])


def copy_along(
    group: Group,
    chain: Sequence[int],
    tensors: Sequence[torch.Tensor],
    dtypes: Sequence[torch.dtype] = (),
) -> None:
    """Copy the first rank's tensors into those of the others. Ranks outside `chain` call too.

    `dtypes` are the first rank's, if they may differ.
    """
    batches = _batches(tensors, dtypes or [tensor.dtype for tensor in tensors])
    for number, batch in enumerate(shown(batches, "sending the weights", group.node), 1):
        if group.node == chain[0]:
            data = np.concatenate([raw(piece) for piece, _, _ in batch])
        else:
            data = np.empty(
                sum(piece.numel() * dtype.itemsize for piece, dtype, _ in batch), np.uint8
            )
        group.pass_along(chain, data.data)
        for piece, dtype, _ in batch if group.node in chain[1:] else ():
            size = piece.numel() * dtype.itemsize
            piece.copy_(from_raw(data[:size], piece.shape, dtype))
            data = data[size:]
        if number % _AHEAD == 0:
            group.gather()


def average(group: Group, tensors: Sequence[torch.Tensor], weights: Sequence[np.ndarray]) -> None:
    """Replace each tensor by its mean over the ranks, with a weight for each rank.

    Each rank sums a slice, and sends that to all: as many bytes as a ring all-reduce sends. The
    sum is in float64, so that a bound that holds on every rank holds for the mean.
    """
    if not tensors:
        return
    finest = [
        max(row, key=lambda dtype: (dtype.itemsize, _name(dtype))) for row in _types(group, tensors)
    ]
    for number, batch in enumerate(shown(_batches(tensors, finest), "averaging", group.node)):
        parts = [
            piece.to("cpu", dtype).reshape(-1).tensor_split(group.size) for piece, dtype, _ in batch
        ]
        outgoing = [
            np.concatenate([raw(row[rank]) for row in parts]).data for rank in range(group.size)
        ]
        ours = [row[group.node] for row in parts]
        copies = [_split(data, ours) for data in _all_to_all(group, number, outgoing)]
        means = []
        for i, (_, dtype, t) in enumerate(batch):
            total = torch.zeros(
                len(ours[i]), dtype=torch.promote_types(dtype, torch.float64), device="cpu"
            )
            for copy, weight in zip(copies, (weights[t] / weights[t].sum()).tolist(), strict=True):
                if weight:
                    total += copy[i].to(total) * weight
            means.append(raw(total.to(dtype)))
        gathered = enumerate(group.gather_bytes(np.concatenate(means).data))
        slices = [_split(data, [row[rank] for row in parts]) for rank, data in gathered]
        for i, (piece, _, _) in enumerate(batch):
            piece.copy_(torch.cat([row[i] for row in slices]).view(piece.shape))


def _split(data: bytes | memoryview, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    ends = np.cumsum([tensor.nbytes for tensor in like]).tolist()
    return [
        from_raw(data[end - t.nbytes : end], t.shape, t.dtype)
        for t, end in zip(like, ends, strict=True)
    ]


type Batch = list[tuple[torch.Tensor, torch.dtype, int]]
"""Pieces of tensors, each with the type in which it travels and its tensor's number."""


def _batches(tensors: Sequence[torch.Tensor], dtypes: Sequence[torch.dtype]) -> list[Batch]:
    batches: list[Batch] = []
    size = _BATCH_BYTES
    for t, (tensor, dtype) in enumerate(zip(tensors, dtypes, strict=True)):
        for (piece,) in pieces(tensor.data):
            if size >= _BATCH_BYTES:
                batches.append([])
                size = 0
            batches[-1].append((piece, dtype, t))
            size += piece.numel() * dtype.itemsize
    return batches


def _all_to_all(
    group: Group, number: int, payloads: Sequence[memoryview]
) -> list[bytes | memoryview]:
    """Send payload i to rank i. Returns what each rank sent to this one."""
    for rank, payload in enumerate(payloads):
        group.mesh.send(rank, Key(Kind.CONTROL, group.node, number, _CHANNEL), payload)
    keys = [Key(Kind.CONTROL, rank, number, _CHANNEL) for rank in range(group.size)]
    return [message.payload for message in group.mesh.mailbox.take(keys)]
