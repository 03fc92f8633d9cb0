"""What each integration sends, and what it adds to a step: a ResNet-8 on two ranks at ratio 100.

    python benchmarks/frameworks.py bytes
    python benchmarks/frameworks.py time

`bytes` reads the interfaces' counters on an emulated network, beside each framework's own DDP.
`time` runs unshaped, in turns, beside each framework with no exchange at all. A framework's
"added" time is what thinwire costs there, less what it costs in a plain loop, as a share of the
plain loop's step. Lightning and the Trainer log to TensorBoard every 50 steps.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
import warnings
from itertools import pairwise

import torch
import torch.distributed as dist
from harness import STEADY
from ways import BATCH, FRAMEWORKS, Task, examples

from thinwire.lab.emulator import emulate, switched
from thinwire.lab.launch import run_local
from thinwire.lab.models import build_model
from thinwire.lab.train import interface_bytes

RATIO, WARM_UP = 100, 20


def measure(name, way, meter, steps):
    """How far `meter` moves for each step once warm, and over the whole run: the ranks' mean."""
    task = Task(lambda: build_model("resnet8", 3, 32), meter, ratio=RATIO)
    rows = examples(2 * BATCH * (WARM_UP + steps + 1))
    with tempfile.TemporaryDirectory() as folder:
        dist.barrier()
        start = meter()
        FRAMEWORKS[name](task, rows, way, folder)
        dist.barrier()
    assert len(task.marks) == WARM_UP + steps + 1
    each = [b - a for a, b in pairwise(task.marks[WARM_UP:])]
    usual = statistics.mean(each) if meter is interface_bytes else statistics.median(each)
    moved = torch.tensor([usual, meter() - start], dtype=torch.float64)
    dist.all_reduce(moved)
    return (moved / 2).tolist()


def count_bytes(args):
    yield f"kB sent by a rank. The whole run has {WARM_UP + args.steps + 1} steps, start and end."
    yield "            a step: DDP  thinwire   fewer   whole: DDP  thinwire   fewer"
    for name in args.frameworks:
        (usual, all_usual), (ours, all_ours) = (
            measure(name, way, interface_bytes, args.steps) for way in ("ddp", "thinwire")
        )
        yield (
            f"{name:11}{usual / 1e3:12.1f}{ours / 1e3:10.2f}{usual / ours:7.1f}x"
            f"{all_usual / 1e3:13.0f}{all_ours / 1e3:10.0f}{all_usual / all_ours:7.1f}x"
        )


def time_steps(args):
    names = list(dict.fromkeys(["attach", *args.frameworks]))
    times = {(name, way): [] for name in names for way in ("none", "thinwire")}
    for turn in range(args.repeats):
        for case in list(times)[:: -1 if turn % 2 else 1]:
            times[case].append(1e3 * measure(*case, time.perf_counter, args.steps)[0])
    yield f"ms for a step: medians of {args.repeats} turns of {args.steps} steps."
    yield f"{'':11}{'no exchange':>12}{'thinwire':>10}{'to attach':>11}{'added':>8}  (range)"
    plain = times["attach", "none"], times["attach", "thinwire"]
    for name in names:
        own = times[name, "none"], times[name, "thinwire"]
        added = [((b - a) - (d - c)) / d for a, b, c, d in zip(*own, *plain, strict=True)]
        alone, ours = map(statistics.median, own)
        yield (
            f"{name:11}{alone:12.1f}{ours:10.1f}{ours / statistics.median(plain[1]) - 1:+11.1%}"
            f"{statistics.median(added):+8.1%}  ({min(added):+.1%} to {max(added):+.1%})"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["bytes", "time"])
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=list(FRAMEWORKS))
    parser.add_argument("--steps", type=int, default=50, help=f"After {WARM_UP} to warm up.")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if "RANK" not in os.environ:
        command, env = [sys.executable, *sys.argv], STEADY
        if args.part == "time":
            raise SystemExit(run_local(command, 2, env))
        # The emulator's counters are exact up to this rate.
        raise SystemExit(emulate(switched(2, 100e6, 100e6), command, env))
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    for line in (count_bytes if args.part == "bytes" else time_steps)(args):
        if dist.get_rank() == 0:
            print(line, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
