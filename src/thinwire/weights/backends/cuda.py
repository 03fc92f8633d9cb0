"""The dense passes on a CUDA GPU, for float32, bf16 and fp16 weights in any mix.

A pass is one copy to the device, one launch, and at most one copy back, however many tensors and
updates it covers. `accumulate` brings back the candidates that the round's search will need.
"""

import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from thinwire.compress.entries import Blocks, Entries, Update, starts_of
from thinwire.weights.backends import kernels
from thinwire.weights.backends.candidates import DeviceResidual, Found, Query
from thinwire.weights.backends.layout import layout_of
from thinwire.weights.backends.passes import (
    Backend,
    Write,
    grouped,
    shaped_like,
    total_by_tensor,
)
from thinwire.weights.backends.staging import Staging, carved

BATCH = 1 << 22  # Values of a lossless update that are on the device at a time.
_KINDS = {
    torch.float32: kernels.FLOAT32.value,
    torch.bfloat16: kernels.BFLOAT16.value,
    torch.float16: kernels.FLOAT16.value,
}
_NO_INDEX, _NO_VALUES = np.zeros(0, np.int32), np.zeros(0, np.float32)


@dataclass(frozen=True)
class _Grid:
    """Tensors cut into parts, one for each program of a launch."""

    starts: np.ndarray  # Each tensor's first part.
    tensor: np.ndarray
    parts: torch.Tensor

    @classmethod
    def of(cls, sizes: np.ndarray, length: int, device: torch.device) -> _Grid:
        starts = starts_of(-(-sizes // length))
        tensor = np.repeat(np.arange(len(sizes)), np.diff(starts))
        rows = np.column_stack([tensor, (np.arange(len(tensor)) - starts[tensor]) * length])
        return cls(starts, tensor, torch.from_numpy(rows.astype(np.int32)).to(device))


class _State:
    """What the kernels work on."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self.weights, device = list(weights), weights[0].device  # Keeps the addresses alive.
        self.sizes = sizes = np.array([w.numel() for w in weights], np.int64)
        self.starts = starts_of(sizes + -sizes % 32)  # So that a warp's loads are aligned.
        layouts, kinds = [layout_of(w) for w in weights], [_KINDS[w.dtype] for w in weights]
        self.table = np.column_stack([np.array(layouts, np.int64), kinds, sizes, self.starts[:-1]])
        self.x, self.e, self.lead = (
            torch.zeros(int(self.starts[-1]), dtype=dtype, device=device)
            for dtype in (torch.float32, torch.float32, torch.bfloat16)
        )
        self.tiles = _Grid.of(sizes, kernels.TILE.value, device)
        self.segments = _Grid.of(sizes, kernels.SEGMENT.value, device)
        self.stamps = torch.zeros(len(self.segments.tensor), dtype=torch.int64, device=device)
        self.adds = np.ones(1, np.int64)


class TritonPasses(Backend):
    """`Passes` in Triton."""

    on_host = False

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        super().__init__(len(weights))
        self._state = state = _State(weights)
        self._staging = Staging(weights[0].device)
        self.x, self.e, self.lead = (
            shaped_like(flat, state.starts, weights) for flat in (state.x, state.e, state.lead)
        )
        self.residual = DeviceResidual(state.sizes, weakref.proxy(self))

    @staticmethod
    def takes(weight: torch.Tensor) -> bool:
        return weight.dtype in _KINDS and layout_of(weight) is not None

    def rebind(self, t: int, weight: torch.Tensor) -> None:
        self._state.table[t, :3], self._state.weights[t] = layout_of(weight), weight

    def _tables(self, wanted: Any = True, coefficients: Any = 0, floors: Any = np.inf) -> list:
        """`table` and `knobs`. A tensor that is not wanted seems to be empty."""
        table = self._state.table.copy()
        table[:, kernels.SIZE.value] *= wanted
        knobs = np.empty((len(table), kernels.KNOBS.value), np.float32)
        knobs[:, :-2], knobs[:, -2], knobs[:, -1] = coefficients, self.alpha, floors
        return [table, knobs]

    def _launch(self, kernel: Any, grid: _Grid, tables: Sequence[torch.Tensor], *more: Any) -> None:
        state = self._state
        self._staging.launch(kernel, len(grid.tensor), grid.parts, *tables, state.x, state.e, *more)

    def _download(self, tensor: torch.Tensor) -> np.ndarray:
        data = self._staging.download(tensor)
        self.queued_seconds = self._staging.queued_seconds
        return data

    def _visit(self, purpose: int, wanted: Any = True) -> torch.Tensor:
        tiles, tables = self._state.tiles, self._staging.upload(*self._tables(wanted))
        results = tiles.parts.new_empty(len(tiles.tensor))
        self._launch(kernels.visit, tiles, tables, results, purpose)
        return results

    def _totals(self, purpose: int) -> np.ndarray:
        results = self._download(self._visit(purpose)).view(np.uint32)
        return total_by_tensor(results, self._state.tiles.starts, np.uint32)

    def edited(self) -> np.ndarray:
        return self._totals(kernels.EDITED.value) > 0

    def checksums(self) -> np.ndarray:
        return self._totals(kernels.CHECKSUM.value)

    def show(self, tensors: Sequence[int]) -> None:
        self._visit(kernels.SHOW.value, np.isin(np.arange(len(self.x)), tensors))

    def _scan(
        self, wanted: Any, coefficients: np.ndarray | None, query: Query | None
    ) -> tuple[np.ndarray, Found]:
        """Each tensor's sums, and the entries that are asked for, unless they exceed the room."""
        query = query or Query(np.full(1, np.inf, np.float32), 0.0, 0)
        state, tiles, accumulate = self._state, self._state.tiles, coefficients is not None
        tables = self._tables(wanted, coefficients if accumulate else 0, query.floors)
        *tables, counter = self._staging.upload(*tables, np.zeros(1, np.int64))
        count = len(tiles.tensor)
        places, size = carved([16 * count, 8 * count, 4 * query.room, 4 * query.room])
        out = state.x.new_empty(size, dtype=torch.uint8)
        types = torch.float32, torch.int32, torch.int32, torch.float32
        results = (out[place].view(dtype) for place, dtype in zip(places, types, strict=True))
        options = state.lead.view(torch.int16), float(query.dither), query.room, counter
        self._launch(kernels.scan, tiles, tables, *options, *results, accumulate)

        data = self._download(out)
        sums, spans, index, value = (data[place] for place in places)
        sums = sums.view(np.float32).reshape(-1, 4)[:, : 4 if accumulate else 2]
        first, counts = np.array(spans.view(np.int32).reshape(-1, 2).T, np.int64, order="C")
        found = Found(tiles.tensor, first, counts, index.view(np.int32), value.view(np.float32))
        return total_by_tensor(np.nan_to_num(sums), tiles.starts), found

    def accumulate(self, coefficients: np.ndarray) -> np.ndarray:
        self.residual.forget()
        query = self.residual.forecast()
        totals, found = self._scan(True, coefficients, query)
        if query is not None:
            self.residual.offer(query, found if found.count.sum() <= query.room else None)
        self.residual.moments[:], self.persistence = totals[:, :2], float(totals[:, 2].sum())
        return totals[:, 3] > 0

    def moments_of(self, wanted: np.ndarray) -> np.ndarray:
        return self._scan(wanted, None, None)[0]

    def fetch(self, query: Query) -> Found | None:
        # The room that a search allows can be several times the model, so first try with less.
        room = min(query.room, max(int(self._state.starts[-1]) // 32, 1 << 16))
        while True:
            smaller = Query(query.floors, query.dither, room)
            found = self._scan(np.isfinite(query.floors), None, smaller)[1]
            if (count := int(found.count.sum())) > query.room:
                return None
            if count <= room:
                return found
            room = count

    def read(self, positions: np.ndarray) -> np.ndarray:
        (places,) = self._staging.upload(self.residual.padded(positions, self._state.starts))
        return self._download(self._state.e[places]).view(np.float32).copy()

    def add(
        self, updates: Iterable[tuple[Update, float]], blocks: Blocks, shared: bool
    ) -> Iterator[Write]:
        if not shared:
            self.residual.forget()
        purpose = (kernels.TO_X if shared else kernels.TO_E).value
        for sparse, dense in grouped(updates):
            if any(len(entries.index) for entries, _ in sparse):
                yield from self._add_entries(sparse, purpose)
            for values, scale in dense:
                for batch, span in blocks.batches(BATCH):
                    part = values[span].astype(np.float32, copy=False)
                    yield from self._once(*self._dense_runs(batch, scale, part), purpose)

    def drain(self, blocks: Blocks, out: np.ndarray) -> Iterator[Write]:
        self.residual.forget(for_good=True)
        for batch, span in blocks.batches(BATCH):
            arrays, key = self._dense_runs(batch, -1.0, _NO_VALUES)
            arrays[-1] = self._state.e.new_empty(batch.size)
            self._add(arrays, key, kernels.FROM_E.value)
            yield partial(np.copyto, out[span], self._download(arrays[-1]).view(np.float32))
            yield from self._once(arrays, key, kernels.TO_E.value)

    def _add_entries(self, updates: list[tuple[Entries, float]], purpose: int) -> Iterator[Write]:
        each = [entries for entries, _ in updates]
        tensor = np.concatenate([entries.tensor for entries in each])
        counts = np.concatenate([entries.counts for entries in each])
        at = starts_of(counts)[:-1]
        scales = np.repeat([scale for _, scale in updates], [len(e.tensor) for e in each])
        runs = tensor, np.column_stack([at, counts, at, 0 * at]), scales
        data = [entries.index for entries in each], [entries.value for entries in each]
        yield from self._once(*self._upload_runs(*runs, *data), purpose)

    def _dense_runs(self, blocks: Blocks, scale: float, values: np.ndarray) -> tuple[list, int]:
        counts, ones = blocks.hi - blocks.lo, np.ones(len(blocks), np.int64)
        runs = np.column_stack([starts_of(counts)[:-1], counts, -ones, blocks.lo])
        return self._upload_runs(blocks.tensor, runs, scale * ones, [_NO_INDEX], [values])

    def _upload_runs(
        self, tensor: np.ndarray, runs: np.ndarray, scales: np.ndarray, index: list, values: list
    ) -> tuple[list, int]:
        """The arrays that `kernels.add` takes, and a number that tells this work from other."""
        order = np.argsort(tensor, kind="stable")
        first_runs = np.searchsorted(tensor[order], np.arange(len(self.x) + 1))
        listed = first_runs, runs[order], scales[order].astype(np.float32)
        key = zlib.crc32(b"".join(array.tobytes() for array in listed))
        return self._staging.upload(*self._tables(), *listed, index, values), key

    def _once(self, arrays: list, key: int, purpose: int) -> Iterator[Write]:
        """Triton launches from Python, where an exception can hide that it did.

        So the first write takes a number, with which the second is safe to repeat.
        """
        yield partial(np.add, self._state.adds, 1, self._state.adds)
        yield partial(self._add, arrays, key, purpose)

    def _add(self, arrays: list, key: int, purpose: int) -> None:
        state = self._state
        stamp = int(state.adds[0]) << 32 | key ^ purpose
        self._launch(
            kernels.add, state.segments, arrays[:2], *arrays[2:], state.stamps, stamp, purpose
        )
