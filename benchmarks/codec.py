"""The processor time and the memory of a round, beside `torch.topk`, on one thread.

    python benchmarks/codec.py [RATIO]

A round here is all that one of four ranks does: look for writes, take in the optimizer's change,
select, encode, and decode and apply four messages.
"""

import statistics
import sys
import tracemalloc
from collections import deque

import numpy as np
import torch
from harness import seconds

from thinwire.compress import wire
from thinwire.compress.budget import budget_bytes
from thinwire.compress.compressor import Compressor
from thinwire.compress.entries import Blocks
from thinwire.compress.rules import RULES
from thinwire.compress.warm import warm_up
from thinwire.lab.models import build_model
from thinwire.weights import backends
from thinwire.weights.corrections import overshoot

WORKERS, ROUNDS = 4, 24


class Round:
    """One rank's work on some weights. Its own earlier messages stand in for its peers'."""

    def __init__(self, weights: list[torch.Tensor], rule: str, ratio: float) -> None:
        self.passes, self._compressor, self._ratio = (
            backends.passes_for(weights),
            Compressor(RULES[rule]),
            ratio,
        )
        self.passes.alpha[:] = 1 / WORKERS
        torch._foreach_copy_(self.passes.x, weights)
        self._blocks, self._messages = (
            Blocks.whole(self.passes.residual.sizes),
            deque(maxlen=WORKERS),
        )
        self._coefficients = np.tile(np.float32([1, 0, 0, 3]), (len(weights), 1))

    def __call__(self) -> None:
        passes, blocks, ratio = self.passes, self._blocks, self._ratio
        passes.edited()
        passes.accumulate(self._coefficients)
        budget = budget_bytes(blocks.size, ratio)
        quantised = self._compressor.compress(passes.residual, blocks, budget, overshoot(ratio))
        self._messages.append(wire.encode(quantised, blocks, blocks.tensor))
        received = [(wire.decode(message, blocks), 1 / WORKERS) for message in self._messages]
        for updates, shared in (([(quantised.entries, -1.0)], False), (received, True)):
            for write in passes.add(updates, blocks, shared):
                write()


def measure(shapes: list, rule: str, ratio: float) -> tuple[float, float, float]:
    """A round's seconds, `torch.topk`'s, and the peak memory in float32 copies of the weights."""
    weights = [torch.randn(shape) for shape in shapes]
    size = sum(weight.numel() for weight in weights)
    values, ours, theirs = torch.randn(size), [], []
    tracemalloc.start()  # Sees NumPy's and Numba's arrays, which is all that a round allocates.
    work = Round(weights, rule, ratio)
    for number in range(ROUNDS):
        if number == WORKERS:
            copies = tracemalloc.get_traced_memory()[1] / (4 * size)
            tracemalloc.stop()
        for weight in weights:
            weight.add_(torch.randn_like(weight), alpha=1e-3)
        ours.append(seconds(work))
        if number % 4 == 0:
            theirs.append(seconds(lambda: torch.topk(values, size // 100, sorted=False)))
    return statistics.mean(ours[WORKERS + 1 :]), statistics.median(theirs[1:]), copies


def main() -> None:
    torch.set_num_threads(1)
    warm_up()
    backends.warm_up()
    ratio = float(sys.argv[1]) if sys.argv[1:] else 300.0
    resnet = [parameter.shape for parameter in build_model("resnet18", 3, 32).parameters()]
    for name, shapes, rule in [
        *(("ResNet-18, 11M", resnet, rule) for rule in RULES),
        ("one tensor, 11M", [(11_000_000,)], "entropy"),
        ("one tensor, 110M", [(110_000_000,)], "entropy"),
        ("2,000 tensors, 0.5M", [(256,)] * 2000, "entropy"),
    ]:
        ours, theirs, copies = measure(shapes, rule, ratio)
        print(
            f"{name:20} {rule:8} {1000 * ours:6.1f} ms, topk {1000 * theirs:6.1f} ms: "
            f"{theirs / ours:4.1f} times, {copies:.2f} copies",
            flush=True,
        )


if __name__ == "__main__":
    main()
