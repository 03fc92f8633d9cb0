"""Bit streams, lowest bit first, and the one integer code that the wire format uses.

code(v, k, escape) splits v into q = v >> k and k low bits. It writes q zeros and a one while
q <= escape, as Rice's code does, and from there grows as Elias's gamma code does, so that one
long gap costs a logarithm. With k = escape = 0 it is the gamma code of v + 1.

Streams are padded with PADDING bytes, since each access touches eight. A reader never moves
the bytes that it touches past that, whatever the stream holds.
"""

import numpy as np

from thinwire.compress.native import floor_log2, helper, trailing_zeros

PADDING = 8
INVALID = 1 << 62  # What a damaged code reads as: it fails every range check.


@helper
def _window(stream: np.ndarray, byte: int) -> np.int64:
    at = np.uint64(byte)
    word = np.int64(0)
    for j in range(8):
        word |= np.int64(stream[at + np.uint64(j)]) << (8 * j)
    return word


@helper
def put(stream: np.ndarray, at: int, value: int, width: int) -> int:
    """Write `value` in `width` <= 55 bits at bit `at` of a zeroed stream; return the next bit."""
    byte = np.uint64(at >> 3)
    word = np.int64(stream[byte]) | (value << (at & 7))
    for j in range(8):
        stream[byte + np.uint64(j)] = (word >> (8 * j)) & 255
    return at + width


@helper
def get(stream: np.ndarray, at: int, width: int) -> int:
    """The `width` <= 55 bits at bit `at`; zeros past the end."""
    byte = min(at >> 3, len(stream) - PADDING)
    return (int(_window(stream, byte)) >> (at & 7)) & ((1 << width) - 1)


@helper
def code_length(value: int, k: int, escape: int) -> int:
    """The bits in code(value, k, escape)."""
    q = value >> k
    return k + 1 + (q if q <= escape else escape + 2 * floor_log2(q - escape + 1))


@helper
def put_code(stream: np.ndarray, at: int, value: int, k: int, escape: int) -> int:
    """Write code(value, k, escape) for value < 2**32; return the next bit."""
    q, low = value >> k, value & ((1 << k) - 1)
    if q <= escape:
        return put(stream, at, (low << 1 | 1) << q, q + 1 + k)
    rest = q - escape + 1
    width = floor_log2(rest)
    at = put(stream, at + escape + width, (rest - (1 << width)) << 1 | 1, width + 1)
    return put(stream, at, low, k)


@helper
def get_code(stream: np.ndarray, at: int, k: int, escape: int) -> tuple[int, int]:
    """Read code(value, k, escape) for k <= 31; return the value, or INVALID, and the next bit."""
    word = get(stream, at, 55)
    zeros = trailing_zeros(word)
    if zeros <= escape:
        return zeros << k | (word >> (zeros + 1)) & ((1 << k) - 1), at + zeros + 1 + k
    width = zeros - escape
    if width + k > 32:
        return INVALID, at
    at += zeros + 1
    q = (1 << width | get(stream, at, width)) + escape - 1
    return q << k | get(stream, at + width, k), at + width + k


@helper
def fold(value: int) -> int:
    """0, -1, 1, -2, ... as 0, 1, 2, 3, ..."""
    return 2 * value if value >= 0 else -2 * value - 1


@helper
def unfold(value: int) -> int:
    """The inverse of `fold`."""
    return (value >> 1) ^ -(value & 1)
