"""The dense passes over a model's weights: the contract that every back end keeps.

Each tensor has shared weights x, a residual e and the lead filter's state l. x and e are float64
for float64 weights, and else float32. l is always bf16. The model holds the view w = x + α·e,
rounded to its own type. After the optimizer has moved w, `accumulate` does

    u = gain·(w - view) + pull·view
    l' = keep·l + lead·u, cut to bf16, towards zero
    e' = e + u + l' - l

and writes the new view. So e - l always grows by exactly u. `keep` is 1 for a tensor that takes no
part in the step, and else 0. A change that is not finite, or is past LARGEST, counts as zero and is
reported.

x must have the same bits on all ranks, and some processors flush subnormal numbers to zero. So
every back end flushes them itself, with f(v) = 0 if |v| ≤ TINY, and else v:

    by = f(scale·f(value))
    x' = x if by = 0, and else f(f(x) + by)

Where an `add` changes the view, w' = view' + (w - view). Elsewhere w stays as it is.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from thinwire.compress.entries import Blocks, Entries, Update
from thinwire.compress.residual import Residual

GAIN, PULL, KEEP, LEAD = range(4)  # The columns of `accumulate`'s coefficients.
LARGEST = 1e18
TINY = 2.0**-126  # The least normal float32. A product just under it may or may not round up to it.
LEAST_EDIT = 1e-36  # Views that differ by less may only have been flushed differently.
MIX = 0x2C1B3C6D  # For checksums.

Write = Callable[[], object]
"""It takes effect whole and once, or not at all: one call into native code, or safe to repeat."""


class Passes(Protocol):
    """x, e and l for each tensor, in its shape and in logical order, and a round's work on them.

    An exception may end any method between any two lines. So those that change things are either
    safe to repeat, or change nothing themselves and give `Write`s: the same ones each time, of
    which the caller makes those that it has not made yet, each before it asks for the next.
    """

    x: list[torch.Tensor]
    e: list[torch.Tensor]
    lead: list[torch.Tensor]
    alpha: np.ndarray
    """Each tensor's α, which the caller may set: 0 or a power of two, so that α·e is exact."""
    persistence: float
    """Σu·l in the last `accumulate`. It is negative if the change turned back on the one before."""
    on_host: bool
    """Whether all the work is the CPU's. If not, one `add` of many updates is far the cheapest."""
    queued_seconds: float
    """A running total of the host's waits, inside these methods, for work that was ALREADY queued
    on the device, such as the backward pass. Its growth over a call is compute, not coding.

    On CUDA it comes from events around waits that are needed anyway. It stays 0 on the CPU.
    """

    @property
    def residual(self) -> Residual:
        """e as of the last `accumulate`. Whoever writes to `e` after that calls its `measure`."""

    def dense_dtype(self, blocks: Blocks) -> type[np.floating]:
        """The type of a lossless message of these blocks: float64 if any of their tensors is."""

    def checksum(self) -> int:
        """32 bits that stand for all of x, the same on every back end."""

    def checksums(self) -> np.ndarray:
        """The same for each tensor, as uint32.

        It is the sum of mix(word·(2i + 1)·MIX) over the int32 words of f(x), where mix(v) does
        v ^= v >> 15, v *= MIX, v ^= v >> 13. A sum has no order, so a device can take it.
        """

    def rebind(self, t: int, weight: torch.Tensor) -> None:
        """From now on tensor t is `weight`, which has its shape, type, device and strides."""

    def edited(self) -> np.ndarray:
        """For each tensor, whether w differs from the view."""

    def show(self, tensors: Sequence[int]) -> None:
        """Write the view of these tensors into w."""

    def accumulate(self, coefficients: np.ndarray) -> np.ndarray:
        """Move the optimizer's change into e. For each tensor, whether it was not finite."""

    def add(
        self, updates: Iterable[tuple[Update, float]], blocks: Blocks, shared: bool
    ) -> Iterator[Write]:
        """Add each update times its scale, in order, to x or else to e. w moves with the view."""

    def drain(self, blocks: Blocks, out: np.ndarray) -> Iterator[Write]:
        """Move all of e in these blocks to `out`."""


class Backend:
    """What the back ends share."""

    on_host = True

    def __init__(self, tensors: int) -> None:
        self.alpha = np.full(tensors, 0.5, np.float32)
        self.persistence = self.queued_seconds = 0.0

    def dense_dtype(self, blocks: Blocks) -> type[np.floating]:
        return np.float32

    def checksums(self) -> np.ndarray:
        raise NotImplementedError

    def checksum(self) -> int:
        return zlib.crc32(self.checksums().astype("<u4").data)


def grouped(
    updates: Iterable[tuple[Update, float]],
) -> list[tuple[list[tuple[Entries, float]], list[tuple[np.ndarray, float]]]]:
    """Updates in their order, in groups of some that are sparse and then some that are dense."""
    groups: list[tuple[list, list]] = []
    for update, scale in updates:
        sparse = isinstance(update, Entries)
        if not groups or (sparse and groups[-1][1]):
            groups.append(([], []))
        groups[-1][0 if sparse else 1].append((update, scale))
    return groups


def shaped_like(
    flat: torch.Tensor, starts: np.ndarray, weights: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """The parts of a flat tensor that begin at `starts`, in the shapes of `weights`."""
    places = zip(starts.tolist(), weights, strict=False)
    parts = [flat[at : at + w.numel()].view(w.shape) for at, w in places]
    if flat.device.type not in ("cpu", "cuda"):
        return parts
    # The same memory, in storages of their own size, so that saving a part does not save all.
    # Through a capsule, as a tensor's own export refuses any GPU but the current one.
    return [from_dlpack(to_dlpack(part)) if part.numel() else part.clone() for part in parts]


def total_by_tensor(parts: np.ndarray, starts: np.ndarray, dtype: type = np.float64) -> np.ndarray:
    """For each tensor t, the sum of the rows `starts[t]` to `starts[t + 1]` of `parts`."""
    totals: np.ndarray = np.zeros((len(starts) - 1, *parts.shape[1:]), dtype)
    filled = np.flatnonzero(np.diff(starts))
    totals[filled] = np.add.reduceat(parts, starts[filled], dtype=dtype)
    return totals
