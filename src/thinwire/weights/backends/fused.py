"""The dense passes fused in Numba, for weights of one type on the CPU, contiguous or channels-last.

One call covers all tensors, through a table of their addresses and layouts. Threads share out
whole chunks, and sums are taken chunk by chunk, so no result depends on the number of threads.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numba
import numpy as np
import torch

from thinwire.compress.entries import Blocks, Entries, Update, starts_of
from thinwire.compress.native import helper, kernel, prefetch
from thinwire.compress.residual import CHUNK, HostResidual, add_moments
from thinwire.weights.backends.intrinsics import (
    in_parallel,
    loose_sum,
    narrow,
    on_stack,
    stored_as,
    task,
    thread_pool,
    widen,
)
from thinwire.weights.backends.layout import layout_of, load, place, store, whole
from thinwire.weights.backends.passes import (
    GAIN,
    KEEP,
    LARGEST,
    LEAD,
    LEAST_EDIT,
    MIX,
    PULL,
    TINY,
    Backend,
    Write,
    shaped_like,
)

_CHUNKS, _ENTRIES = 32, 8192  # Less work than this is not worth another thread.
_EDITED, _SHOW, _CHECKSUM = range(3)
_TO_X, _TO_E, _DRAIN = range(3)


class _State(NamedTuple):
    pool: int
    like: np.ndarray  # Empty, in the type of the weights.
    layouts: np.ndarray
    starts: np.ndarray
    alpha: np.ndarray
    x: np.ndarray
    e: np.ndarray


class FusedPasses(Backend):
    """`Passes` in Numba."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        super().__init__(len(weights))
        self._weights = list(weights)  # Keeps the addresses alive.
        self.residual = HostResidual([w.numel() for w in weights])
        starts, e = self.residual.starts, self.residual.values
        x, self._lead = np.zeros(len(e), np.float32), np.zeros(len(e), np.uint16)
        self.x, self.e = (shaped_like(torch.from_numpy(flat), starts, weights) for flat in (x, e))
        self.lead = shaped_like(torch.from_numpy(self._lead).view(torch.bfloat16), starts, weights)
        like = np.zeros(0, stored_as(weights[0].dtype))
        layouts = np.array([layout_of(w) for w in weights], np.int64)
        self._state = _State(thread_pool(), like, layouts, starts, self.alpha, x, e)
        self._chunks = starts_of(-(-self.residual.sizes // CHUNK))

    @staticmethod
    def takes(weight: torch.Tensor) -> bool:
        return bool(weight.is_cpu and stored_as(weight.dtype) and layout_of(weight))

    def rebind(self, t: int, weight: torch.Tensor) -> None:
        self._state.layouts[t], self._weights[t] = layout_of(weight), weight

    def _visit(self, purpose: int, chunks: np.ndarray) -> np.ndarray:
        parts, totals = np.zeros(chunks[-1], np.uint32), np.zeros(len(self.x), np.uint32)
        _visit(self._state, chunks, purpose, parts, totals)
        return totals

    def edited(self) -> np.ndarray:
        return self._visit(_EDITED, self._chunks) > 0

    def checksums(self) -> np.ndarray:
        return self._visit(_CHECKSUM, self._chunks)

    def show(self, tensors: Sequence[int]) -> None:
        counts, wanted = np.zeros(len(self.x), np.int64), np.array(tensors, np.int64)
        counts[wanted] = self._chunks[wanted + 1] - self._chunks[wanted]
        self._visit(_SHOW, starts_of(counts))

    def accumulate(self, coefficients: np.ndarray) -> np.ndarray:
        parts, failed = np.zeros((self._chunks[-1], 4)), np.zeros(len(self.x), bool)
        job = self._state, self._chunks, self._lead, np.ascontiguousarray(coefficients, np.float32)
        self.persistence = _accumulate(*job, parts, self.residual.moments, failed)
        return failed

    def add(
        self, updates: Iterable[tuple[Update, float]], blocks: Blocks, shared: bool
    ) -> Iterator[Write]:
        target = _TO_X if shared else _TO_E
        for update, scale in updates:
            if isinstance(update, Entries):
                arrays = update.tensor, update.start, update.index, update.value
                yield partial(_add_entries, self._state, *arrays, np.float32(scale), target)
            else:
                yield self._dense(blocks, update.astype(np.float32, copy=False), scale, target)

    def drain(self, blocks: Blocks, out: np.ndarray) -> Iterator[Write]:
        yield self._dense(blocks, out, -1.0, _DRAIN)

    def _dense(self, blocks: Blocks, values: np.ndarray, scale: float, target: int) -> Write:
        arrays = blocks.tensor, starts_of(blocks.hi - blocks.lo), blocks.lo, values
        return partial(_add_dense, self._state, *arrays, np.float32(scale), target)


@helper
def _part(state: _State, t: int, lo: int, hi: int) -> tuple[np.ndarray, np.ndarray, np.float32]:
    """x and e for elements `lo` to `hi` of tensor t, and its α."""
    at = state.starts[t]
    return state.x[at + lo : at + hi], state.e[at + lo : at + hi], state.alpha[t]


@helper
def _chunk(state: _State, chunks: np.ndarray, c: int, t: int) -> tuple[int, int, int]:
    """The tensor of chunk c, which is t or a later one, and its elements there."""
    while chunks[t + 1] <= c:
        t += 1
    lo = (c - chunks[t]) * CHUNK
    return t, lo, min(lo + CHUNK, state.starts[t + 1] - state.starts[t])


@helper
def _flushed(value: np.float32) -> np.float32:
    return np.float32(0) if abs(value) <= np.float32(TINY) else value


@task
def _visit_chunks(first: int, end: int, job: tuple) -> None:
    state, chunks, purpose, parts = job
    scratch, t = numba.carray(on_stack(state.like), CHUNK), np.int64(0)
    for c in range(first, end):
        t, lo, hi = _chunk(state, chunks, c, t)
        x, e, alpha = _part(state, t, lo, hi)
        if purpose == _CHECKSUM:
            total = np.int32(0)
            for i in range(len(x)):
                v = np.int32(np.float32(_flushed(x[i])).view(np.int32) * (2 * (lo + i) + 1) * MIX)
                v = np.int32((v ^ v >> 15) * MIX)
                total = np.int32(total + (v ^ v >> 13))
            parts[c] = total
            continue
        w, differs = load(state.layouts[t], lo, hi, scratch), False
        if purpose == _SHOW:
            for i in range(len(w)):
                w[i] = narrow(x[i] + alpha * e[i], w[i])
            store(state.layouts[t], lo, w)
            continue
        for i in range(len(w)):
            view = widen(narrow(x[i] + alpha * e[i], w[i]))
            differs |= not abs(widen(w[i]) - view) < np.float32(LEAST_EDIT)
        parts[c] = differs


@kernel
def _visit(
    state: _State, chunks: np.ndarray, purpose: int, parts: np.ndarray, totals: np.ndarray
) -> None:
    in_parallel(state.pool, _visit_chunks, len(parts), _CHUNKS, (state, chunks, purpose, parts))
    for t in range(len(totals)):
        for c in range(chunks[t], chunks[t + 1]):
            totals[t] += parts[c]


@task
def _accumulate_chunks(first: int, end: int, job: tuple) -> None:
    state, chunks, leads, coefficients, parts = job
    scratch, t = numba.carray(on_stack(state.like), CHUNK), np.int64(0)
    for c in range(first, end):
        t, lo, hi = _chunk(state, chunks, c, t)
        row, products, good = coefficients[t], np.float32(0), np.int32(0)
        gain, pull, keep, lead = row[GAIN], row[PULL], row[KEEP], row[LEAD]
        w, (x, e, alpha) = load(state.layouts[t], lo, hi, scratch), _part(state, t, lo, hi)
        ahead = leads[state.starts[t] + lo : state.starts[t] + hi]
        for i in range(len(w)):
            old, view = widen(ahead[i]), widen(narrow(x[i] + alpha * e[i], w[i]))
            u = gain * (widen(w[i]) - view) + pull * view
            finite = abs(u) < np.float32(LARGEST)
            good = np.int32(good + finite)
            u = u if finite else np.float32(0)
            kept = np.uint16(np.float32(keep * old + lead * u).view(np.uint32) >> 16)
            error = e[i] + (u + (widen(kept) - old))
            products, ahead[i], e[i] = loose_sum(products, u * old), kept, error
        # Apart, as with 16 bits one loop's chain of dependent operations would stall the CPU.
        for i in range(len(w)):
            w[i] = narrow(x[i] + alpha * e[i], w[i])
        store(state.layouts[t], lo, w)
        add_moments(e, parts[c])
        parts[c, 2], parts[c, 3] = products, len(w) - good


@kernel
def _accumulate(
    state: _State,
    chunks: np.ndarray,
    leads: np.ndarray,
    coefficients: np.ndarray,
    parts: np.ndarray,
    moments: np.ndarray,
    failed: np.ndarray,
) -> float:
    job, persistence = (state, chunks, leads, coefficients, parts), 0.0
    in_parallel(state.pool, _accumulate_chunks, len(parts), _CHUNKS, job)
    for t in range(len(failed)):
        moments[t, 0] = moments[t, 1] = 0.0
        for c in range(chunks[t], chunks[t + 1]):
            moments[t, 0] += parts[c, 0]
            moments[t, 1] += parts[c, 1]
            persistence += parts[c, 2]
            failed[t] |= parts[c, 3] > 0
    return persistence


@helper
def _moved(x: np.float32, value: np.float32, scale: np.float32) -> np.float32:
    by = _flushed(scale * _flushed(value))
    return x if by == 0 else _flushed(_flushed(x) + by)


@helper
def _followed(w: np.float32, before: np.float32, after: np.float32) -> np.float32:
    """What a stored weight becomes as its view moves. The user may have written to it."""
    before, after = widen(narrow(before, w)), widen(narrow(after, w))
    return w if after == before else narrow(after + (widen(w) - before), w)


@task
def _add_some_entries(first: int, end: int, job: tuple) -> None:
    state, tensor, start, index, value, scale, target = job
    for r in range(len(tensor)):
        t, last = tensor[r], min(start[r + 1], end)
        layout, size = state.layouts[t], state.starts[t + 1] - state.starts[t]
        w, (x, e, alpha) = whole(layout, size, state.like), _part(state, t, np.int64(0), size)
        for j in range(max(start[r], first), last):
            soon = index[min(j + 16, last - 1)]  # Each entry misses the cache three times.
            prefetch(w, place(layout, soon))
            prefetch(x, soon)
            prefetch(e, soon)
            i, at = np.uint32(index[j]), np.uint32(place(layout, index[j]))
            before = x[i] + alpha * e[i]
            if target == _TO_X:
                x[i] = _moved(x[i], value[j], scale)
            else:
                e[i] += scale * value[j]
            w[at] = _followed(w[at], before, x[i] + alpha * e[i])


@kernel
def _add_entries(
    state: _State,
    tensor: np.ndarray,
    start: np.ndarray,
    index: np.ndarray,
    value: np.ndarray,
    scale: np.float32,
    target: int,
) -> None:
    job = state, tensor, start, index, value, scale, target
    in_parallel(state.pool, _add_some_entries, len(index), _ENTRIES, job)


@task
def _add_some_values(first: int, end: int, job: tuple) -> None:
    state, tensor, start, begins, values, scale, target = job
    scratch = numba.carray(on_stack(state.like), CHUNK)
    for b in range(len(tensor)):
        layout, last = state.layouts[tensor[b]], min(start[b + 1], end)
        for at in range(max(start[b], first), last, CHUNK):
            value, lo = values[at : min(at + CHUNK, last)], begins[b] + at - start[b]
            w = load(layout, lo, lo + len(value), scratch)
            x, e, alpha = _part(state, tensor[b], lo, lo + len(value))
            if target == _TO_X:
                for i in range(len(w)):
                    old, own, new = x[i], alpha * e[i], _moved(x[i], value[i], scale)
                    x[i], w[i] = new, _followed(w[i], old + own, new + own)
            else:
                for i in range(len(w) if target == _DRAIN else 0):
                    value[i] = e[i]
                for i in range(len(w)):
                    shared, old, new = x[i], e[i], e[i] + scale * value[i]
                    before, after = shared + alpha * old, shared + alpha * new
                    e[i], w[i] = new, _followed(w[i], before, after)
            store(layout, lo, w)


@kernel
def _add_dense(
    state: _State,
    tensor: np.ndarray,
    start: np.ndarray,
    begins: np.ndarray,
    values: np.ndarray,
    scale: np.float32,
    target: int,
) -> None:
    job = state, tensor, start, begins, values, scale, target
    in_parallel(state.pool, _add_some_values, start[-1], _CHUNKS * CHUNK, job)
