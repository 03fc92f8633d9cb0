"""What a step adds to the plain loop: processor time on the CPU, and work on other devices.

    python benchmarks/devices.py [time] [counts]

Ranks are threads, at ratio 1,000. The times are those of one rank's training thread. The counts
need no GPU: they come from the tests' pretend device, and from Triton's interpreter.
"""

import copy
import statistics
import sys
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from thinwire.lab.models import Transformer, build_model
from thinwire.lab.simulate import Rank, simulate
lazy from tests.weights import devices
lazy from thinwire.weights.backends.cuda import TritonPasses

sys.path.append(str(Path(__file__).parents[1]))

RATIO, SETTLING, STEPS = 1000, 10, 15


def added_seconds(first: nn.Module, dtype: torch.dtype) -> float:
    def script(me: Rank) -> float:
        model = copy.deepcopy(first).to(dtype)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
        size, random = sum(map(torch.numel, model.parameters())), torch.Generator()
        noise = torch.randn(2 * size, generator=random.manual_seed(me.rank)).to(dtype)

        def step() -> float:
            at = int(torch.randint(size, (), generator=random))
            for weight in model.parameters():
                weight.grad = noise[at : (at := at + weight.numel())].view(weight.shape)
            began = time.thread_time()
            optimizer.step()
            return time.thread_time() - began

        plain = statistics.median(step() for _ in range(STEPS))
        me.attach(model, optimizer, ratio=RATIO, schedule=False)
        return statistics.median([step() for _ in range(SETTLING + STEPS)][SETTLING:]) - plain

    return statistics.mean(simulate(2, script))


def times() -> None:
    for name, model in {
        "ResNet-18": build_model("resnet18", 3, 32),
        "AlexNet": build_model("alexnet", 3, 32),
        "Transformer": Transformer(4096, 512, 6, 8, 128),
    }.items():
        size = sum(map(torch.numel, model.parameters())) / 1e6
        single, *halves = (
            1000 * added_seconds(model, dtype)
            for dtype in (torch.float32, torch.bfloat16, torch.float16)
        )
        brain, half = (f"{ms:.1f} ms ({ms / single:.2f} times)" for ms in halves)
        print(
            f"{name}, {size:.1f}M: float32 {single:.1f} ms, bf16 {brain}, fp16 {half}", flush=True
        )


def work(
    first: nn.Module, ranks: int, steps: int, launches: Counter | None = None
) -> list[Counter]:
    """The counts of a plain step on rank 0, and of the last one with thinwire."""
    device = devices.pretend_device() if launches is None else torch.device("cpu")

    def script(me: Rank) -> list[Counter]:
        model, mode, counts = copy.deepcopy(first), devices.Counting(launches is not None), []
        place, random = "cpu" if me.rank else device, torch.Generator().manual_seed(me.rank)
        choose(TritonPasses if launches is not None and not me.rank else None)
        with nullcontext() if me.rank else mode:
            for module in model.modules():
                for name, weight in list(module.named_parameters(recurse=False)):
                    setattr(module, name, nn.Parameter(weight.detach().to(place, copy=True)))
            optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
            for step in range(2 + steps):
                if step == 2:
                    me.attach(model, optimizer, ratio=RATIO)
                tokens = torch.randint(64, (1, 4), generator=random).to(place)
                before = mode.counts + (launches or Counter())
                optimizer.zero_grad()
                functional.cross_entropy(model(tokens)[0], tokens[0]).backward()
                optimizer.step()
                counts.append(mode.counts + (launches or Counter()) - before)
            me.syncs[0].finish()
        return [counts[1], counts[-1] - counts[1]]

    with devices.chosen_by_thread() as choose:
        return simulate(ranks, script)[0]


def counts() -> None:
    devices.pretend_device()  # Autograd counts the devices at its first use.
    for width, depth, ranks in ((32, 1, 2), (32, 4, 6)):
        model = Transformer(64, width, depth, 4, 4)
        with devices.interpreted() as launches:
            _, added = work(model, ranks, 14, launches)
        total = added["kernels"] + added["operations"]  # The copies are among those.
        tensors = len([*model.parameters()])
        print(f"Triton, {tensors} tensors, {ranks} ranks: {total} launches, {added['waits']} waits")
    for width, depth, ranks in ((64, 2, 2), (64, 8, 6), (384, 6, 2), (512, 12, 2)):
        model = Transformer(64, width, depth, 4, 4)
        plain, added = work(model, ranks, 14)
        size, tensors = sum(map(torch.numel, model.parameters())), len([*model.parameters()])
        print(
            f"Torch, {size / 1e6:.1f}M in {tensors} tensors, {ranks} ranks: {added['operations']} "
            f"operations over the plain step's {plain['operations']}, and {added['waits']} waits",
            flush=True,
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:] or ("time", "counts"):
        {"time": times, "counts": counts}[part]()
