"""The dense passes, once for each kind of device."""

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import cache

import numpy as np
import torch

from thinwire.compress.entries import Blocks
from thinwire.compress.residual import DITHER
from thinwire.weights.backends.composite import CompositePasses, Member
from thinwire.weights.backends.fused import FusedPasses
from thinwire.weights.backends.paged import TorchPasses
from thinwire.weights.backends.passes import Passes
lazy from thinwire.weights.backends.cuda import TritonPasses

Kind = Callable[[Sequence[torch.Tensor]], Passes]
_CPU = torch.device("cpu")


def passes_for(weights: Sequence[torch.Tensor]) -> Passes:
    """The fastest passes that can work on these tensors, with their kernels compiled."""
    groups: dict[tuple[Kind, Hashable], list[int]] = {}
    for t, weight in enumerate(weights):
        groups.setdefault(_group_of(weight), []).append(t)
    members = [
        Member(kind([weights[t] for t in tensors]), np.array(tensors))
        for (kind, _), tensors in groups.items()
    ]
    return members[0].passes if len(members) == 1 else CompositePasses(members)


def warm_up(dtype: torch.dtype = torch.float32) -> None:
    """Compile the CPU's kernels for weights of this type, or load them, so that no step has to."""
    _group_of(torch.zeros(1, dtype=dtype, device="cpu"))


def _group_of(weight: torch.Tensor) -> tuple[Kind, Hashable]:
    """The back end for a tensor, and what other tensors must share with it to join it there."""
    if FusedPasses.takes(weight):
        _rehearse(FusedPasses, weight.device, weight.dtype)
        return FusedPasses, weight.dtype
    if weight.is_cuda and _triton_works(weight.device) and TritonPasses.takes(weight):
        return TritonPasses, weight.device
    _rehearse(TorchPasses, _CPU, torch.float32)  # For the host's part.
    return TorchPasses, (weight.device, weight.dtype)


@cache
def _triton_works(device: torch.device) -> bool:
    """Triton may be missing, lack a C compiler, or not know this GPU. Its results must be ours."""
    try:
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            if _rehearse(TritonPasses, device, dtype) != _rehearse(TorchPasses, _CPU, dtype):
                raise ArithmeticError(f"its results in {dtype} are not those of the CPU")
    except Exception as error:
        logging.getLogger("thinwire").warning(
            "Triton cannot be used on %s, so rounds will be slower: %r", device, error
        )
        return False
    return True


@cache
def _rehearse(kind: Kind, device: torch.device, dtype: torch.dtype) -> list[object]:
    """Make every pass on a small tensor, and return what came of them."""
    weight = torch.linspace(-1, 2, 2500, dtype=dtype, device="cpu").to(device)
    passes, blocks = kind([weight]), Blocks.whole([len(weight)])
    results: list[object] = [passes.edited().tolist()]
    passes.accumulate(np.array([[1.5, 0.25, 0, 0.75]], np.float32))
    passes.residual.measure()
    entries = passes.residual.gather(np.ones(1), blocks.size, DITHER)
    assert entries is not None
    dense = np.empty(blocks.size, np.float32)
    for write in passes.drain(blocks, dense):
        write()
    for write in passes.add([(entries, 0.3), (entries, 0.1), (dense, 0.7)], blocks, shared=True):
        write()
    results += [passes.edited().tolist(), passes.checksum(), weight.cpu().tolist()]
    passes.show([0])
    return results
