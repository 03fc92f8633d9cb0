"""Messages as bytes. docs/formats.md specifies them.

A message covers a list of blocks that both ends know. Decoding uses integers and exact
products alone, so it gives the same floats on any processor.
"""

import numpy as np

from thinwire.compress.bits import PADDING, fold, get, get_code, put, put_code, unfold
from thinwire.compress.entries import Blocks, Entries, Update
from thinwire.compress.native import helper, kernel
from thinwire.compress.quantise import (
    BASE,
    BLOCK,
    END,
    ESCAPE,
    FIRST,
    GAP_K,
    LEVEL_K,
    MAX_LEVEL,
    MAX_SCALE,
    MIN_SCALE,
    SCALE_BITS,
    STEP,
    Quantised,
    from_scale,
    usual_gap_k,
)
from thinwire.errors import FrameError

VERSION = 1
_SPARSE, _DENSE = VERSION << 4, VERSION << 4 | 1
_DENSE_HEADER = 4  # Keeps the floats aligned.

Bytes = bytes | bytearray | memoryview

EMPTY = bytes([_SPARSE, 0, 1 << 4])
"""The message with no entries."""


def encode(quantised: Quantised, blocks: Blocks, which: np.ndarray) -> bytes:
    """The message for `blocks[which]`, where `which` ascends and `blocks` were quantised."""
    entries = quantised.entries
    stream = np.zeros(quantised.bits // 8 + 8 * len(which) + 2 * PADDING, np.uint8)
    end = _encode(
        *(quantised.runs, quantised.reference, entries.index, entries.value, quantised.levels),
        *(which, blocks.lo, blocks.hi, stream),
    )
    return stream[: (end + 7) // 8].tobytes()


def dense_message(size: int) -> tuple[memoryview, np.ndarray]:
    """A lossless message of `size` values, and those values for the caller to fill in."""
    message = np.empty(_DENSE_HEADER + 4 * size, np.uint8)
    message[:_DENSE_HEADER] = (_DENSE, 0, 0, 0)
    return message.data, message[_DENSE_HEADER:].view("<f4")


def decode(message: Bytes, blocks: Blocks) -> Update:
    """The update that a message holds: finite and inside `blocks`, or else a `FrameError`.

    Nothing is allocated beyond 32 bytes for each byte of the message.
    """
    data = np.frombuffer(message, np.uint8)
    if not len(data):
        raise FrameError("the message is empty")
    if data[0] >> 4 != VERSION:
        raise FrameError(f"the message has format {data[0] >> 4}; this release reads {VERSION}")
    if data[0] == _DENSE and len(data) == _DENSE_HEADER + 4 * blocks.size:
        values = np.require(data[_DENSE_HEADER:].view("<f4"), np.float32, ("A", "W"))
        if np.isfinite(values).all():
            return values
    elif data[0] == _SPARSE:
        stream = np.zeros(len(data) + PADDING, np.uint8)
        stream[: len(data)] = data
        whole, *arrays = _decode(stream, blocks.tensor, blocks.lo, blocks.hi, blocks.size)
        if whole:
            return Entries(*arrays)
    raise FrameError(f"a message of {len(data)} bytes is damaged, or is for another model")


@kernel
def _encode(
    runs: np.ndarray,
    reference: int,
    index: np.ndarray,
    value: np.ndarray,
    levels: np.ndarray,
    which: np.ndarray,
    lo: np.ndarray,
    hi: np.ndarray,
    stream: np.ndarray,
) -> int:
    places = np.full(len(lo), -1)
    for place in range(len(which)):
        places[which[place]] = place
    count = 0
    for run in runs:
        count += places[run[BLOCK]] >= 0
    at = put(stream, 0, _SPARSE | reference << 8, 8 + SCALE_BITS)
    at = put_code(stream, at, count, 0, 0)
    last_place = -1
    for run in runs:
        b, step, gap_k, level_k = run[BLOCK], run[STEP], run[GAP_K], run[LEVEL_K]
        if places[b] < 0:
            continue
        count = run[END] - run[FIRST]
        at = put_code(stream, at, fold(places[b] - last_place - 1), 0, 0)
        at = put_code(stream, at, count - 1, 2, 0)
        at = put_code(stream, at, usual_gap_k(hi[b] - lo[b], count) - gap_k, 0, 0)
        at = put_code(stream, at, fold(run[BASE] - reference), 1, 0)
        at = put(stream, at, np.int64(step > 0), 1)
        if step:
            at = put_code(stream, at, level_k, 0, 0)
            at = put_code(stream, at, fold(step - run[BASE]), 3, 0)
        last_place, last = places[b], lo[b] - 1
        for j in range(run[FIRST], run[END]):
            at = put_code(stream, at, index[j] - last - 1, gap_k, ESCAPE)
            at = put(stream, at, np.int64(value[j] < 0), 1)
            if step:
                at = put_code(stream, at, np.int64(levels[j]), level_k, ESCAPE)
            last = index[j]
    return at


@helper
def _decode_entries(
    stream: np.ndarray,
    at: int,
    reference: int,
    lo: int,
    hi: int,
    index: np.ndarray,
    value: np.ndarray,
) -> int:
    """Fill `index` and `value` with one run; return the next bit, or -1 if it is damaged."""
    less, at = get_code(stream, at, 0, 0)
    gap_k = usual_gap_k(hi - lo, len(index)) - less
    shift, at = get_code(stream, at, 1, 0)
    base = reference + unfold(shift)
    has_levels, step, level_k = get(stream, at, 1), MIN_SCALE, 0
    at += 1
    if has_levels:
        level_k, at = get_code(stream, at, 0, 0)
        shift, at = get_code(stream, at, 3, 0)
        step = base + unfold(shift)
    if gap_k < 0 or level_k > 31 or min(base, step) < MIN_SCALE or max(base, step) > MAX_SCALE:
        return -1
    floor, unit, last, level = from_scale(base), from_scale(step), lo - 1, 0
    for j in range(len(index)):
        gap, at = get_code(stream, at, gap_k, ESCAPE)
        sign = 1 - 2 * get(stream, at, 1)
        at += 1
        if has_levels:
            level, at = get_code(stream, at, level_k, ESCAPE)
        last += gap + 1
        if last >= hi or level > MAX_LEVEL:
            return -1
        index[j], value[j] = last, sign * (floor + level * unit)
    return at


@kernel
def _decode(
    stream: np.ndarray, block_tensor: np.ndarray, lo: np.ndarray, hi: np.ndarray, size: int
) -> tuple[bool, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    end = 8 * (len(stream) - PADDING)
    reference = get(stream, 8, SCALE_BITS)
    runs, at = get_code(stream, 8 + SCALE_BITS, 0, 0)
    if runs > min(2 * len(lo), end // 8):
        runs, at = 0, -1
    room = min(size, end // 2)  # An entry takes two bits or more.
    tensor, start = np.zeros(runs, np.int64), np.zeros(runs + 1, np.int64)
    index, value = np.empty(room, np.int32), np.empty(room, np.float32)
    b, used = -1, 0
    for r in range(runs):
        skip, at = get_code(stream, at, 0, 0)
        more, at = get_code(stream, at, 2, 0)
        previous, b = b, b + 1 + unfold(skip)
        if not max(previous, 0) <= b < len(lo) or more >= min(hi[b] - lo[b], room - used):
            at = -1
            break
        first, used = used, used + more + 1
        at = _decode_entries(
            stream, at, reference, lo[b], hi[b], index[first:used], value[first:used]
        )
        if at < 0:
            break
        tensor[r], start[r + 1] = block_tensor[b], used
    return at >= 0 and end - 8 < at <= end, tensor, start, index[:used], value[:used]
