"""Compiles the kernels ahead of a run, so that no peer is kept waiting by a compiler."""

import os
import tempfile
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from thinwire.compress import wire
from thinwire.compress.compressor import Compressor
from thinwire.compress.entries import Blocks
from thinwire.compress.fused import FusedPasses
from thinwire.compress.rules import EntropyRule


@cache
def warm_up() -> None:
    """Run a tiny round. One process on a machine compiles, and the others load its cache."""
    # In a user namespace every user has id 0, so the home folder tells them apart.
    user = zlib.crc32(os.fsencode(os.environ.get("HOME", "")))
    with FileLock(Path(tempfile.gettempdir()) / f"thinwire-compile-{user}.lock"):
        passes, blocks = (
            FusedPasses([torch.arange(64, dtype=torch.float32, device="cpu")]),
            Blocks.whole([64]),
        )
        passes.edited()
        passes.accumulate(np.array([[1, 0, 0, 0]], np.float32))
        passes.residual.measure()
        quantised = Compressor(EntropyRule()).compress(passes.residual, blocks, 16)
        update = wire.decode(wire.encode(quantised, blocks, blocks.tensor), blocks)
        values = wire.dense_message(64)[1]
        passes.drain(blocks, values)
        passes.add([(update, 1.0), (values, 1.0)], blocks, shared=True)
