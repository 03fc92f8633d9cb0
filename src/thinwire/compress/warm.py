"""Compiles the kernels ahead of a run, so that no peer is kept waiting by a compiler."""

from functools import cache

import numpy as np

from thinwire.compress import wire
from thinwire.compress.compressor import Compressor
from thinwire.compress.entries import Blocks
from thinwire.compress.residual import HostResidual
from thinwire.compress.rules import EntropyRule


@cache
def warm_up() -> None:
    """Run a tiny round. One process on a machine compiles, and the others load its cache."""
    residual, blocks = HostResidual([64]), Blocks.whole([64])
    residual.values[:] = np.arange(64)
    residual.measure()
    quantised = Compressor(EntropyRule()).compress(residual, blocks, 16)
    wire.decode(wire.encode(quantised, blocks, blocks.tensor), blocks)
