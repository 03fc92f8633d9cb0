"""The Numba passes against the same passes in torch operations."""

import numpy as np
import pytest
import torch

from thinwire.compress.compressor import Compressor
from thinwire.compress.entries import Blocks
from thinwire.compress.fused import FusedPasses, passes_for
from thinwire.compress.passes import TorchPasses
from thinwire.compress.rules import RULES

SHAPES = [(8, 3, 5, 5), (), (0,), (33,), (70, 70)]
COEFFICIENTS = np.float32(
    [[1, 0, 0.25, 2], [1, 0, 0, 0], [1, 0, 0, 0], [2, 0.01, 0.5, 1], [1, 0, 1, 0]]
)


def trained(kind, rule, layout=torch.contiguous_format):
    generator = torch.Generator().manual_seed(0)
    weights = [torch.zeros(shape) for shape in SHAPES]
    weights[0] = weights[0].contiguous(memory_format=layout)
    passes, compressor = kind(weights), Compressor(RULES[rule])
    blocks = Blocks.whole(passes.residual.sizes)
    for step in range(6):
        for w in weights:
            w += torch.randn(w.shape, generator=generator)
        assert list(passes.edited()) == [True, True, False, True, True]
        assert not passes.accumulate(COEFFICIENTS).any()
        if step == 3:
            update = np.empty(blocks.size, np.float32)
            passes.drain(blocks, update)
        else:
            update = compressor.compress(passes.residual, blocks, 400).entries
            passes.add([(update, -1)], blocks, shared=False)
        passes.add([(update, 0.3), (update, 0.7)], blocks, shared=True)
        assert not passes.edited().any()
    return [*weights, passes.shared, passes.errors, passes.lead]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_both_forms_give_the_same_bits(rule, layout):
    for fused, plain in zip(
        trained(FusedPasses, rule), trained(TorchPasses, rule, layout), strict=True
    ):
        assert torch.equal(fused, plain)


@pytest.mark.parametrize("kind", [FusedPasses, TorchPasses])
def test_a_change_that_is_not_finite_is_reported_and_dropped(kind):
    weights = [torch.zeros(40), torch.zeros(40)]
    passes = kind(weights)
    weights[1][:3] = torch.tensor([torch.nan, torch.inf, 2.0])
    assert list(passes.accumulate(np.float32([[1, 0, 0, 0]] * 2))) == [False, True]
    assert passes.errors.tolist() == [0] * 42 + [2] + [0] * 37
    assert weights[1].isfinite().all()


def test_only_plain_weights_take_the_fused_passes():
    assert isinstance(passes_for([torch.zeros(2, 3)]), FusedPasses)
    assert isinstance(passes_for([torch.zeros(2, 3).t()]), TorchPasses)
    assert isinstance(passes_for([torch.zeros(2), torch.zeros(2).half()]), TorchPasses)
