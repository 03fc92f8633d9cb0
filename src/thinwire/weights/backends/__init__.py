"""The dense passes, once for each kind of device."""

from collections.abc import Sequence

import torch

from thinwire.weights.backends.fused import FusedPasses
from thinwire.weights.backends.layout import layout_of
from thinwire.weights.backends.passes import Passes, TorchPasses


def passes_for(weights: Sequence[torch.Tensor]) -> Passes:
    """The fastest passes that can work on these tensors."""
    plain = all(w.is_cpu and w.dtype == torch.float32 and layout_of(w) for w in weights)
    return FusedPasses(weights) if plain else TorchPasses(weights)
