"""Compiles the kernels ahead of a run, so that no peer is kept waiting by a compiler."""

import os
import tempfile
import zlib
from functools import cache
from pathlib import Path

import numpy as np
from filelock import FileLock

from thinwire.compress import wire
from thinwire.compress.compressor import Compressor
from thinwire.compress.entries import Blocks
from thinwire.compress.residual import HostResidual
from thinwire.compress.rules import EntropyRule


@cache
def warm_up() -> None:
    """Run a tiny round. One process on a machine compiles, and the others load its cache."""
    # In a user namespace every user has id 0, so the home folder tells them apart.
    user = zlib.crc32(os.fsencode(os.environ.get("HOME", "")))
    with FileLock(Path(tempfile.gettempdir()) / f"thinwire-compile-{user}.lock"):
        residual, blocks = HostResidual([64]), Blocks.whole([64])
        residual.values[:] = np.arange(64)
        residual.measure()
        quantised = Compressor(EntropyRule()).compress(residual, blocks, 16)
        wire.decode(wire.encode(quantised, blocks, blocks.tensor), blocks)
