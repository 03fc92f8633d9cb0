"""A residual on a device, as the rules on the host see it.

The search for a round's threshold asks several times for all entries above some floor. So the
device sends, once, those above a floor a little under the last round's, and the host picks among
them. Only a question below that floor goes to the device again.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from thinwire.compress.entries import Entries, starts_of
from thinwire.compress.native import kernel
from thinwire.compress.residual import as_floors, reaches

# The candidates that the margin aims at, for each entry that is asked for. A forecast that falls
# short raises that, and it then sinks slowly.
_LEAST_SURPLUS, _MOST_SURPLUS, _RAISE, _SINK = 2.5, 8.0, 1.5, 0.998
_SPARE = 4096  # Candidates that cost next to nothing, and steady a small model's margin.


@dataclass(frozen=True)
class Found:
    """Segment s is `count[s]` entries of `tensor[s]` from `first[s]` on, in logical order."""

    tensor: np.ndarray  # int64, as are `first` and `count`
    first: np.ndarray
    count: np.ndarray
    index: np.ndarray  # int32
    value: np.ndarray  # float32

    def above(self, floors: np.ndarray, dither: float) -> Entries:
        """A run for each tensor, of the entries that reach its floor."""
        start, room = np.zeros(len(floors) + 1, np.int64), int(self.count.sum())
        index, value = np.empty(room, np.int32), np.empty(room, np.float32)
        segments = self.tensor, self.first, self.count, self.index, self.value
        _pick(*segments, floors, np.float32(dither), start, index, value)
        start = start.cumsum()
        return Entries(np.arange(len(floors)), start, index[: start[-1]], value[: start[-1]])


@dataclass(frozen=True)
class Query:
    """Asks for the entries that reach their tensor's floor, if there are at most `room`."""

    floors: np.ndarray
    dither: float
    room: int


class Source(Protocol):
    """The passes over a residual that only its device can make."""

    def moments_of(self, wanted: np.ndarray) -> np.ndarray:
        """The moments of all tensors. Only those that the mask selects need be right."""

    def fetch(self, query: Query) -> Found | None:
        """The entries that are asked for; None if they are too many."""

    def read(self, positions: np.ndarray) -> np.ndarray:
        """As `Residual.read`."""


class DeviceResidual:
    """A `Residual` that asks its device as seldom as it can."""

    def __init__(self, sizes: np.ndarray, source: Source) -> None:
        self.sizes, self.moments, self._source = sizes, np.zeros((len(sizes), 2)), source
        self._held: tuple[Query, Found] | None = None
        self._last: Query | None = None  # The last question, with the size of its answer.
        self._forecast: Query | None = None
        self._surplus = _LEAST_SURPLUS
        self._margin = 0.05  # ln(floor asked for / floor of the candidates)

    def forecast(self) -> Query | None:
        """What to ask for, so that the next round's questions are answered in advance."""
        if (last := self._last) is None:
            return None
        self._surplus = max(self._surplus * _SINK, _LEAST_SURPLUS)
        self._forecast = self._widened(last, int(2 * self._wanted(last.room)))
        return self._forecast

    def _wanted(self, entries: int) -> float:
        """The candidates to aim at. Room for twice as many should be under a byte a weight."""
        return _SPARE + min(self._surplus * entries, max(self.sizes.sum() / 24, 1.5 * entries))

    def _widened(self, query: Query, room: int) -> Query:
        floors = as_floors(query.floors * math.exp(-self._margin))
        return Query(floors, query.dither, min(room, int(self.sizes.sum())))

    def offer(self, query: Query, found: Found | None) -> None:
        """Take the device's answer, which holds until the residual changes."""
        self._held = None if found is None else (query, found)
        if found is None:
            self._margin = max(self._margin / 2, 1e-4)

    def forget(self, for_good: bool = False) -> None:
        """The residual is about to change. After a lossless round, nothing can be forecast."""
        self._held, self._last = None, None if for_good else self._last

    def measure(self, tensors: Sequence[int] | None = None) -> None:
        wanted = np.zeros(len(self.sizes), bool)
        wanted[slice(None) if tensors is None else np.array(tensors, np.int64)] = True
        self.forget()
        self.moments[wanted] = self._source.moments_of(wanted)[wanted]

    def gather(self, floors: np.ndarray, limit: int, dither: float) -> Entries | None:
        query = Query(as_floors(floors), dither, min(limit, int(self.sizes.sum())))
        held = self._held
        if held is None or held[0].dither > dither or (held[0].floors > query.floors).any():
            if held is not None and held[0] is self._forecast:
                self._surplus = min(self._surplus * _RAISE, _MOST_SURPLUS)
            wider = self._widened(query, 2 * limit + _SPARE)
            self.offer(wider, self._source.fetch(wider))
            if self._held is None and (found := self._source.fetch(query)) is not None:
                self.offer(query, found)
        if self._held is None:
            return None
        asked, found = self._held
        entries = found.above(query.floors, dither)
        if len(entries.index) > limit:
            return None
        self._learn(asked, int(found.count.sum()), Query(query.floors, dither, len(entries.index)))
        return entries

    def _learn(self, asked: Query, candidates: int, last: Query) -> None:
        """Move the margin towards the one that would have given the right surplus."""
        self._last, both = last, np.isfinite(last.floors)
        if last.room and (gap := float(np.log(last.floors[both] / asked.floors[both]).max())) > 0:
            slope = math.log((candidates + 1) / last.room) / gap
            right = math.log(self._wanted(last.room) / last.room) / slope
            self._margin = min(math.sqrt(self._margin * min(right, 4 * self._margin)), 1.0)

    def read(self, positions: np.ndarray) -> np.ndarray:
        return self._source.read(positions)

    def padded(self, positions: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Where `read`'s positions lie if tensor t begins at `starts[t]`."""
        close = starts_of(self.sizes)
        return positions + (starts - close)[np.searchsorted(close, positions, "right") - 1]


@kernel
def _pick(
    tensor: np.ndarray,
    first: np.ndarray,
    count: np.ndarray,
    found_index: np.ndarray,
    found_value: np.ndarray,
    floors: np.ndarray,
    dither: np.float32,
    counts: np.ndarray,
    index: np.ndarray,
    value: np.ndarray,
) -> None:
    used = 0
    for s in range(len(tensor)):
        before, floor = used, floors[tensor[s]]
        for j in range(first[s], first[s] + count[s]):
            index[used], value[used] = found_index[j], found_value[j]
            used += reaches(found_value[j], np.int64(found_index[j]), floor, dither)
        counts[tensor[s] + 1] += used - before
