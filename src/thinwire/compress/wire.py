"""Messages as bytes. docs/formats.md specifies them.

A message covers a list of blocks that both ends know. Decoding uses integers and exact
products alone, so it gives the same floats on any processor.
"""

import numpy as np
from numpy.typing import DTypeLike

from thinwire.compress.bits import PADDING, fold, get, get_code, put, put_code, unfold
from thinwire.compress.entries import Blocks, Entries, Update, starts_of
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
_SPARSE, _DENSE, _DOUBLE = VERSION << 4, VERSION << 4 | 1, VERSION << 4 | 3
_TRIMMED = 4  # A bit that is added to a dense kind.
_FLOATS: dict[int, np.dtype] = {_DENSE: np.dtype("<f4"), _DOUBLE: np.dtype("<f8")}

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


def dense_message(size: int, dtype: DTypeLike = np.float32) -> tuple[memoryview, np.ndarray]:
    """A lossless message of `size` float32 or float64 values, and those for the caller to fill."""
    kind = _DOUBLE if np.dtype(dtype) == np.float64 else _DENSE
    return _with_header(bytes([kind]), size)


def trimmed(message: Bytes, blocks: Blocks) -> Bytes:
    """A dense message without its blocks of zeros. Any other, or one with none, is returned."""
    data = np.frombuffer(message, np.uint8)
    if (floats := _FLOATS.get(data[0])) is None:
        return message
    # As integers, so that a processor that flushes subnormal numbers drops none.
    words, sizes = data[floats.itemsize :].view(f"<u{floats.itemsize}"), blocks.hi - blocks.lo
    starts, kept = starts_of(sizes), np.ones(len(blocks), bool)
    filled = np.flatnonzero(sizes)
    for b in filled[words[starts[filled]] == 0]:
        kept[b] = words[starts[b] : starts[b + 1]].any()
    if kept.all():
        return message
    header = bytes([data[0] | _TRIMMED]) + np.packbits(kept, bitorder="little").tobytes()
    shorter, values = _with_header(header, int(sizes[kept].sum()))
    for whole, short in _stretches(sizes, kept):
        values.view(words.dtype)[short] = words[whole]
    return shorter


def decode(message: Bytes, blocks: Blocks) -> Update:
    """The update that a message holds: finite and inside `blocks`, or else a `FrameError`.

    Nothing is allocated beyond 32 bytes for each byte of the message, except that a trimmed one,
    once it has passed every check, grows to the size of `blocks`.
    """
    data = np.frombuffer(message, np.uint8)
    if not len(data):
        raise FrameError("the message is empty")
    if data[0] >> 4 != VERSION:
        raise FrameError(f"the message has format {data[0] >> 4}; this release reads {VERSION}")
    if data[0] == _SPARSE:
        stream = np.zeros(len(data) + PADDING, np.uint8)
        stream[: len(data)] = data
        whole, *arrays = _decode(stream, blocks.tensor, blocks.lo, blocks.hi, blocks.size)
        if whole:
            return Entries(*arrays)
    elif (values := _decode_dense(data, blocks)) is not None:
        return values
    raise FrameError(f"a message of {len(data)} bytes is damaged, or is for another model")


def _values_at(header_bytes: int, floats: np.dtype) -> int:
    """Zeros follow a header, to keep the floats aligned."""
    return header_bytes + -header_bytes % floats.itemsize


def _with_header(header: bytes, size: int) -> tuple[memoryview, np.ndarray]:
    floats = _FLOATS[header[0] & ~_TRIMMED]
    at = _values_at(len(header), floats)
    message = np.empty(at + floats.itemsize * size, np.uint8)
    message.data[:at] = header.ljust(at, b"\0")
    return message.data, message[at:].view(floats)


def _stretches(sizes: np.ndarray, kept: np.ndarray) -> list[tuple[slice, slice]]:
    """Where each stretch of kept blocks lies among all values, and where among those kept."""
    whole, short = starts_of(sizes), starts_of(sizes * kept)
    edges = np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2)
    return [(slice(*whole[ends]), slice(*short[ends])) for ends in edges]


def _decode_dense(data: np.ndarray, blocks: Blocks) -> np.ndarray | None:
    kind, size = int(data[0]), blocks.size
    header = 1 + (len(blocks) + 7) // 8 if kind & _TRIMMED else 1
    if (floats := _FLOATS.get(kind & ~_TRIMMED)) is None or len(data) < header:
        return None
    if kind & _TRIMMED:
        kept = np.unpackbits(data[1:header], count=len(blocks), bitorder="little").view(bool)
        size = blocks[kept].size
    at = _values_at(header, floats)
    if len(data) != at + floats.itemsize * size:
        return None
    values = np.require(data[at:].view(floats), floats.type, ("A", "W"))
    # Any NaN or infinity shows in one of these, and neither makes a temporary array.
    if not np.isfinite([values.min(initial=0), values.max(initial=0)]).all():
        return None
    if not kind & _TRIMMED:
        return values
    expanded = np.zeros(blocks.size, values.dtype)
    for whole, short in _stretches(blocks.hi - blocks.lo, kept):
        expanded[whole] = values[short]
    return expanded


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
