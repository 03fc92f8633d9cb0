"""A small training job whose ranks each have another back end.

python -m tests.weights.job   # Runs it with rank 0 on the pretend device.
"""

import copy
from contextlib import nullcontext

import numpy as np
import torch
from torch import nn

from tests.weights.devices import Counting, chosen_by_thread, pretend_device
from thinwire.compress.compressor import Compressor
from thinwire.compress.entries import Blocks
from thinwire.compress.rules import EntropyRule
from thinwire.lab.simulate import simulate
from thinwire.weights.backends.fused import FusedPasses
from thinwire.weights.backends.paged import TorchPasses


def steps(passes, weights, count, ranks=2, ratio=100, floor=None):
    """Yields before and after each step's dense work."""
    blocks, compressor = Blocks.whole(passes.residual.sizes), Compressor(EntropyRule())
    random, rows = torch.Generator().manual_seed(0), np.float32([[1, 0, 0, 1]] * len(weights))
    for _ in range(count):
        changes = [torch.randn(w.shape, generator=random).to(w) for w in weights]
        yield
        assert not passes.edited().any()
        torch._foreach_add_(weights, changes)
        passes.accumulate(rows)
        if floor is None:
            entries = compressor.compress(passes.residual, blocks, 4 * blocks.size / ratio).entries
        else:  # A search starts from sums, which devices round differently.
            entries = passes.residual.gather(np.full(len(weights), floor), blocks.size, 0.0)
        for updates, shared in (([(entries, -1)], False), ([(entries, 1 / ranks)] * ranks, True)):
            for write in passes.add(updates, blocks, shared):
                write()
        yield


def assert_ranks_agree(ranks, dtype, length=4, **options):
    """Train on a back end and a device for each rank, and compare x itself after every step."""
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(20, 110), nn.Tanh(), nn.Linear(110, 3, bias=False)).to(dtype)

    def script(me):
        (kind, device), made, seen = ranks[me.rank], [], []
        choose(lambda weights: made.append(kind(weights)) or made[-1])
        model, random = copy.deepcopy(first), torch.Generator().manual_seed(me.rank)
        with Counting() if device.type == "pretend" else nullcontext():
            for layer in model:
                for name, weight in list(layer.named_parameters()):
                    setattr(layer, name, nn.Parameter(weight.detach().to(device)))
            optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
            sync = me.attach(model, optimizer, **options)
            for _ in range(length):
                optimizer.zero_grad()
                inputs = torch.randn(8, 20, generator=random).to(device, dtype)
                model(inputs).square().mean().backward()
                optimizer.step()
                model.state_dict()  # Applies the round.
                seen.append(b"".join(x.cpu().numpy().tobytes() for x in made[-1].x))
            sync.finish()
            return [*seen, [weight.detach().cpu().tolist() for weight in model.parameters()]]

    with chosen_by_thread() as choose:
        results = simulate(len(ranks), script)
    assert len(set(results[0][:-1])) == length, "the shared weights did not move"
    assert all(result == results[0] for result in results)


def work_of_a_step(tensors, ranks):
    """The operations and the waits on the pretend device, for a model of a fixed size."""
    with Counting() as mode:
        weights = [torch.zeros(102_400 // tensors, device=pretend_device()) for _ in range(tensors)]
        run = steps(TorchPasses(weights), weights, 1, ranks, floor=2.0)
        next(run)
        mode.counts.clear()
        next(run)
    return mode.counts


if __name__ == "__main__":
    ranks = [(TorchPasses, pretend_device()), (FusedPasses, torch.device("cpu"))]
    assert_ranks_agree(ranks, torch.bfloat16, ratio=20)
    assert_ranks_agree(ranks, torch.float32, ratio=1)
    assert_ranks_agree(ranks, torch.float16, ratio=20, rule="paper")
    print("agreed")
    few, many = work_of_a_step(2, 2), work_of_a_step(100, 9)
    print("the same work" if few == many and few["waits"] else (few, many))
