"""Work on whole tensors, a piece at a time, so that temporaries stay small."""

import zlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch

_PIECE = 2**16  # Elements. Larger temporaries leave holes in the heap that count as memory.


def storage_of(tensor: torch.Tensor) -> torch.Tensor:
    """A real-valued alias through which writes leave autograd alone."""
    return torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data


def pieces(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching views of tensors of one shape, in logical order."""
    first = tensors[0]
    if first.numel() <= _PIECE:
        if first.numel():
            yield tensors
    elif rows := _PIECE * len(first) // first.numel():
        yield from zip(*(tensor.split(rows) for tensor in tensors), strict=True)
    else:
        for row in zip(*tensors, strict=True):
            yield from pieces(*row)


def raw(tensor: torch.Tensor) -> np.ndarray:
    """A tensor's bytes in logical order, on the host."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.view(torch.uint8).numpy() if len(flat) else np.zeros(0, np.uint8)


def from_raw(
    data: np.ndarray | bytes | memoryview, shape: Iterable[int], dtype: torch.dtype
) -> torch.Tensor:
    """The inverse of `raw`, as a new tensor on the host."""
    tensor = torch.empty(tuple(shape), dtype=dtype, device="cpu")
    raw(tensor)[:] = np.frombuffer(data, np.uint8)
    return tensor


def checksum(tensors: Iterable[torch.Tensor], dtype: torch.dtype | None = None) -> int:
    """The CRC of the tensors' bytes, once they are rounded to `dtype`."""
    total = 0
    for tensor in tensors:
        for (piece,) in pieces(tensor.detach()):
            total = zlib.crc32(raw(piece.to(dtype or piece.dtype)).data, total)
    return total


def sample(tensors: list[torch.Tensor], count: int) -> np.ndarray:
    """Values at `count` places, spread over the tensors, that depend on their sizes alone."""
    ends = np.cumsum([tensor.numel() for tensor in tensors])
    places = np.sort(np.random.default_rng(0).integers(max(ends[-1], 1), size=count))
    owners = np.searchsorted(ends, places, "right")
    parts = [np.zeros(0)]
    for t in np.unique(owners[owners < len(ends)]).tolist():
        index = torch.from_numpy(places[owners == t] - ends[t] + tensors[t].numel())
        parts.append(tensors[t].take(index.to(tensors[t].device)).cpu().double().numpy())
    return np.concatenate(parts)
