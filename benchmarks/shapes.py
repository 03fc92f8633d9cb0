"""Every way in, on models of awkward shapes: two ranks on loopback, with default settings.

    python benchmarks/shapes.py [--record] [SHAPE[:WAY,...] ...]

"start" runs from the call to the second forward pass, so it has the probe, the check of the
weights and the first round. "end" has the last step and `finish()`. start.py times the imports.
"""

import statistics
import sys
import tempfile
import time
import warnings
from itertools import pairwise

import records
import torch
import torch.distributed as dist
from harness import on_ranks, run
from torch import nn
from ways import BATCH, FRAMEWORKS, Task, examples

from thinwire.lab.models import build_model


class Lookup(nn.EmbeddingBag):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return super().forward((1e6 * images[:, 0, 0]).long() % self.num_embeddings)


def dense(*widths: int) -> nn.Module:
    layers = (layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh()))
    return nn.Sequential(nn.Flatten(), nn.AdaptiveAvgPool1d(widths[0]), *layers)


SHAPES = {  # How to build each, and its steps.
    "10k-weights": (lambda: dense(192, 50, 10), 200),
    "2000-tensors": (lambda: dense(*[16] * 1001), 30),
    "channels-last": (
        lambda: build_model("alexnet", 3, 32).to(memory_format=torch.channels_last),
        20,
    ),
    "embedding-32M": (lambda: Lookup(1_000_000, 32), 12),
    "100M-weights": (lambda: dense(*[3072] * 11, 2048), 8),
}
WAYS = {"alone": ("attach", "none"), "ddp": ("attach", "ddp")} | {
    name: (name, "thinwire") for name in FRAMEWORKS
}


def work(rank: int, jobs: list[tuple[str, str]]) -> list[dict]:
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    for name in dict.fromkeys(name for _, name in jobs):
        measure(SHAPES["10k-weights"][0], 4, name)  # Imports.
    return [{"shape": shape, "way": name} | measure(*SHAPES[shape], name) for shape, name in jobs]


def measure(build, steps: int, name: str) -> dict:
    task, rows = Task(build, time.perf_counter), examples(2 * BATCH * steps)
    framework, way = WAYS[name]
    with tempfile.TemporaryDirectory() as folder:
        dist.barrier()
        began = time.perf_counter()
        FRAMEWORKS[framework](task, rows, way, folder)
        ended = time.perf_counter()
    step = statistics.median(b - a for a, b in pairwise(task.marks[steps // 2 :]))
    times = {"start": task.marks[1] - began, "step": step, "end": ended - task.marks[-1]}
    return {key: round(seconds, 5) for key, seconds in times.items()}


def main() -> None:
    wanted = [word.partition(":") for word in sys.argv[1:] if word != "--record"]
    jobs = [
        (shape, way)
        for shape, _, ways in wanted or [(shape, "", "") for shape in SHAPES]
        for way in (ways.split(",") if ways else WAYS)
    ]
    for row in on_ranks(2, work, jobs)[0]:
        print(
            f"{row['shape']:14} {row['way']:11} start {row['start']:5.2f} s, "
            f"step {1000 * row['step']:7.1f} ms, end {row['end']:5.2f} s"
        )
        if "--record" in sys.argv:
            records.append("shapes", row)


if __name__ == "__main__":
    run(main)
