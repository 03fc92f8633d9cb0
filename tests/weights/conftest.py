from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch

from tests.weights.devices import interpreted
from thinwire.weights.backends import cuda
from thinwire.weights.backends.composite import CompositePasses, Member
from thinwire.weights.backends.fused import FusedPasses
from thinwire.weights.backends.paged import TorchPasses

paged = partial(TorchPasses, page=3000)


def composite(weights):
    even, odd = np.arange(0, len(weights), 2), np.arange(1, len(weights), 2)
    return CompositePasses(
        [Member(FusedPasses(weights[::2]), even), Member(paged(weights[1::2]), odd)]
    )


BACKENDS = {
    "numba": (FusedPasses, "cpu"),
    "torch": (paged, "cpu"),
    "composite": (composite, "cpu"),
    "triton": (cuda.TritonPasses, "cpu"),
    "triton-gpu": (cuda.TritonPasses, "cuda"),
    "torch-gpu": (paged, "cuda"),
}
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def needs_gpu(test):
    return NEEDS_GPU[0](NEEDS_GPU[1](test))


@pytest.fixture(params=[pytest.param(n, marks=NEEDS_GPU * ("gpu" in n)) for n in BACKENDS])
def backend(request, monkeypatch):
    """Gives the passes over some CPU tensors, and those tensors as the back end has them."""
    kind, device = BACKENDS[request.param]
    monkeypatch.setattr(cuda, "BATCH", 5000)

    def build(weights):
        weights = [w.to(device) for w in weights]
        return kind(weights), weights

    build.name = request.param
    with ExitStack() as stack:
        if request.param == "triton":
            stack.enter_context(interpreted())
        yield build
