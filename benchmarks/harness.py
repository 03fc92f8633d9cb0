"""What the benchmarks on emulated links share. Each runs its own file again, once for each rank."""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from thinwire.lab.emulator import emulate
from thinwire.lab.launch import run_local
from thinwire.lab.models import Transformer, build_model
from thinwire.route.topology import Topology

# One thread for each rank. Left to itself, glibc hands some variants' activations back to the
# kernel after each step and not others', which moves their times by a tenth or more.
STEADY = {
    "OMP_NUM_THREADS": "1",
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
}


def on_ranks(network: Topology | int, work: Callable[..., Any], *args: Any) -> list[Any]:
    """Each rank's `work(rank, *args)`. The arguments and the results go through JSON.

    A number in place of a network means so many ranks on loopback.
    """
    with tempfile.TemporaryDirectory() as folder:
        job = json.dumps([work.__name__, args, folder])
        command, env = [sys.executable, sys.argv[0]], STEADY | {"BENCHMARK_JOB": job}
        if isinstance(network, int):
            workers, code = network, run_local(command, network, env)
        else:
            workers, code = len(network.workers), emulate(network, command, env)
        if code:
            sys.exit(code)
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(workers)]


def run(main: Callable[[], None]) -> None:
    """Be the benchmark, or one of its ranks."""
    if "BENCHMARK_JOB" not in os.environ:
        return main()
    (name, args, folder), rank = json.loads(os.environ["BENCHMARK_JOB"]), os.environ["RANK"]
    result = getattr(sys.modules["__main__"], name)(int(rank), *args)
    Path(folder, rank).write_text(json.dumps(result))


class Job:
    """A model that trains on random data, for timing."""

    def __init__(self, name: str, batch: int, rank: int) -> None:
        torch.manual_seed(0)
        if name == "transformer":
            self.model: nn.Module = Transformer(128, 128, 6, 4, 128)
        elif name == "letters":  # The model of the accuracy benchmark's language task.
            self.model = Transformer(65, 64, 2, 4, 32)
        elif name == "mlp":
            blocks = ((nn.Linear(256, 256), nn.LayerNorm(256), nn.ReLU()) for _ in range(16))
            self.model = nn.Sequential(*(layer for block in blocks for layer in block))
        else:
            self.model = build_model(name, 3, 32)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9)
        if name == "letters":
            self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.dense_bytes = 4 * sum(parameter.numel() for parameter in self.model.parameters())
        self._name, self._batch, self._random = name, batch, torch.Generator().manual_seed(rank)

    def forward(self) -> torch.Tensor:
        batch, random = self._batch, self._random
        if self._name in ("transformer", "letters"):
            shape = (batch, 128 if self._name == "transformer" else 32)
            inputs = torch.randint(65, shape, generator=random)
        else:
            shape = (batch, 256) if self._name == "mlp" else (batch, 3, 32, 32)
            inputs = torch.rand(shape, generator=random)
        logits = self.model(inputs).flatten(0, -2)
        return functional.cross_entropy(
            logits, torch.randint(10, logits.shape[:1], generator=random)
        )

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.forward().backward()
        self.optimizer.step()


def seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def interleaved(
    steps: Mapping[str, Callable[[], None]], barrier: Callable[[], Any], turns: int, length: int
) -> dict[str, list[float]]:
    """The variants take turns. Each turn gives the mean of `length` steps, after one untimed."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(turns):
        for name, step in steps.items():
            barrier()
            step()
            times[name].append(statistics.mean(seconds(step) for _ in range(length)))
    return times


def slowest(ranks: list[dict[str, list[float]]], name: str) -> list[float]:
    """For each turn, the time of the slowest rank, which is the run's."""
    return [max(turn) for turn in zip(*(rank[name] for rank in ranks), strict=True)]


def spread(times: list[float]) -> str:
    low, middle, high = (1000 * t for t in (min(times), statistics.median(times), max(times)))
    return f"{middle:.0f} ms ({low:.0f} to {high:.0f})"
