"""The processor time and the memory of a round, beside `torch.topk`, on one thread.

    python benchmarks/codec.py [RATIO]

A round here is all that one of four ranks does: look for writes, take in the optimizer's change,
select, encode, and decode and apply four messages.
"""

import statistics
import sys
import tracemalloc

import numpy as np
import torch
from harness import seconds

from thinwire.compress import wire
from thinwire.compress.compressor import Compressor
from thinwire.compress.entries import Blocks
from thinwire.compress.rules import RULES
from thinwire.compress.warm import warm_up
from thinwire.lab.models import build_model
from thinwire.weights.corrections import overshoot
from thinwire.weights.replica import Replica

WORKERS, ROUNDS = 4, 24


def measure(shapes: list, rule: str, ratio: float) -> tuple[float, float, float]:
    """A round's seconds, `torch.topk`'s, and the peak memory in float32 copies of the weights."""
    weights = {str(i): torch.randn(shape) for i, shape in enumerate(shapes)}
    size = sum(weight.numel() for weight in weights.values())
    values, ours, theirs, messages = torch.randn(size), [], [], []
    tracemalloc.start()  # Sees NumPy's and Numba's arrays, which is all that a round allocates.
    replica, compressor = Replica(weights, 1 / WORKERS), Compressor(RULES[rule])
    passes, blocks = replica.passes, Blocks.whole(replica.sizes)
    coefficients = np.tile(np.float32([1, 0, 0, 3]), (len(weights), 1))

    def exchange() -> None:
        replica.accumulate(coefficients)
        quantised = compressor.compress(passes.residual, blocks, 4 * size / ratio, overshoot(ratio))
        messages.append(wire.encode(quantised, blocks, blocks.tensor))
        passes.add([(quantised.entries, -1.0)], blocks, shared=False)
        del messages[:-WORKERS]  # Earlier ones stand in for the peers', with other positions.
        passes.add([(wire.decode(m, blocks), 1 / WORKERS) for m in messages], blocks, shared=True)

    for number in range(ROUNDS):
        if number == WORKERS:
            copies = tracemalloc.get_traced_memory()[1] / (4 * size)
            tracemalloc.stop()
        took = seconds(replica.absorb)
        for weight in weights.values():
            weight.add_(torch.randn_like(weight), alpha=1e-3)
        ours.append(took + seconds(exchange))
        if number % 4 == 0:
            theirs.append(seconds(lambda: torch.topk(values, size // 100, sorted=False)))
    return statistics.mean(ours[WORKERS + 1 :]), statistics.median(theirs[1:]), copies


def main() -> None:
    torch.set_num_threads(1)
    warm_up()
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
