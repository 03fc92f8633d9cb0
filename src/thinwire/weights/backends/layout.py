"""Lets a kernel see a tensor in logical order, whether it is contiguous or channels-last.

Element (row, channel, tap) of a channels-last tensor lies at (row, tap, channel) in memory.
"""

import math

import numba
import numpy as np
import torch

from thinwire.compress.native import helper
from thinwire.weights.backends.intrinsics import pointer_like

ADDRESS, CHANNELS, TAPS = range(3)  # A contiguous tensor has one tap.


def layout_of(tensor: torch.Tensor) -> tuple[int, int, int] | None:
    """What the helpers need to know, as a row of integers; None for any other layout."""
    if tensor.is_contiguous():
        return tensor.data_ptr(), 1, 1
    if tensor.dim() > 2 and tensor.movedim(1, -1).is_contiguous():
        return tensor.data_ptr(), tensor.shape[1], math.prod(tensor.shape[2:])
    return None


@helper
def whole(layout: np.ndarray, size: int, like: np.ndarray) -> np.ndarray:
    """The tensor as it lies in memory, in the type of `like`."""
    return numba.carray(pointer_like(layout[ADDRESS], like), size)


@helper
def place(layout: np.ndarray, i: int) -> int:
    """Where element i lies in memory."""
    channels, taps = layout[CHANNELS], layout[TAPS]
    if taps == 1:
        return i
    inside = i % (channels * taps)
    return i - inside + inside % taps * channels + inside // taps


@helper
def load(layout: np.ndarray, lo: int, hi: int, scratch: np.ndarray) -> np.ndarray:
    """Elements `lo` to `hi`: the memory itself, or else a copy in `scratch`."""
    if layout[TAPS] == 1:
        return whole(layout, hi, scratch)[lo:]
    _copy(layout, lo, scratch[: hi - lo], np.bool_(False))
    return scratch[: hi - lo]


@helper
def store(layout: np.ndarray, lo: int, values: np.ndarray) -> None:
    """Put back what `load` gave."""
    if layout[TAPS] > 1:
        _copy(layout, lo, values, np.bool_(True))


@helper
def _copy(layout: np.ndarray, lo: int, values: np.ndarray, back: np.bool_) -> None:
    """A row at a time and tap by tap, so that memory is walked in order."""
    channels, taps, hi = layout[CHANNELS], layout[TAPS], lo + len(values)
    width = channels * taps
    memory = whole(layout, (hi // width + 1) * width, values)
    for row in range(lo - lo % width, hi, width):
        for tap in range(taps):
            first = max((lo - row - tap + taps - 1) // taps, 0)
            end = min((hi - row - tap + taps - 1) // taps, channels)
            for channel in range(first, end):
                here = np.uint64(row - lo + channel * taps + tap)
                there = np.uint64(row + tap * channels + channel)
                if back:
                    memory[there] = values[here]
                else:
                    values[here] = memory[there]
