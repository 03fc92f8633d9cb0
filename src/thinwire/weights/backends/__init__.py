"""The dense passes, once for each kind of device."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch

from thinwire.compress.entries import Blocks, Entries
from thinwire.weights.backends.fused import FusedPasses
from thinwire.weights.backends.layout import layout_of
from thinwire.weights.backends.passes import Passes, TorchPasses


def passes_for(weights: Sequence[torch.Tensor]) -> Passes:
    """The fastest passes that can work on these tensors."""
    plain = all(w.is_cpu and w.dtype == torch.float32 and layout_of(w) for w in weights)
    if not plain:
        return TorchPasses(weights)
    warm_up()
    return FusedPasses(weights)


@cache
def warm_up() -> None:
    """Compile the CPU's kernels, or load them, so that no step has to."""
    passes, blocks = (
        FusedPasses([torch.zeros(1, dtype=torch.float32, device="cpu")]),
        Blocks.whole([1]),
    )
    passes.edited()
    passes.accumulate(np.zeros((1, 4), np.float32))
    dense = np.zeros(1, np.float32)
    entries = Entries(blocks.tensor, np.arange(2), np.zeros(1, np.int32), dense)
    updates = passes.add([(entries, 1.0), (dense, 1.0)], blocks, shared=True)
    for write in (*updates, *passes.drain(blocks, dense)):
        write()
