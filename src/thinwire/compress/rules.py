"""Rules choose which entries to send. Each has one knob, `level`: the higher, the fewer."""

import math
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from thinwire.compress.entries import Entries, starts_of
from thinwire.compress.native import kernel
from thinwire.compress.residual import DITHER, SMALLEST, Residual, deviations, entropy
from thinwire.errors import InputError

Choice = tuple[Entries, np.ndarray]
"""Entries, at most two runs to a tensor, and each run's threshold: half its finest step."""


@runtime_checkable
class Rule(Protocol):
    """What the compressor needs of a rule. Rules hold no state."""

    def span(self, residual: Residual) -> tuple[float, float]:
        """The lowest and the highest level worth trying; equal if the rule ignores the ratio."""

    def choose(self, residual: Residual, level: float, limit: int, seed: int) -> Choice | None:
        """The entries to send at this level. May give up with None if they are over `limit`."""


@dataclass(frozen=True)
class EntropyRule:
    """Reverse water-filling: one threshold, the level, for all layers.

    A layer of entropy H gets about H - ln(level) nats for each weight, or next to none if that
    is negative. For a given number of bytes this leaves the least squared error.
    """

    def span(self, residual: Residual) -> tuple[float, float]:
        squares = residual.moments[:, 1]
        rms = math.sqrt(squares.sum() / max(residual.sizes.sum(), 1))
        return max(rms * 2.0**-34, SMALLEST), max(math.sqrt(squares.max()), SMALLEST) * 1.01

    def choose(self, residual: Residual, level: float, limit: int, seed: int) -> Choice | None:
        thresholds = np.full(len(residual.sizes), level)
        entries = residual.gather(thresholds, limit, DITHER)
        return None if entries is None else (entries, thresholds)


@dataclass(frozen=True)
class TopKRule:
    """The largest entries of each layer: the same share, 1/level, of every one."""

    def span(self, residual: Residual) -> tuple[float, float]:
        return 1 / _MAX_SHARE, 4.0 * residual.sizes.sum() + 1

    def choose(self, residual: Residual, level: float, limit: int, seed: int) -> Choice | None:
        shares = np.full(len(residual.sizes), 1 / level)
        # Random rounding gives a small layer its share on average.
        counts = shares * residual.sizes + np.random.default_rng(seed).random(len(shares))
        return _largest(residual, shares, counts.astype(np.int64), limit)


@dataclass(frozen=True)
class PaperRule:
    """Algorithm 1: a layer of n weights sends its ceil(γ·|H|·n) largest, H = ½ ln(2πeσ²).

    That covers the key region, past one σ from the mean, from the outside in. For each entry
    sent, `sample` more places are drawn at random, and those in the sparse region, within one σ,
    are sent too. With no `gamma`, it is solved for in each round so that the ratio holds.
    """

    gamma: float | None = None
    sample: float = 0.03

    def __post_init__(self) -> None:
        if self.gamma is not None and not 0 < self.gamma < math.inf:
            raise InputError(f"gamma must be above 0, not {self.gamma!r}")
        if not 0 <= self.sample <= 1:
            raise InputError(f"sample must be from 0 to 1, not {self.sample!r}")

    def span(self, residual: Residual) -> tuple[float, float]:
        if self.gamma is not None:
            return 1 / self.gamma, 1 / self.gamma
        return 0.01 / _MAX_SHARE, 100.0 * residual.sizes.max() + 1

    def choose(self, residual: Residual, level: float, limit: int, seed: int) -> Choice | None:
        mean, sigma = deviations(residual)
        shares = np.abs(entropy(sigma)) / level
        counts = np.maximum(np.ceil(np.minimum(shares, 1) * residual.sizes), 1).astype(np.int64)
        if (largest := _largest(residual, shares, counts, limit)) is None:
            return None
        key, thresholds = largest

        starts = starts_of(residual.sizes)
        tensor = np.repeat(key.tensor, (key.counts * self.sample).astype(np.int64))
        draws = np.random.default_rng(seed).integers(starts[tensor], starts[tensor + 1])
        taken = key.positions(starts)
        places = np.unique(draws)
        places = places[taken[np.searchsorted(taken, places) % max(len(taken), 1)] != places]
        tensor, value = np.searchsorted(starts, places, "right") - 1, residual.read(places)
        inside = (np.abs(value - mean[tensor]) < sigma[tensor]) & (np.abs(value) >= SMALLEST)
        tensor, places, value = tensor[inside], places[inside], value[inside]

        # The sample is a second run of each tensor, so that it has a magnitude of its own.
        counts = np.column_stack([key.counts, np.bincount(tensor, minlength=len(counts))])
        after = key.start[tensor + 1]
        both = Entries(
            np.repeat(key.tensor, 2),
            starts_of(counts.ravel()),
            np.insert(key.index, after, places - starts[tensor]),
            np.insert(key.value, after, value),
        )
        return both, np.column_stack([thresholds, np.minimum(thresholds, sigma)]).ravel()


RULES: dict[str, Rule] = {"entropy": EntropyRule(), "paper": PaperRule(), "topk": TopKRule()}

_MAX_SHARE, _SAMPLE = 4.5, 8192


def _largest(
    residual: Residual, shares: np.ndarray, counts: np.ndarray, most: int
) -> Choice | None:
    """The `counts[t]` largest magnitudes of each tensor, or all that are not zero."""
    counts = np.minimum(counts, residual.sizes)
    floors, limit = _rough_floors(residual, counts), 2 * min(int(counts.sum()), most) + 2**18
    while True:
        if (found := residual.gather(floors, limit, 0.0)) is None:
            if counts.sum() > most:  # Only now is it clear that zeros do not make up the counts.
                return None
            limit *= 4
        elif (short := (found.counts < counts) & (floors > 0)).any():
            floors[short] = 0
        else:
            break
    start = starts_of(np.minimum(counts, found.counts))
    index, value = np.empty(start[-1], np.int32), np.empty(start[-1], np.float32)
    thresholds = _keep_largest(found.start, found.index, found.value, start, index, value)
    # As a share nears 1 and passes it, further bytes go into finer magnitudes, smoothly.
    rms = np.sqrt(residual.moments[:, 1] / np.maximum(residual.sizes, 1))
    finest = 0.32 * rms * 2.0 ** (-8 * (np.minimum(shares, _MAX_SHARE) - 0.75))
    thresholds = np.where(shares > 0.75, finest, thresholds)
    return Entries(found.tensor, start, index, value), np.maximum(thresholds, SMALLEST)


def _rough_floors(residual: Residual, counts: np.ndarray) -> np.ndarray:
    """From a sample, a magnitude that somewhat more than `counts` of each tensor reach."""
    sizes = residual.sizes
    drawn = sizes // max(int(sizes.sum()) // _SAMPLE, 16)
    tensor, starts = np.repeat(np.arange(len(sizes)), drawn), starts_of(drawn)
    offsets = (np.arange(len(tensor)) * 0.6180339887 % 1 * sizes[tensor]).astype(np.int64)
    magnitudes = np.abs(residual.read(starts_of(sizes)[tensor] + offsets))
    magnitudes = np.append(magnitudes[np.lexsort((-magnitudes, tensor))], 0)
    expected = drawn * counts / np.maximum(sizes, 1)
    rank = (expected + 3 * np.sqrt(expected) + 3).astype(np.int64)
    floors = magnitudes[np.where(rank < drawn, starts[:-1] + rank, -1)]
    return np.where(counts > 0, floors, np.inf)


@kernel
def _keep_largest(
    found_start: np.ndarray,
    found_index: np.ndarray,
    found_value: np.ndarray,
    start: np.ndarray,
    index: np.ndarray,
    value: np.ndarray,
) -> np.ndarray:
    thresholds = np.zeros(len(start) - 1)
    for t in range(len(thresholds)):
        at, count = start[t], start[t + 1] - start[t]
        if count == 0:
            continue
        magnitudes = np.abs(found_value[found_start[t] : found_start[t + 1]])
        least = np.partition(magnitudes, len(magnitudes) - count)[len(magnitudes) - count]
        ties = count - (magnitudes > least).sum()
        for j in range(found_start[t], found_start[t + 1]):
            magnitude = abs(found_value[j])
            if magnitude > least or (magnitude == least and ties > 0):
                ties -= magnitude == least
                index[at], value[at] = found_index[j], found_value[j]
                at += 1
        thresholds[t] = least
    return thresholds
