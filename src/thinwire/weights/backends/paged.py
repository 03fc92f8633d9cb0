"""The dense passes in torch operations, for weights of one type on any one device, in any layout.

The work goes page by page, so the number of operations does not depend on the number of tensors,
and no temporary is larger than a page. A page's results are computed aside, and then stored by one
call, so that an exception never leaves e changed and w not.
"""

import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch.nn.functional import hardshrink

from thinwire.compress.entries import Blocks, Entries, Update, starts_of
from thinwire.weights.backends.candidates import DeviceResidual, Found, Query
from thinwire.weights.backends.pages import Page, Pages
from thinwire.weights.backends.passes import (
    GAIN,
    KEEP,
    LARGEST,
    LEAD,
    LEAST_EDIT,
    MIX,
    PULL,
    Backend,
    Write,
    grouped,
    shaped_like,
    total_by_tensor,
)


def page_size(weights: int, on_host: bool) -> int:
    """On a device, a small model's time goes into launches, and a large one is short of memory."""
    if on_host:
        return 1 << 18
    return 1 << 22 if weights < 1 << 25 else weights // 24 + 1


class TorchPasses(Backend):
    """`Passes` in torch operations."""

    def __init__(self, weights: Sequence[torch.Tensor], page: int | None = None) -> None:
        super().__init__(len(weights))
        self.on_host, size = weights[0].is_cpu, sum(w.numel() for w in weights)
        self._layout = layout = Pages(weights, page or page_size(size, self.on_host))
        wide = torch.promote_types(weights[0].dtype, torch.float32)
        self._x, self._e, self._lead = (
            weights[0].new_zeros(len(layout.owners), layout.width, dtype=dtype)
            for dtype in (wide, wide, torch.bfloat16)
        )
        self.x, self.e, self.lead = (
            shaped_like(rows.view(-1), layout.starts, weights)
            for rows in (self._x, self._e, self._lead)
        )
        self.residual = DeviceResidual(layout.sizes, weakref.proxy(self))

    def dense_dtype(self, blocks: Blocks) -> type[np.floating]:
        return np.float64 if self._x.dtype == torch.float64 else np.float32

    def rebind(self, t: int, weight: torch.Tensor) -> None:
        self._layout.rebind(t, weight)

    def _up(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._x.device)

    def _by_row(self, column: np.ndarray) -> torch.Tensor:
        """A value for each tensor, as a column with one for each row."""
        return self._up(column[self._layout.owners, None])

    def _wait_for_queue(self) -> None:
        if not self.on_host:
            began = time.perf_counter()
            self._x[:1, :1].cpu()
            self.queued_seconds += time.perf_counter() - began

    def _totals(self, parts: torch.Tensor, dtype: type = np.float64) -> np.ndarray:
        return total_by_tensor(parts.cpu().numpy().T, self._layout.first_rows, dtype)

    def _view(self, page: Page, alpha: torch.Tensor, e: torch.Tensor | None = None) -> torch.Tensor:
        e = self._e[page.rows] if e is None else e
        return torch.addcmul(self._x[page.rows], e, alpha[page.rows]).to(page.scratch.dtype)

    def edited(self) -> np.ndarray:
        self._wait_for_queue()
        alpha = self._by_row(self.alpha)
        worst = self._x.new_zeros(len(self._x))
        for page in self._layout.pages:
            worst[page.rows] = page.load().sub_(self._view(page, alpha)).abs_().amax(1)
        return self._totals(~(worst < LEAST_EDIT)) > 0

    def show(self, tensors: Sequence[int]) -> None:
        wanted = np.isin(np.arange(len(self.x)), tensors)
        alpha, shown = self._by_row(self.alpha), self._by_row(wanted)
        for page in self._layout.holding(wanted):
            w = page.load()
            torch.where(shown[page.rows], self._view(page, alpha), w, out=w)
            torch.foreach.copy_(page.pieces, page.slots)

    def checksums(self) -> np.ndarray:
        layout, words = self._layout, self._x.element_size() // 4
        before = np.arange(len(layout.owners)) - layout.first_rows[layout.owners]
        rows = self._up((2 * words * layout.width * before * MIX).astype(np.int32)[:, None])
        columns = self._up(((2 * np.arange(words * layout.width) + 1) * MIX).astype(np.int32))
        sums = rows.new_zeros(len(rows))
        for page in layout.pages:
            v = _flushed(self._x[page.rows]).view(torch.int32).mul_(rows[page.rows] + columns)
            v.bitwise_xor_(v >> 15).mul_(MIX).bitwise_xor_(v >> 13)
            sums[page.rows] = v.sum(1, dtype=torch.int32)
        return self._totals(sums, np.int64).astype(np.uint32)

    def accumulate(self, coefficients: np.ndarray) -> np.ndarray:
        self._wait_for_queue()
        self.residual.forget()
        table = np.column_stack([coefficients, self.alpha]).astype(np.float32)
        by_row, parts = self._by_row(table), self._x.new_zeros(4, len(self._x))
        finite = self._x.new_ones(len(self._x), dtype=torch.bool)
        # Most steps have no gain, and then two operations a page can go.
        scaled = bool((table[:, GAIN] != 1).any() or table[:, PULL].any())
        for page in self._layout.pages:
            self._accumulate(page, by_row, scaled, parts[:, page.rows], finite[page.rows])
        parts[3] = ~finite
        totals = self._totals(_in_range(parts))
        self.residual.moments[:], self.persistence = totals[:, :2], float(totals[:, 2].sum())
        return totals[:, 3] > 0

    def _accumulate(
        self, page: Page, table: torch.Tensor, scaled: bool, parts: torch.Tensor, fine: torch.Tensor
    ) -> None:
        alpha, row = table[..., -1], table[page.rows]
        e, lead = self._e[page.rows], self._lead[page.rows]
        spare = self._view(page, alpha).to(e.dtype)
        u = page.load() - spare
        if scaled:
            u.mul_(row[..., GAIN]).add_(spare.mul_(row[..., PULL]))
        finite = torch.abs(u, out=spare) < LARGEST
        torch.all(finite, 1, out=fine)
        u.masked_fill_(finite.logical_not_(), 0.0)
        torch.sum(torch.mul(u, lead, out=spare), 1, out=parts[2])
        # `keep` is 0 or 1, so it makes no difference whether a device fuses this product.
        torch.mul(u, row[..., LEAD], out=spare).addcmul_(lead, row[..., KEEP])
        new = spare.float().view(torch.bfloat16)[:, 1::2].clone()  # Each float's upper half.
        error = u.add_(spare.copy_(new).sub_(lead)).add_(e)
        _measure(error, parts, spare)
        torch.addcmul(self._x[page.rows], error, alpha[page.rows], out=page.scratch)
        torch.foreach.copy_([e, lead, *page.pieces], [error, new, *page.slots])

    def moments_of(self, wanted: np.ndarray) -> np.ndarray:
        self._wait_for_queue()
        parts = self._x.new_zeros(2, len(self._x))
        for page in self._layout.holding(wanted):
            _measure(self._e[page.rows], parts[:, page.rows], None)
        return self._totals(_in_range(parts))

    def fetch(self, query: Query) -> Found | None:
        layout, floors = self._layout, self._by_row(query.floors)
        count = np.zeros(len(self.x), np.int64)
        index, value = [np.zeros(0, np.int32)], [np.zeros(0, np.float32)]
        for page in layout.holding(np.isfinite(query.floors)):
            e = self._e[page.rows].float()
            inside = (e.abs() >= floors[page.rows]).view(-1).nonzero()[:, 0]
            values = e.view(-1)[inside].cpu().numpy()
            places = inside.cpu().numpy() + page.rows.start * layout.width
            start = np.searchsorted(places, layout.starts)
            places -= np.repeat(layout.starts[:-1], np.diff(start))
            runs = np.arange(len(count)), start[:-1], np.diff(start)
            entries = Found(*runs, places.astype(np.int32), values).above(
                query.floors, query.dither
            )
            count += entries.counts
            if count.sum() > query.room:
                return None
            index.append(entries.index.copy())
            value.append(entries.value.copy())
        runs = np.arange(len(count)), starts_of(count)[:-1], count
        return Found(*runs, np.concatenate(index), np.concatenate(value))

    def read(self, positions: np.ndarray) -> np.ndarray:
        places = self._up(self.residual.padded(positions, self._layout.starts))
        return self._e.view(-1)[places].float().cpu().numpy()

    def add(
        self, updates: Iterable[tuple[Update, float]], blocks: Blocks, shared: bool
    ) -> Iterator[Write]:
        if not shared:
            self.residual.forget()
        for sparse, dense in grouped(updates):
            if any(len(entries.index) for entries, _ in sparse):
                yield from self._add_entries(sparse, shared)
            if dense:
                alpha = self._by_row(self.alpha)
                for page, stretches in self._layout.overlaps(blocks):
                    yield self._add_dense(page, stretches, dense, alpha, shared)

    def _add_entries(self, updates: list[tuple[Entries, float]], shared: bool) -> Iterator[Write]:
        """The host does the sums, so that the device's work is the same for any number of ranks."""
        layout, target = self._layout, self._x if shared else self._e
        each = [entries.positions(layout.starts) for entries, _ in updates]
        places, slots = np.unique(np.concatenate(each), return_inverse=True)
        where = self._up(places)
        x, e = torch.stack([self._x.view(-1)[where], self._e.view(-1)[where]]).cpu()
        alpha = torch.from_numpy(self.alpha[layout.owners[places // layout.width]])
        dtype, new = layout.pages[0].scratch.dtype, x if shared else e
        before = (x + alpha * e).to(dtype).to(x.dtype)
        own = torch.from_numpy(slots).split([len(positions) for positions in each])
        for (entries, scale), slot in zip(updates, own, strict=True):
            new[slot] = _moved(new[slot], torch.from_numpy(entries.value), scale, shared)
        after = (x + alpha * e).to(dtype).to(x.dtype)

        size, seen = layout.height * layout.width, (before != after).numpy()
        edges = np.arange(len(layout.pages) + 1) * size
        cuts, seen_cuts = np.searchsorted(places, edges), np.searchsorted(places[seen], edges)
        where, seen_at = self._up(places % size), self._up(places[seen] % size)
        new, before, after = (
            self._up(a) for a in (new.numpy(), *(v.numpy()[seen] for v in (before, after)))
        )
        for p in np.flatnonzero(np.diff(cuts)).tolist():
            page, mine, shown = (
                layout.pages[p],
                slice(*cuts[p : p + 2]),
                slice(*seen_cuts[p : p + 2]),
            )
            old, w = target[page.rows].view(-1), page.load().view(-1)
            w[seen_at[shown]] = (w[seen_at[shown]] - before[shown]).add_(after[shown]).to(dtype)
            changed = old.index_put((where[mine],), new[mine])
            yield partial(torch.foreach.copy_, [old, *page.pieces], [changed, *page.slots])

    def _add_dense(
        self,
        page: Page,
        stretches: list[tuple[slice, slice]],
        updates: list[tuple[np.ndarray, float]],
        alpha: torch.Tensor,
        shared: bool,
    ) -> Write:
        new = old = (self._x if shared else self._e)[page.rows]
        for values, scale in updates:
            spread = old.new_zeros(old.numel(), device="cpu").numpy()
            for inside, outside in stretches:
                spread[inside] = values[outside]
            new = _moved(new, self._up(spread).view(old.shape), scale, shared)
        before, w = self._view(page, alpha), page.load()
        if shared:
            after = torch.addcmul(new, self._e[page.rows], alpha[page.rows]).to(w.dtype)
        else:
            after = self._view(page, alpha, new)
        followed = w.to(old.dtype, copy=True).sub_(before).add_(after).to(w.dtype)
        torch.where(after == before, w, followed, out=w)
        return partial(torch.foreach.copy_, [old, *page.pieces], [new, *page.slots])

    def drain(self, blocks: Blocks, out: np.ndarray) -> Iterator[Write]:
        self.residual.forget(for_good=True)
        alpha = self._by_row(self.alpha)
        for page, stretches in self._layout.overlaps(blocks):
            e, message = self._e[page.rows].view(-1).cpu(), torch.from_numpy(out)
            parts = [message[outside] for _, outside in stretches]
            yield partial(torch.foreach.copy_, parts, [e[inside] for inside, _ in stretches])
            yield self._add_dense(page, stretches, [(out, -1.0)], alpha, shared=False)


def _flushed(values: torch.Tensor) -> torch.Tensor:
    return hardshrink(values, torch.finfo(values.dtype).tiny)


def _moved(old: torch.Tensor, values: torch.Tensor, scale: float, shared: bool) -> torch.Tensor:
    values = values.to(old.dtype)
    if not shared:
        return (values * scale).add_(old)
    by = _flushed(_flushed(values).mul_(scale))
    return torch.where(by == 0, old, _flushed(by.add(_flushed(old))))


def _measure(e: torch.Tensor, parts: torch.Tensor, spare: torch.Tensor | None) -> None:
    torch.sum(e, 1, out=parts[0])
    torch.sum(torch.mul(e, e, out=spare), 1, out=parts[1])


def _in_range(sums: torch.Tensor) -> torch.Tensor:
    """A row's sum of squares can overflow in float32."""
    return sums.nan_to_num_()
