"""The passes over a model whose tensors need several back ends, so that each has its fastest."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from thinwire.compress.entries import Blocks, Entries, Update, starts_of
from thinwire.weights.backends.passes import Backend, Passes, Write, grouped

_BATCH = 1 << 20  # Values of a dense update that are converted or copied at a time.


@dataclass(frozen=True)
class Member:
    """A back end, and the model's number for each of its tensors, ascending."""

    passes: Passes
    tensors: np.ndarray


class CompositePasses(Backend):
    """`Passes` that hands each tensor to its member."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.residual = CompositeResidual(members)
        super().__init__(len(self.residual.sizes))
        self._members, self._owner, self._local = members, self.residual.owner, self.residual.local
        self.on_host = all(member.passes.on_host for member in members)
        homes = [(members[m].passes, t) for m, t in zip(self._owner, self._local, strict=True)]
        self.x, self.e, self.lead = (
            [getattr(passes, part)[t] for passes, t in homes] for part in ("x", "e", "lead")
        )

    def _ready(self) -> Sequence[Member]:
        for member in self._members:
            member.passes.alpha[:] = self.alpha[member.tensors]
        return self._members

    def _each(self, work: Callable[[Member], np.ndarray], dtype: type) -> np.ndarray:
        results: np.ndarray = np.zeros(len(self.x), dtype)
        for member in self._ready():
            results[member.tensors] = work(member)
        self.queued_seconds = sum(member.passes.queued_seconds for member in self._members)
        return results

    def dense_dtype(self, blocks: Blocks) -> type[np.floating]:
        present = (self._members[m].passes for m in np.unique(self._owner[blocks.tensor]))
        return np.result_type(np.float32, *(p.dense_dtype(blocks) for p in present)).type

    def rebind(self, t: int, weight: torch.Tensor) -> None:
        self._members[self._owner[t]].passes.rebind(self._local[t], weight)

    def checksums(self) -> np.ndarray:
        return self._each(lambda member: member.passes.checksums(), np.uint32)

    def edited(self) -> np.ndarray:
        return self._each(lambda member: member.passes.edited(), bool)

    def show(self, tensors: Sequence[int]) -> None:
        for member in self._ready():
            if own := np.flatnonzero(np.isin(member.tensors, tensors)).tolist():
                member.passes.show(own)

    def accumulate(self, coefficients: np.ndarray) -> np.ndarray:
        failed = self._each(lambda m: m.passes.accumulate(coefficients[m.tensors]), bool)
        for member in self._members:
            self.residual.moments[member.tensors] = member.passes.residual.moments
        self.persistence = sum(member.passes.persistence for member in self._members)
        return failed

    def add(
        self, updates: Iterable[tuple[Update, float]], blocks: Blocks, shared: bool
    ) -> Iterator[Write]:
        groups = grouped(updates)
        for m, member in enumerate(self._ready()):
            for sparse, dense in groups:
                own = [(self._entries(m, entries), scale) for entries, scale in sparse]
                yield from member.passes.add(own, blocks, shared)
                for update, scale in dense:
                    for part, values in self._values(m, blocks, update):
                        yield from member.passes.add([(values, scale)], part, shared)

    def _entries(self, m: int, entries: Entries) -> Entries:
        own = entries[self._owner[entries.tensor] == m]
        return replace(own, tensor=self._local[own.tensor])

    def _values(
        self, m: int, blocks: Blocks, values: np.ndarray
    ) -> Iterator[tuple[Blocks, np.ndarray]]:
        """Member m's blocks in its own numbers, and their values, a bounded batch at a time."""
        for batch, span in blocks.batches(_BATCH):
            mine, part = self._owner[batch.tensor] == m, values[span]
            if mine.any():
                own = replace(batch, tensor=self._local[batch.tensor])[mine]
                yield own, part if mine.all() else part[np.repeat(mine, batch.hi - batch.lo)]

    def drain(self, blocks: Blocks, out: np.ndarray) -> Iterator[Write]:
        ranges = np.column_stack([blocks.tensor, blocks.lo, blocks.hi]).tolist()
        if errors := [self.e[t].view(-1)[lo:hi] for t, lo, hi in ranges]:
            parts = torch.from_numpy(out).split([len(e) for e in errors])
            yield partial(torch.foreach.copy_, parts, errors)
            yield from self.add([(out, -1.0)], blocks, shared=False)


class CompositeResidual:
    """The members' residuals as one `Residual`. Tensor t is `local[t]` of member `owner[t]`."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members, count = members, sum(len(member.tensors) for member in members)
        self.sizes, self.owner, self.local = np.zeros((3, count), np.int64)
        self.moments = np.zeros((count, 2))
        for m, member in enumerate(members):
            self.sizes[member.tensors], self.owner[member.tensors] = member.passes.residual.sizes, m
            self.local[member.tensors] = np.arange(len(member.tensors))

    def measure(self, tensors: Sequence[int] | None = None) -> None:
        wanted = np.arange(len(self.sizes)) if tensors is None else np.array(tensors, np.int64)
        for m, member in enumerate(self._members):
            if len(own := wanted[self.owner[wanted] == m]):
                member.passes.residual.measure(self.local[own].tolist())
                self.moments[own] = member.passes.residual.moments[self.local[own]]

    def gather(self, floors: np.ndarray, limit: int, dither: float) -> Entries | None:
        found, counts = [], np.zeros(len(self.sizes), np.int64)
        for member in self._members:
            entries = member.passes.residual.gather(floors[member.tensors], limit, dither)
            if entries is None:
                return None
            found.append(entries)
            counts[member.tensors], limit = entries.counts, limit - len(entries.index)
        owner = np.repeat(self.owner, counts)
        index, value = np.empty(len(owner), np.int32), np.empty(len(owner), np.float32)
        for m, entries in enumerate(found):
            index[owner == m], value[owner == m] = entries.index, entries.value
        return Entries(np.arange(len(counts)), starts_of(counts), index, value)

    def read(self, positions: np.ndarray) -> np.ndarray:
        starts, values = starts_of(self.sizes), np.empty(len(positions), np.float32)
        tensor = np.searchsorted(starts, positions, "right") - 1
        for m, member in enumerate(self._members):
            mine, residual = self.owner[tensor] == m, member.passes.residual
            shift = starts_of(residual.sizes)[self.local[tensor[mine]]] - starts[tensor[mine]]
            values[mine] = residual.read(positions[mine] + shift)
        return values
