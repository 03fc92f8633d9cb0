import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from thinwire.compress import wire
from thinwire.compress.entries import Blocks, Entries
from thinwire.compress.quantise import quantise
from thinwire.errors import FrameError

BLOCKS = Blocks.whole([4, 2**31 - 1])
ENTRIES = Entries(
    np.array([0, 1]),
    np.array([0, 2, 6]),
    np.array([0, 3, 5, 6, 7, 2**31 - 2], np.int32),
    np.array([0.5, -0.5, 1, -3, 201, 1], np.float32),
)
STORED = Path(__file__).parents[1] / "stored" / "message-1.hex"


def encoded():
    return wire.encode(quantise(ENTRIES, np.array([0.5, 1]), BLOCKS), BLOCKS, BLOCKS.tensor)


def test_format_1_is_fixed_to_the_bit():
    assert encoded().hex() == STORED.read_text().strip()
    decoded = wire.decode(encoded(), BLOCKS)
    for field in ("tensor", "start", "index", "value"):
        np.testing.assert_array_equal(getattr(decoded, field), getattr(ENTRIES, field))


def test_dense_messages_are_lossless():
    message, values = wire.dense_message(3)
    values[:] = 1e-45, -3.4e38, 1 / 3
    assert wire.decode(bytes(message), Blocks.whole([1, 2])).tobytes() == values.tobytes()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_trimming_leaves_out_exactly_the_blocks_of_zeros(dtype):
    rng = np.random.default_rng(0)
    for _ in range(100):
        blocks = Blocks.whole(rng.integers(0, 9, rng.integers(1, 40)))
        moved = rng.random(len(blocks)) < rng.choice([0, 0.5, 1])
        message, values = wire.dense_message(blocks.size, dtype)
        values[:] = 0
        values[np.cumsum(blocks.hi)[moved & (blocks.hi > 0)] - 1] = np.finfo(dtype).tiny / 3
        shorter = wire.trimmed(message, blocks)
        decoded = wire.decode(bytes(shorter), blocks)
        assert decoded.dtype == dtype and decoded.tobytes() == values.tobytes()
        assert len(shorter) <= values.itemsize * blocks[moved].size + 8
        assert (shorter is message) == (blocks[moved].size == blocks.size)
    assert wire.trimmed(wire.EMPTY, BLOCKS) is wire.EMPTY


@pytest.mark.parametrize(
    ("name", "dtype", "trim"),
    [("float64", np.float64, False), ("trimmed", np.float32, True), ("both", np.float64, True)],
)
def test_dense_kinds_are_fixed_to_the_bit(name, dtype, trim):
    stored = tomllib.loads(STORED.with_name("message-1-dense.toml").read_text())[name]
    blocks, (message, values) = Blocks.whole([1, 2, 1]), wire.dense_message(4, dtype)
    values[:] = 0.1, 0, 0, -2
    assert bytes(wire.trimmed(message, blocks) if trim else message) == bytes.fromhex(stored)
    assert wire.decode(bytes.fromhex(stored), blocks).tobytes() == values.tobytes()
    for damaged in (stored[:-2], stored + "00", stored[:2], stored[:-4] + "ff7f"):
        with pytest.raises(FrameError, match="damaged"):
            wire.decode(bytes.fromhex(damaged), blocks)


def test_the_empty_message_has_no_entries():
    assert len(wire.decode(wire.EMPTY, BLOCKS).index) == 0


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda data: b"\x20" + data[1:], "format 2"),
        (lambda data: data[:-1], "damaged"),
        (lambda data: data + b"\0", "damaged"),
        (lambda data: b"", "empty"),
    ],
)
def test_other_formats_and_lengths_are_refused(change, says):
    with pytest.raises(FrameError, match=says):
        wire.decode(change(encoded()), BLOCKS)


def test_damaged_frames_are_refused_or_stay_in_bounds(request):
    command = [sys.executable, "-m", "tests.fuzz"]
    run = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert run.stdout.startswith("20000 frames") and run.returncode == 0, run.stderr
