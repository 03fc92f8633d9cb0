"""Feeds damaged frames to every layer that reads them.

    python -m tests.fuzz [FRAMES] [SEED]

Numba's bounds checks are on, so a stray index is an IndexError. Anything but a clean refusal
or an update inside the model ends the program with an error.
"""

import os
import sys
import tracemalloc
from pathlib import Path

if __name__ == "__main__":  # Numba's cache does not know whether bounds were checked.
    os.environ["NUMBA_BOUNDSCHECK"] = "1"
    os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).parent / "__pycache__" / "bounds-checked")

import random

import numpy as np

from thinwire.compress import wire
from thinwire.compress.compressor import Compressor
from thinwire.compress.entries import Blocks, Entries
from thinwire.compress.residual import HostResidual
from thinwire.compress.rules import EntropyRule
from thinwire.errors import FrameError
from thinwire.net.links import Links
from thinwire.net.message import Assembler, Key, Message, Piece
from thinwire.rounds.notes import Note, seal, unseal

SIZES = [300, 0, 1, 37, 5000, 2]
LINK_HEADER = b"\x01" + bytes(8)
TUNNEL = b"\x10\x02\x00\x00\x00\x03\x00"  # From node 2 to node 0.
HEARTBEAT = b"\x08[[1,4,[2]],[2,1,[0,1]]]"
NEIGHBOURS = [{1, 2}, {0, 2}, {0, 1}]


class Nowhere:
    def send(self, peer, frame):
        return True


def receive(frame):
    links = Links(0, "abc", Nowhere(), 60)
    links.connect(NEIGHBOURS)
    try:
        return links.receive(1, frame)
    finally:
        links.to.clear()  # They refer to each other, and their garbage would count in the peak.


def sound_frames():
    """Frames with the blocks that they are read against, which may be of another model."""
    rng, blocks, frames = np.random.default_rng(0), Blocks.whole(SIZES), []
    for budget in (8, 30, 100, 400, 3000):
        residual = HostResidual(SIZES)
        residual.values[:] = rng.standard_cauchy(blocks.size)
        residual.measure()
        quantised = Compressor(EntropyRule()).compress(residual, blocks, budget)
        message = wire.encode(quantised, blocks, blocks.tensor)
        frames += [(message, blocks)] * 3 + [(message, Blocks.whole([2**31 - 1] * 6))]
    for dtype in (np.float32, np.float64):
        (message, values), small = wire.dense_message(40, dtype), Blocks.whole([8, 0, 30, 2])
        values[:] = rng.normal(size=40) * np.repeat([1, 1, 0, 1], small.hi)
        frames += [(bytes(message), small), (bytes(wire.trimmed(message, small)), small)]
    for update, against in [*frames, (wire.EMPTY, blocks)]:
        for notes in ({}, {}, {1: Note(done=True)}):
            payload, mark = seal(update, notes, 1)
            piece = Piece(Key(0, 1, 7), mark, 0, 0, 0, len(payload), memoryview(payload))
            yield TUNNEL * bool(notes) + LINK_HEADER + piece.header(0) + payload, against


def damage(frame, chance):
    data = bytearray(frame)
    for _ in range(chance.choice((1, 1, 2, 8))):
        # Most damage goes where the counts and parameters are.
        at = min(chance.choice((23, 23, 0)) + int(chance.expovariate(1 / 30)), len(data))
        at = chance.randrange(len(data) + 1) if chance.random() < 0.3 else at
        kind = chance.randrange(6)
        if kind < 2 and at < len(data):
            data[at] ^= 1 << chance.randrange(8)
        elif kind == 2:
            del data[at:]
        elif kind == 3:
            data[at:at] = chance.randbytes(chance.randrange(1, 9))
        else:
            data[at : at + 6] = chance.choice((bytes(6), b"\xff" * 6, chance.randbytes(6)))
    return bytes(data)


def read(frame, blocks):
    """Whether the frame decoded."""
    if not (contents := receive(frame)):
        return False
    piece = Piece.parse(contents)
    if (payload := Assembler().add(piece)) is None:
        return False
    update = wire.decode(unseal(Message(piece.key, piece.mark, payload, 0.0))[0], blocks)
    if isinstance(update, Entries):
        assert (update.index >= 0).all()
        assert (update.index < np.repeat(blocks.hi[update.tensor], update.counts)).all()
        update = update.value
    else:
        assert len(update) == blocks.size
    assert np.isfinite(update).all()
    return True


def fuzz(count, seed):
    frames, chance, decoded = list(sound_frames()), random.Random(seed), 0
    assert all(read(*frame) for frame in frames if frame[1].size < 2**31)
    frames += [(HEARTBEAT, Blocks.whole(SIZES))] * 6
    tracemalloc.start()
    for _ in range(count):
        frame, blocks = chance.choice(frames)
        try:
            decoded += read(damage(frame, chance), blocks)
        except FrameError:
            continue
    peak = tracemalloc.get_traced_memory()[1]
    print(f"{count} frames: {decoded} decoded, {count - decoded} refused; peak {peak} bytes")
    assert 0 < decoded < count
    assert peak < 2**20


if __name__ == "__main__":
    fuzz(*[*map(int, sys.argv[1:]), *[20_000, 0][len(sys.argv) - 1 :]])
