# mypy: disable-error-code="no-untyped-def"
"""The Triton kernels. Each covers all tensors, of any of three types, from a table of pointers.

A program works on one part of one tensor: its row of `parts` names the tensor and the part's first
element. Kernels must be launched with `enable_fp_fusion=False`, or x would differ from the CPU's.
Triton reads annotations as its own types, so only constants have any.
"""

import triton
import triton.language as tl

from thinwire.compress import residual
from thinwire.weights.backends import passes

TILE = tl.constexpr(2048)  # The elements of a part, in the dense passes.
SEGMENT, STRIDE = tl.constexpr(32768), tl.constexpr(256)  # In `add`; and its entries at a time.

FLOAT32, BFLOAT16, FLOAT16 = map(tl.constexpr, range(3))
EDITED, SHOW, CHECKSUM = map(tl.constexpr, range(3))
TO_X, TO_E, FROM_E = map(tl.constexpr, range(3))

# The columns of `table`, of `knobs` and of `runs`. The last of each line is their number.
ADDRESS, CHANNELS, TAPS, KIND, SIZE, START, COLUMNS = map(tl.constexpr, range(7))
GAIN, PULL, KEEP, LEAD, ALPHA, FLOOR, KNOBS = map(tl.constexpr, range(7))
VALUES_AT, COUNT, INDEX_AT, FIRST, FIELDS = map(tl.constexpr, range(5))

_LARGEST, _TINY = tl.constexpr(passes.LARGEST), tl.constexpr(passes.TINY)
_LEAST_EDIT = tl.constexpr(passes.LEAST_EDIT)
_MIX, _SPREAD = tl.constexpr(passes.MIX), tl.constexpr(residual.SPREAD)


@triton.jit
def _widen(bits, kind):
    brain = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return tl.where(kind == BFLOAT16, brain, bits.to(tl.float16, bitcast=True).to(tl.float32))


@triton.jit
def _narrow(value, kind):
    """The bits of a 16-bit float. bf16 is rounded by hand, as older GPUs have no such type."""
    bits = tl.where(value == value, value.to(tl.int32, bitcast=True), 0x7FC00000)
    brain = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)
    return tl.where(kind == BFLOAT16, brain, value.to(tl.float16).to(tl.int16, bitcast=True))


@triton.jit
def _rounded(value, kind):
    return tl.where(kind == FLOAT32, value, _widen(_narrow(value, kind), kind))


@triton.jit
def _load(address, kind, at, mask):
    if kind == FLOAT32:
        value = tl.load(address.to(tl.pointer_type(tl.float32)) + at, mask, 0.0)
    else:
        value = _widen(tl.load(address.to(tl.pointer_type(tl.int16)) + at, mask, 0), kind)
    return value


@triton.jit
def _store(address, kind, at, value, mask):
    if kind == FLOAT32:
        tl.store(address.to(tl.pointer_type(tl.float32)) + at, value, mask)
    else:
        tl.store(address.to(tl.pointer_type(tl.int16)) + at, _narrow(value, kind), mask)


@triton.jit
def _place(row, i):
    """Where element i lies in memory: see `layout`."""
    channels, taps = tl.load(row + CHANNELS).to(tl.int32), tl.load(row + TAPS).to(tl.int32)
    at = i
    if taps > 1:
        inside = i % (channels * taps)
        at = i - inside + inside % taps * channels + inside // taps
    return at


@triton.jit
def _flushed(value):
    return tl.where(tl.abs(value) <= _TINY, 0.0, value)


@triton.jit
def visit(parts, table, knobs, xs, es, results, PURPOSE: tl.constexpr):
    """Show each tile's view, or put in `results` whether it was edited, or its checksum."""
    p = tl.program_id(0)
    t, i = tl.load(parts + 2 * p), tl.load(parts + 2 * p + 1) + tl.arange(0, TILE)
    row = table + t * COLUMNS
    mask, start = i < tl.load(row + SIZE).to(tl.int32), tl.load(row + START)
    x = tl.load(xs + start + i, mask, 0.0)
    if PURPOSE == CHECKSUM:
        v = _flushed(x).to(tl.int32, bitcast=True) * (2 * i + 1) * _MIX
        v = (v ^ (v >> 15)) * _MIX
        tl.store(results + p, tl.sum(v ^ (v >> 13), 0))
    else:
        address, kind, at = tl.load(row + ADDRESS), tl.load(row + KIND), _place(row, i)
        view = x + tl.load(knobs + t * KNOBS + ALPHA) * tl.load(es + start + i, mask, 0.0)
        if PURPOSE == SHOW:
            _store(address, kind, at, view, mask)
        else:
            same = tl.abs(_load(address, kind, at, mask) - _rounded(view, kind)) < _LEAST_EDIT
            tl.store(results + p, tl.max(tl.where(same, 0, 1), 0))


@triton.jit(do_not_specialize=["room"])
def scan(
    parts, table, knobs, xs, es, leads, dither, room, counter, sums, spans, index, value,
    ACCUMULATE: tl.constexpr,
):  # fmt: skip
    """Accumulate, if so asked. Then take each tile's sums, and its entries above the floor.

    Tiles claim their `spans` of `index` and `value` in any order, and store none past `room`.
    """
    p = tl.program_id(0)
    t, i = tl.load(parts + 2 * p), tl.load(parts + 2 * p + 1) + tl.arange(0, TILE)
    row, knob = table + t * COLUMNS, knobs + t * KNOBS
    mask, flat = i < tl.load(row + SIZE).to(tl.int32), tl.load(row + START) + i
    e = tl.load(es + flat, mask, 0.0)
    if ACCUMULATE:
        address, kind, at = tl.load(row + ADDRESS), tl.load(row + KIND), _place(row, i)
        x, old = tl.load(xs + flat, mask, 0.0), _widen(tl.load(leads + flat, mask, 0), BFLOAT16)
        alpha = tl.load(knob + ALPHA)
        view = _rounded(x + alpha * e, kind)
        change = _load(address, kind, at, mask) - view
        u = tl.load(knob + GAIN) * change + tl.load(knob + PULL) * view
        finite = tl.abs(u) < _LARGEST
        u = tl.where(finite, u, 0.0)
        new = tl.load(knob + KEEP) * old + tl.load(knob + LEAD) * u
        kept = (new.to(tl.int32, bitcast=True) >> 16).to(tl.int16)
        e = e + (u + (_widen(kept, BFLOAT16) - old))
        tl.store(es + flat, e, mask)
        tl.store(leads + flat, kept, mask)
        _store(address, kind, at, x + alpha * e, mask)
        tl.store(sums + 4 * p + 2, tl.sum(u * old, 0))
        tl.store(sums + 4 * p + 3, tl.max(tl.where(finite, 0.0, 1.0), 0))
    tl.store(sums + 4 * p, tl.sum(e, 0))
    tl.store(sums + 4 * p + 1, tl.sum(e * e, 0))

    lift = 1.0 + ((i * _SPREAD) & 0xFFFF).to(tl.float32) * dither
    hit = mask & (tl.abs(e) >= tl.load(knob + FLOOR) * lift)
    count = tl.sum(hit.to(tl.int32), 0)
    tl.store(spans + 2 * p + 1, count)
    if count > 0:
        first = tl.atomic_add(counter, count.to(tl.int64), sem="relaxed")
        slot = first + (tl.cumsum(hit.to(tl.int32), 0) - 1)
        tl.store(index + slot, i, hit & (slot < room))
        tl.store(value + slot, e, hit & (slot < room))
        tl.store(spans + 2 * p, first.to(tl.int32))


@triton.jit
def _rank(run, index, element):
    """How many of a run's entries lie before `element`. A dense run has no index."""
    count, at = tl.load(run + COUNT), tl.load(run + INDEX_AT)
    low = tl.minimum(tl.maximum(element - tl.load(run + FIRST), 0), count)
    if at >= 0:
        low, high = count * 0, count
        while low < high:
            middle = (low + high) >> 1
            before = tl.load(index + at + middle) < element
            low, high = tl.where(before, middle + 1, low), tl.where(before, high, middle)
    return low


@triton.jit(do_not_specialize=["stamp"])
def add(
    parts, table, knobs, xs, es, first_runs, runs, scales, index, values, stamps, stamp,
    PURPOSE: tl.constexpr,
):  # fmt: skip
    """Add, in order, the entries that a tensor's runs have in one segment; or copy them from e.

    A second launch with the same `stamp` adds nothing.
    """
    p = tl.program_id(0)
    t, lo = tl.load(parts + 2 * p), tl.load(parts + 2 * p + 1).to(tl.int64)
    row, alpha = table + t * COLUMNS, tl.load(knobs + t * KNOBS + ALPHA)
    address, kind, start = tl.load(row + ADDRESS), tl.load(row + KIND), tl.load(row + START)
    r, last = tl.load(first_runs + t), tl.load(first_runs + t + 1)
    if PURPOSE != FROM_E:
        r = tl.where(tl.load(stamps + p) == stamp, last, r)
        tl.debug_barrier()  # Every thread must have read the old stamp.
        tl.store(stamps + p, stamp)
    while r < last:
        run, scale = runs + r * FIELDS, tl.load(scales + r)
        done, end = _rank(run, index, lo), _rank(run, index, lo + SEGMENT)
        index_at, first = tl.load(run + INDEX_AT), tl.load(run + FIRST)
        own = values + tl.load(run + VALUES_AT)
        while done < end:
            j = done + tl.arange(0, STRIDE)
            mask = j < end
            i = (first + j).to(tl.int32)
            if index_at >= 0:
                i = tl.load(index + index_at + j, mask, 0)
            e = tl.load(es + start + i, mask, 0.0)
            if PURPOSE == FROM_E:
                tl.store(own + j, e, mask)
            else:
                x, value = tl.load(xs + start + i, mask, 0.0), tl.load(own + j, mask, 0.0)
                before = _rounded(x + alpha * e, kind)
                if PURPOSE == TO_X:
                    by = _flushed(scale * _flushed(value))
                    x = tl.where(by == 0.0, x, _flushed(_flushed(x) + by))
                    tl.store(xs + start + i, x, mask)
                else:
                    e = e + scale * value
                    tl.store(es + start + i, e, mask)
                after, at = _rounded(x + alpha * e, kind), _place(row, i)
                moved = mask & (after != before)
                _store(address, kind, at, after + (_load(address, kind, at, moved) - before), moved)
            done += STRIDE
        tl.debug_barrier()  # The next run may give the same element to another thread.
        r += 1
