"""The dense passes fused in Numba, for float32 weights on the CPU, contiguous or channels-last.

One call covers all tensors, through a table of their addresses and layouts.
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numba
import numpy as np
import torch

from thinwire.compress.entries import Blocks, Entries, Update
from thinwire.compress.native import helper, kernel, prefetch
from thinwire.compress.residual import CHUNK, HostResidual, add_moments
from thinwire.weights.backends.layout import layout_of, load, place, store, whole
from thinwire.weights.backends.passes import (
    GAIN,
    KEEP,
    LARGEST,
    LEAD,
    PULL,
    Write,
    shaped_like,
)

_State = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]


class FusedPasses:
    """`Passes` in Numba."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._weights = list(weights)  # Keeps the addresses alive.
        self.residual = HostResidual([w.numel() for w in weights])
        self.alpha = np.full(len(weights), 0.5, np.float32)
        self.persistence, self.on_host, self.queued_seconds = 0.0, True, 0.0
        e = self.residual.values
        x, self._lead = np.zeros(len(e), np.float32), np.zeros(len(e), np.float32)
        self.x, self.e, self.lead = (
            shaped_like(torch.from_numpy(flat), weights) for flat in (x, e, self._lead)
        )
        layouts = np.array([layout_of(w) for w in weights], np.int64)
        self._state = (layouts, self.residual.starts, self.alpha, x, e)

    def dense_dtype(self, blocks: Blocks) -> type[np.floating]:
        return np.float32

    def checksum(self) -> int:
        return zlib.crc32(self._state[3].data)

    def rebind(self, t: int, weight: torch.Tensor) -> None:
        self._state[0][t], self._weights[t] = layout_of(weight), weight

    def show(self, tensors: Sequence[int]) -> None:
        for t in tensors:
            torch.add(self.x[t], self.e[t], alpha=float(self.alpha[t]), out=self._weights[t])

    def edited(self) -> np.ndarray:
        return _edited(self._state)

    def accumulate(self, coefficients: np.ndarray) -> np.ndarray:
        moments = self.residual.moments
        failed, self.persistence = _accumulate(self._state, self._lead, coefficients, moments)
        return failed

    def add(
        self, updates: Iterable[tuple[Update, float]], blocks: Blocks, shared: bool
    ) -> Iterator[Write]:
        for update, scale in updates:
            if isinstance(update, Entries):
                arrays = update.tensor, update.start, update.index, update.value
                yield partial(_add_entries, self._state, *arrays, np.float32(scale), shared)
            else:
                arrays = blocks.tensor, blocks.lo, blocks.hi, update
                yield partial(_add_dense, self._state, *arrays, np.float32(scale), shared)

    def drain(self, blocks: Blocks, out: np.ndarray) -> Iterator[Write]:
        yield partial(_drain, self._state, blocks.tensor, blocks.lo, blocks.hi, out)


@helper
def _part(state: _State, t: int, lo: int, hi: int) -> tuple[np.ndarray, np.ndarray, np.float32]:
    """x and e for elements `lo` to `hi` of tensor t, and its α."""
    _, starts, alpha, x, e = state
    return x[starts[t] + lo : starts[t] + hi], e[starts[t] + lo : starts[t] + hi], alpha[t]


@kernel
def _edited(state: _State) -> np.ndarray:
    layouts, starts, scratch = state[0], state[1], np.empty(CHUNK, np.float32)
    edited = np.zeros(len(layouts), np.bool_)
    for t in range(len(edited)):
        size, differs = starts[t + 1] - starts[t], False
        for lo in range(0, size, CHUNK):
            hi = min(lo + CHUNK, size)
            w, (x, e, alpha) = load(layouts[t], lo, hi, scratch), _part(state, t, lo, hi)
            for i in range(len(w)):
                differs |= w[i] != x[i] + alpha * e[i]
        edited[t] = differs
    return edited


@kernel
def _accumulate(
    state: _State, leads: np.ndarray, coefficients: np.ndarray, moments: np.ndarray
) -> tuple[np.ndarray, float]:
    layouts, starts, scratch = state[0], state[1], np.empty(CHUNK, np.float32)
    failed = np.zeros(len(moments), np.bool_)
    products, persistence = np.empty(CHUNK, np.float32), 0.0
    for t in range(len(moments)):
        row = coefficients[t]
        gain, pull, keep, lead = row[GAIN], row[PULL], row[KEEP], row[LEAD]
        size, bad = starts[t + 1] - starts[t], False
        moments[t, 0] = moments[t, 1] = 0.0
        for lo in range(0, size, CHUNK):
            hi = min(lo + CHUNK, size)
            w, (x, e, alpha) = load(layouts[t], lo, hi, scratch), _part(state, t, lo, hi)
            ahead = leads[starts[t] + lo : starts[t] + hi]
            for i in range(len(w)):
                view = x[i] + alpha * e[i]
                u = gain * (w[i] - view) + pull * view
                finite = abs(u) < np.float32(LARGEST)
                bad |= not finite
                u = u if finite else np.float32(0)
                products[i] = u * ahead[i]
                new = keep * ahead[i] + lead * u
                # An idle weight's lead would decay into subnormal numbers, which are slow.
                new = new if abs(new) > np.float32(1e-32) else np.float32(0)
                error = e[i] + (u + (new - ahead[i]))
                ahead[i], e[i], w[i] = new, error, x[i] + alpha * error
            store(layouts[t], lo, w)
            add_moments(e, moments[t])
            persistence += _total(products[: len(w)])
        failed[t] = bad
    return failed, persistence


@numba.njit(cache=True, nogil=True, fastmath={"reassoc"})
def _total(values: np.ndarray) -> float:
    total = np.float32(0)
    for i in range(len(values)):
        total += values[i]
    return float(total)


@helper
def _move(
    w: np.float32,
    x: np.ndarray,
    e: np.ndarray,
    alpha: np.float32,
    i: int,
    by: np.float32,
    shared: bool,
) -> np.float32:
    """Add `by` to element i of x or of e, and return what its weight `w` becomes."""
    written = w - (x[i] + alpha * e[i])  # By the user, through an alias. Nearly always zero.
    if shared:
        x[i] += by
    else:
        e[i] += by
    return (x[i] + alpha * e[i]) + written


@kernel
def _add_entries(
    state: _State,
    tensor: np.ndarray,
    start: np.ndarray,
    index: np.ndarray,
    value: np.ndarray,
    scale: np.float32,
    shared: bool,
) -> None:
    starts = state[1]
    for r in range(len(tensor)):
        layout, size = state[0][tensor[r]], starts[tensor[r] + 1] - starts[tensor[r]]
        w, (x, e, alpha) = whole(layout, size), _part(state, tensor[r], 0, size)
        for j in range(start[r], start[r + 1]):
            soon = index[min(j + 16, start[r + 1] - 1)]  # Each entry misses the cache three times.
            prefetch(w, place(layout, soon))
            prefetch(x, soon)
            prefetch(e, soon)
            at = np.uint32(place(layout, index[j]))
            w[at] = _move(w[at], x, e, alpha, np.uint32(index[j]), scale * value[j], shared)


@kernel
def _add_dense(
    state: _State,
    tensor: np.ndarray,
    lo: np.ndarray,
    hi: np.ndarray,
    values: np.ndarray,
    scale: np.float32,
    shared: bool,
) -> None:
    scratch = np.empty(CHUNK, np.float32)
    for b in range(len(tensor)):
        for first in range(lo[b], hi[b], CHUNK):
            layout, end = state[0][tensor[b]], min(first + CHUNK, hi[b])
            w, (x, e, alpha) = (
                load(layout, first, end, scratch),
                _part(state, tensor[b], first, end),
            )
            for i in range(len(w)):
                w[i] = _move(w[i], x, e, alpha, i, scale * values[i], shared)
            store(layout, first, w)
            values = values[len(w) :]


@kernel
def _drain(
    state: _State, tensor: np.ndarray, lo: np.ndarray, hi: np.ndarray, out: np.ndarray
) -> None:
    scratch = np.empty(CHUNK, np.float32)
    for b in range(len(tensor)):
        for first in range(lo[b], hi[b], CHUNK):
            layout, end = state[0][tensor[b]], min(first + CHUNK, hi[b])
            w, (x, e, _) = load(layout, first, end, scratch), _part(state, tensor[b], first, end)
            for i in range(len(w)):
                out[i], e[i], w[i] = e[i], 0.0, x[i]
            store(layout, first, w)
            out = out[len(w) :]
