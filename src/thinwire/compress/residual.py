"""What a rule may ask of the values that are waiting to be sent, and those values on the host."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from thinwire.compress.entries import Entries, Update, starts_of
from thinwire.compress.native import TILE, helper, kernel, summing, tile_mask, trailing_zeros

# Equal magnitudes, as in Adam's first step, would pass a threshold all together or not at all.
# So element i faces a threshold that is higher by DITHER·(i·SPREAD mod 2¹⁶), at most 1/64.
SPREAD, DITHER = 40503, 2.0**-22
SMALLEST = 1e-30  # Magnitudes below this are never sent.


class Residual(Protocol):
    """Several float32 tensors, wherever they are stored."""

    sizes: np.ndarray
    moments: np.ndarray
    """For each tensor, the sum of its values and the sum of their squares."""

    def measure(self, tensors: Sequence[int] | None = None) -> None:
        """Bring `moments` up to date, for these tensors or for all."""

    def gather(self, floors: np.ndarray, limit: int, dither: float) -> Entries | None:
        """A run for each tensor of all magnitudes that reach its floor; None past `limit`."""

    def read(self, positions: np.ndarray) -> np.ndarray:
        """The values at these indices of the tensors laid end to end."""


def deviations(residual: Residual) -> tuple[np.ndarray, np.ndarray]:
    """Each tensor's mean μ and standard deviation σ."""
    mean, power = residual.moments.T / np.maximum(residual.sizes, 1)
    return mean, np.sqrt(np.maximum(power - mean * mean, 0))


def entropy(sigma: np.ndarray) -> np.ndarray:
    """H = ½ ln(2πeσ²), in nats, of a normal distribution. σ = 0 counts as SMALLEST."""
    return 0.5 * np.log(2 * np.pi * np.e) + np.log(np.maximum(sigma, SMALLEST))


def as_floors(floors: np.ndarray) -> np.ndarray:
    """The float32 values that `gather` compares magnitudes with."""
    return np.maximum(floors, SMALLEST).astype(np.float32)


class HostResidual:
    """A `Residual` in one NumPy array."""

    def __init__(self, sizes: Sequence[int] | np.ndarray) -> None:
        self.sizes = np.array(sizes, np.int64)
        self.starts = starts_of(self.sizes)
        self.values = np.zeros(self.starts[-1], np.float32)
        self.moments = np.zeros((len(self.sizes), 2))

    def add(self, update: Update, scale: float = 1.0) -> None:
        """Add `scale` times an update that covers all the tensors."""
        if isinstance(update, Entries):
            self.values[update.positions(self.starts)] += np.float32(scale) * update.value
        else:
            self.values += np.float32(scale) * update

    def measure(self, tensors: Sequence[int] | None = None) -> None:
        rows = np.arange(len(self.sizes)) if tensors is None else np.array(tensors, np.int64)
        _measure(self.values, self.starts, rows, self.moments)

    def gather(self, floors: np.ndarray, limit: int, dither: float) -> Entries | None:
        limit = min(limit, len(self.values))
        start = np.zeros(len(self.starts), np.int64)
        index, value = np.empty(limit + TILE, np.int32), np.empty(limit + TILE, np.float32)
        floors = as_floors(floors)
        count = _gather(self.values, self.starts, floors, np.float32(dither), start, index, value)
        if count > limit:
            return None
        return Entries(
            np.arange(len(self.sizes)), start, index[:count].copy(), value[:count].copy()
        )

    def read(self, positions: np.ndarray) -> np.ndarray:
        return self.values[positions]


CHUNK = 2048  # Elements that stay in the first-level cache between two loops.


@summing
def add_moments(chunk: np.ndarray, moments: np.ndarray) -> None:
    """Add a chunk's sum and its sum of squares to `moments`."""
    total = squares = 0.0
    for i in range(len(chunk)):
        value = np.float64(chunk[i])
        total += value
        squares += value * value
    moments[0] += total
    moments[1] += squares


@helper
def reaches(value: np.float32, i: int, floor: np.float32, dither: np.float32) -> np.bool_:
    """Whether element i of a tensor is chosen."""
    return abs(value) >= floor * (np.float32(1) + np.float32(i * SPREAD & 0xFFFF) * dither)


@kernel
def _measure(values: np.ndarray, starts: np.ndarray, rows: np.ndarray, moments: np.ndarray) -> None:
    for t in rows:
        moments[t, 0] = moments[t, 1] = 0.0
        add_moments(values[starts[t] : starts[t + 1]], moments[t])


@kernel
def _gather(
    values: np.ndarray,
    starts: np.ndarray,
    floors: np.ndarray,
    dither: np.float32,
    start: np.ndarray,
    index: np.ndarray,
    value: np.ndarray,
) -> int:
    count = 0
    for t in range(len(floors)):
        tensor, floor = values[starts[t] : starts[t + 1]], floors[t]
        for at in range(0, len(tensor) if floor < np.inf else 0, TILE):
            left = len(tensor) - at
            mask = tile_mask(tensor, at, floor) if left >= TILE else (1 << left) - 1
            while mask:
                i = at + trailing_zeros(mask)
                mask &= mask - 1
                index[count], value[count] = i, tensor[i]
                count += reaches(tensor[i], i, floor, dither)
            if count > len(index) - TILE:
                return count
        start[t + 1] = count
    return count
