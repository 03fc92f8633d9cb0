"""The dense passes over a model's weights: their contract, and their form in torch operations.

Each tensor has shared weights x, a residual e and the lead filter's state l: float64 for
float64 weights, and else float32. The model holds the view w = x + α·e. After the optimizer has
moved w, `accumulate` does

    u = gain·(w - view) + pull·view
    l' = keep·l + lead·u
    e' = e + u + l' - l

and writes the new view. So e - l always grows by exactly u. `keep` is 1 for a tensor that takes no
part in the step, and else 0. A change that is not finite, or is past LARGEST, counts as zero and is
reported.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch

from thinwire.compress.entries import Blocks, Entries, Update, starts_of
from thinwire.compress.residual import SMALLEST, SPREAD, Residual

GAIN, PULL, KEEP, LEAD = range(4)  # The columns of `accumulate`'s coefficients.
LARGEST = 1e18


Write = Callable[[], object]
"""One call into native code that allocates nothing, so that it happens whole or not at all."""


class Passes(Protocol):
    """x, e and l for each tensor, in its shape and in logical order, and a round's work on them.

    An exception may end any method between any two lines. So those that change things are either
    safe to repeat, or change nothing themselves and give `Write`s: the same ones each time, of
    which the caller makes those that it has not made yet, each before it asks for the next.
    """

    x: Sequence[torch.Tensor]
    e: Sequence[torch.Tensor]
    lead: Sequence[torch.Tensor]
    alpha: np.ndarray
    """Each tensor's α, which the caller may set: 0 or a power of two, so that α·e is exact."""
    persistence: float
    """Σu·l in the last `accumulate`. It is negative if the change turned back on the one before."""
    on_host: bool
    """Whether all the work is the CPU's. If not, one `add` of many updates is far the cheapest."""
    queued_seconds: float
    """A running total of the host's waits, inside these methods, for work that was ALREADY queued
    on the device, such as the backward pass. Its growth over a call is compute, not coding.

    `edited` and `accumulate` must wait anyway, so this adds no wait. It stays 0 on the CPU.
    """

    @property
    def residual(self) -> Residual:
        """e, with its moments as of the last `accumulate`."""

    def dense_dtype(self, blocks: Blocks) -> type[np.floating]:
        """The type of a lossless message of these blocks: float64 if any of their tensors is."""

    def checksum(self) -> int:
        """32 bits that stand for all of x, the same on every back end."""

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


class TorchPasses:
    """`Passes` for any device, floating type and memory layout.

    The host is waited for a few times in a pass, not once for each tensor.
    """

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self.weights = list(weights)
        self.sizes = np.array([w.numel() for w in weights], np.int64)
        self.starts = starts_of(self.sizes)
        self.moments = np.zeros((len(weights), 2))
        self.alpha = np.full(len(weights), 0.5, np.float32)
        self.persistence, self.device = 0.0, weights[0].device
        self.on_host, self.queued_seconds = all(w.is_cpu for w in weights), 0.0
        wide = any(w.dtype == torch.float64 for w in weights)
        dtype = torch.float64 if wide else torch.float32
        self.shared, self.errors, lead = (
            torch.zeros(int(self.starts[-1]), dtype=dtype, device=self.device) for _ in range(3)
        )
        self.x, self.e, self.lead = (
            shaped_like(flat, weights) for flat in (self.shared, self.errors, lead)
        )

    @property
    def residual(self) -> Residual:
        return self

    def dense_dtype(self, blocks: Blocks) -> type[np.floating]:
        return np.float64 if self.errors.dtype == torch.float64 else np.float32

    def checksum(self) -> int:
        return zlib.crc32(self.shared.cpu().numpy().data)

    def _view(self, t: int) -> torch.Tensor:
        return torch.add(self.x[t], self.e[t], alpha=float(self.alpha[t])).to(self.weights[t])

    def rebind(self, t: int, weight: torch.Tensor) -> None:
        self.weights[t] = weight

    def show(self, tensors: Sequence[int]) -> None:
        for t in tensors:
            self.weights[t].copy_(self._view(t))

    def edited(self) -> np.ndarray:
        differs = [(w != self._view(t)).any().to(self.device) for t, w in enumerate(self.weights)]
        return torch.stack(differs).cpu().numpy()

    def accumulate(self, coefficients: np.ndarray) -> np.ndarray:
        rows, products = [], []
        for t, (gain, pull, keep, lead) in enumerate(coefficients.tolist()):
            w, e, state = self.weights[t], self.e[t], self.lead[t]
            view = self._view(t).to(e)
            u = w.to(e) - view
            if gain != 1:
                u.mul_(gain).add_(view.mul_(pull))
            bad = ~(u.abs() < LARGEST)
            u.masked_fill_(bad, 0.0)
            products.append(torch.dot(u.reshape(-1), state.view(-1)))
            ahead = state * keep + u * lead
            e.add_(u.add_(ahead - state))
            state.copy_(ahead)
            w.copy_(self._view(t))
            rows.append(bad.any())
        self.measure()
        self.persistence = float(torch.stack(products).sum())
        return torch.stack(rows).cpu().numpy()

    def measure(self, tensors: Sequence[int] | None = None) -> None:
        rows = list(range(len(self.e)) if tensors is None else tensors)
        if rows:
            sums = [self.e[t].sum() for t in rows] + list(
                torch._foreach_norm([self.e[t] for t in rows])
            )
            table = torch.stack(sums).cpu().numpy().astype(np.float64).clip(-1e38, 1e38)
            self.moments[rows] = table.reshape(2, -1).T ** [1, 2]

    def gather(self, floors: np.ndarray, limit: int, dither: float) -> Entries | None:
        floors = np.maximum(floors, SMALLEST).astype(np.float32)
        mask = torch.empty_like(self.errors, dtype=torch.bool)
        for e, out, floor in zip(self.e, shaped_like(mask, self.e), floors.tolist(), strict=True):
            torch.ge(e.abs(), floor, out=out)
        starts = self._on_device(self.starts)
        places = mask.nonzero()[:, 0]
        tensor = torch.searchsorted(starts, places, right=True) - 1
        index, value = places - starts[tensor], self.errors[places].float()
        lift = 1 + (index * SPREAD & 0xFFFF).to(value) * dither
        passed = (value.abs() >= self._on_device(floors)[tensor] * lift).nonzero()[:, 0]
        if len(passed) > limit:
            return None
        start = torch.searchsorted(places[passed], starts)
        arrays = (a.cpu().numpy() for a in (start, index[passed].int(), value[passed]))
        return Entries(np.arange(len(self.sizes)), *arrays)

    def read(self, positions: np.ndarray) -> np.ndarray:
        return self.errors[self._on_device(positions)].float().cpu().numpy()

    def add(
        self, updates: Iterable[tuple[Update, float]], blocks: Blocks, shared: bool
    ) -> Iterator[Write]:
        yield partial(self._add, updates, blocks, shared)

    def drain(self, blocks: Blocks, out: np.ndarray) -> Iterator[Write]:
        yield partial(self._drain, blocks, out)

    def _add(self, updates: Iterable[tuple[Update, float]], blocks: Blocks, shared: bool) -> None:
        target = self.shared if shared else self.errors
        tensors = np.unique(blocks.tensor).tolist()
        for t in tensors:  # Until the new view is added, w holds what the user has written.
            self.weights[t].sub_(self._view(t))
        try:
            for update, scale in updates:
                if isinstance(update, Entries):
                    places = self._on_device(update.positions(self.starts))
                    target[places] += self._on_device(update.value * np.float32(scale))
                else:
                    values = self._on_device(update * float(scale))
                    for inside, outside in self._slices(blocks):
                        target[inside] += values[outside]
        finally:
            for t in tensors:
                self.weights[t].add_(self._view(t))

    def _drain(self, blocks: Blocks, out: np.ndarray) -> None:
        values = torch.cat([self.errors[inside] for inside, _ in self._slices(blocks)])
        torch.from_numpy(out).copy_(values)
        for inside, _ in self._slices(blocks):
            self.errors[inside] = 0
        for t in np.unique(blocks.tensor).tolist():
            self.weights[t].copy_(self._view(t))

    def _slices(self, blocks: Blocks) -> Iterator[tuple[slice, slice]]:
        """Where each block lies in a flat tensor, and where in a dense message."""
        at = 0
        for t, lo, hi in zip(blocks.tensor, blocks.lo, blocks.hi, strict=True):
            yield slice(self.starts[t] + lo, self.starts[t] + hi), slice(at, at + hi - lo)
            at += hi - lo

    def _on_device(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)


def shaped_like(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Views of a flat tensor, one in the shape of each of `tensors`."""
    parts = flat.split([t.numel() for t in tensors])
    return [part.view(t.shape) for part, t in zip(parts, tensors, strict=True)]
