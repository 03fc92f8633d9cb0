"""The Numba passes against the same passes in torch operations."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from thinwire.compress.compressor import Compressor
from thinwire.compress.entries import Blocks
from thinwire.compress.rules import RULES
from thinwire.weights.backends import passes_for
from thinwire.weights.backends.fused import FusedPasses
from thinwire.weights.backends.passes import TorchPasses
from thinwire.weights.replica import make

SHAPES = [(8, 31, 5, 5), (), (0,), (33,), (70, 70)]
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
            make(passes.drain(blocks, update))
        else:
            update = compressor.compress(passes.residual, blocks, 400).entries
            make(passes.add([(update, -1)], blocks, shared=False))
        make(passes.add([(update, 0.3), (update, 0.7)], blocks, shared=True))
        assert not passes.edited().any()
    return [*weights, *passes.x, *passes.e, *passes.lead]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_both_forms_give_the_same_bits(rule, layout):
    expected = trained(FusedPasses, rule)
    for kind in (FusedPasses, TorchPasses):
        assert all(map(torch.equal, trained(kind, rule, layout), expected, strict=False))


@pytest.mark.parametrize("kind", [FusedPasses, TorchPasses])
def test_persistence_is_the_product_of_a_change_and_the_lead(kind):
    weights = [torch.zeros(3000), torch.zeros(2)]
    passes = kind(weights)
    for change, expected in ((1, 0), (2, 3 * 2), (-1, -3 * 2)):
        for w in weights:
            w += change
        passes.accumulate(np.float32([[1, 0, 0, 3]] * 2))
        assert passes.persistence == expected * 3002


class HostWaits(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        waits = "cpu", "item", "tolist", "nonzero", "__bool__", "__float__", "__int__"
        self.count += getattr(func, "__name__", "") in waits
        return func(*args, **kwargs or {})


def test_waits_for_the_device_do_not_grow_with_the_tensors():
    counts = []
    for tensors in (2, 40):
        weights = [torch.zeros(50) for _ in range(tensors)]
        passes, blocks = TorchPasses(weights), Blocks.whole([50] * tensors)
        with HostWaits() as waits:
            passes.edited()
            torch._foreach_add_(weights, 1.0)
            passes.accumulate(np.float32([[1, 0, 0, 3]] * tensors))
            entries = passes.gather(np.ones(tensors), 10_000, 0.0)
            make(passes.add([(entries, -1)], blocks, shared=False))
        counts.append(waits.count)
    assert 0 < counts[0] == counts[1]


@pytest.mark.parametrize("kind", [FusedPasses, TorchPasses])
def test_a_change_that_is_not_finite_is_reported_and_dropped(kind):
    weights = [torch.zeros(40), torch.zeros(40)]
    passes = kind(weights)
    weights[1][:3] = torch.tensor([torch.nan, torch.inf, 2.0])
    assert list(passes.accumulate(np.float32([[1, 0, 0, 0]] * 2))) == [False, True]
    assert torch.cat(passes.e).tolist() == [0] * 42 + [2] + [0] * 37
    assert weights[1].isfinite().all()


def test_only_plain_weights_take_the_fused_passes():
    assert isinstance(passes_for([torch.zeros(2, 3)]), FusedPasses)
    assert isinstance(passes_for([torch.zeros(2, 3, 4, 5).movedim(-1, 1)]), FusedPasses)
    assert isinstance(passes_for([torch.zeros(2, 3).t()]), TorchPasses)
    assert isinstance(passes_for([torch.zeros(2), torch.zeros(2).half()]), TorchPasses)
