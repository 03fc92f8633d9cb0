"""Rounds chosen entries to what the wire can carry, and counts the bits that they will take.

An entry becomes ±(base + level·step). Each run has its own base, the mean magnitude, and uses
levels only where they remove more error than the same bits would if spent on more entries.
"""

import math
from dataclasses import dataclass

import numpy as np

from thinwire.compress.bits import code_length, fold
from thinwire.compress.entries import Blocks, Entries
from thinwire.compress.native import floor_log2, helper, kernel

ESCAPE = 6  # For gaps and levels: see `bits`.
MAX_LEVEL = 2**30
SCALE_BITS = 12  # A scale is a float32's exponent and the top 4 bits of its mantissa.
MIN_SCALE, MAX_SCALE = 1 << 4, (127 + 90) << 4  # No product with a level overflows.
HEADER_BITS = 32  # What a message costs before its first run, about.

# The columns of `Quantised.runs`. STEP is 0 for a run with no levels.
BLOCK, FIRST, END, BASE, STEP, GAP_K, LEVEL_K, BITS = range(8)


@dataclass(frozen=True)
class Quantised:
    """Entries as the receiver will decode them, and all that is needed to write them."""

    entries: Entries
    levels: np.ndarray
    runs: np.ndarray
    reference: int  # The scale from which the runs' bases are coded.
    bits: int  # The same however the blocks are later grouped into messages.


def quantise(
    entries: Entries, thresholds: np.ndarray, blocks: Blocks, overshoot: float = 0.0
) -> Quantised:
    """Quantise runs that were chosen with `thresholds`, cut where `blocks` cut the tensors.

    A run with no levels has `overshoot` times its threshold added to its base.
    """
    value = np.empty_like(entries.value)
    levels = np.zeros(len(value), np.int32)
    runs, reference, bits = _quantise(
        *(entries.tensor, entries.start, entries.index, entries.value),
        *(thresholds.astype(np.float64), float(overshoot)),
        *(blocks.tensor, blocks.lo, blocks.hi, value, levels),
    )
    decoded = Entries(entries.tensor, entries.start, entries.index, value)
    return Quantised(decoded, levels, runs, reference, bits + HEADER_BITS)


@helper
def to_scale(magnitude: float) -> int:
    """The code of the scale nearest to a positive magnitude."""
    fraction, exponent = math.frexp(max(magnitude, 1e-38))
    return min(max((exponent + 125) * 16 + int(fraction * 32 + 0.5), MIN_SCALE), MAX_SCALE)


@helper
def from_scale(scale: int) -> float:
    """The magnitude that a scale's code stands for."""
    return math.ldexp(16.0 + (scale & 15), (scale >> 4) - 131)


@helper
def usual_gap_k(size: int, count: int) -> int:
    """Rice's parameter for `count` positions spread at random over `size`."""
    return max(floor_log2(size * 15 // (count * 16)), 0)


@helper
def _choose_gap_k(index: np.ndarray, lo: int, size: int) -> tuple[int, int]:
    """The usual parameter, or a smaller one where the positions cluster; and its bits."""
    usual = usual_gap_k(size, len(index))
    logs, usual_bits, last = 0, 1, lo - 1
    for i in index:
        logs += floor_log2(i - last)
        usual_bits += code_length(i - last - 1, usual, ESCAPE)
        last = i
    guess, best, least = int(logs / len(index) + 1.0), usual, usual_bits
    # Where positions crowd a part of a tensor, as in `finish`, the guess is one too high.
    for k in range(guess - (guess <= 2), min(guess + 1, usual)):
        bits, last = code_length(usual - k, 0, 0), lo - 1
        for i in index:
            bits += code_length(i - last - 1, k, ESCAPE)
            last = i
        if bits < least:
            best, least = k, bits
    return best, least


@helper
def _choose_levels(
    value: np.ndarray, threshold: float, overshoot: float, entry_bits: float, levels: np.ndarray
) -> tuple[int, int, int, int]:
    """Fill `levels`; return the base, the step, Rice's parameter and the bits of the levels."""
    count, total, squares, top = len(value), 0.0, 0.0, 0.0
    for v in value:
        a = np.float64(abs(v))
        total, squares, top = total + a, squares + a * a, max(top, a)
    flat_error = squares - total * total / count
    bit_worth = threshold * threshold / entry_bits  # The error that one more entry removes.
    if flat_error > bit_worth * count:
        scale = to_scale(max(2 * threshold, 2 * top / MAX_LEVEL))
        step = from_scale(scale)
        rests, rest_squares, logs = 0.0, 0.0, 0
        for j in range(count):
            a = np.float64(abs(value[j]))
            level = int(min(max(a - threshold, 0.0) / step, MAX_LEVEL))
            rest = a - level * step
            rests, rest_squares = rests + rest, rest_squares + rest * rest
            levels[j] = level
            logs += floor_log2(2 * level + 1)
        k = max(int(logs / count - 0.1), 0)
        bits = 0
        for level in levels:
            bits += code_length(level, k, ESCAPE)
        if flat_error - (rest_squares - rests * rests / count) > bit_worth * bits:
            return to_scale(rests / count), scale, k, bits
        levels[:] = 0
    mean = total / count
    return to_scale(mean + overshoot * min(threshold, mean)), 0, 0, 0


@kernel
def _quantise(
    tensor: np.ndarray,
    start: np.ndarray,
    index: np.ndarray,
    value: np.ndarray,
    thresholds: np.ndarray,
    overshoot: float,
    block_tensor: np.ndarray,
    lo: np.ndarray,
    hi: np.ndarray,
    decoded: np.ndarray,
    levels: np.ndarray,
) -> tuple[np.ndarray, int, int]:
    runs = np.empty((2 * len(lo), 8), np.int64)
    used, bits, bases, first_run = 0, 0, 0, 0
    for b in range(len(lo)):
        while first_run < len(tensor) and tensor[first_run] < block_tensor[b]:
            first_run += 1
        for r in range(first_run, min(first_run + 2, len(tensor))):
            if tensor[r] != block_tensor[b]:
                break
            run = index[start[r] : start[r + 1]]
            first = start[r] + np.searchsorted(run, lo[b])
            end = start[r] + np.searchsorted(run, hi[b])
            count = end - first
            if count == 0:
                continue
            gap_k, gap_bits = _choose_gap_k(index[first:end], lo[b], hi[b] - lo[b])
            base, step, level_k, level_bits = _choose_levels(
                value[first:end], thresholds[r], overshoot, gap_bits / count + 1, levels[first:end]
            )
            floor, unit = from_scale(base), from_scale(step)
            for j in range(first, end):
                decoded[j] = math.copysign(floor + levels[j] * unit, value[j])
            row = runs[used]
            row[BITS] = code_length(count - 1, 2, 0) + gap_bits + count + 1 + level_bits
            if step:
                row[BITS] += code_length(level_k, 0, 0) + code_length(fold(step - base), 3, 0)
            row[BLOCK], row[FIRST], row[END], row[BASE] = b, first, end, base
            row[STEP], row[GAP_K], row[LEVEL_K] = step, gap_k, level_k
            used, bases = used + 1, bases + base
    reference, last = bases // max(used, 1), -1
    for r in range(used):
        runs[r, BITS] += code_length(fold(runs[r, BASE] - reference), 1, 0)
        runs[r, BITS] += code_length(fold(runs[r, BLOCK] - last - 1), 0, 0)
        last, bits = runs[r, BLOCK], bits + runs[r, BITS]
    return runs[:used], reference, bits
