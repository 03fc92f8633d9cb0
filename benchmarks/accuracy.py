"""Accuracy beside real encoded bytes, on the yardstick: a ResNet-8 on CIFAR-10 for 1,200 steps.

    python benchmarks/accuracy.py --data DIR [NAME ...]

Runs are real processes, and all but PowerSGD's are `thinwire train`. Results are appended to a
file as they come, and runs that it already holds are skipped.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist
from harness import on_ranks, run
from peers import low_rank

from thinwire.lab.recipe import Recipe, load_data
from thinwire.lab.settings import Settings

ADAMW, SIXTEEN = "--optimizer adamw", "--workers 16 --batch 16 --steps 300"
RUNS = {  # A name, the options, and the number of seeds.
    "dense": ("--method ddp", 3),
    "100": ("--ratio 100", 1),
    "1000": ("--ratio 1000", 1),
    "300": ("--ratio 300", 3),
    "adamw-dense": (f"{ADAMW} --method ddp", 2),
    "adamw-1": (f"{ADAMW} --ratio 1", 2),
    "adamw-300": (f"{ADAMW} --ratio 300", 2),
    "late-100": ("--ratio 100 --late", 1),
    "every-4-100": ("--ratio 100 --sync-every 4", 1),
    "merge-50": ("--ratio 50 --pattern merge", 1),
    "16-dense": (f"{SIXTEEN} --method ddp", 1),
    "16-multicast-100": (f"{SIXTEEN} --ratio 100 --pattern multicast", 1),
    "16-merge-50": (f"{SIXTEEN} --ratio 50 --pattern merge", 1),
    "hook-16": ("--ratio 16 --method hook", 1),
    "powersgd-4": (4, 1),  # A number in place of options is PowerSGD's rank.
    "powersgd-1": (1, 1),
}


def power_sgd(rank: int, matrix_rank: int, seed: int, data: str) -> dict:
    settings = Settings(dataset="cifar10", data=data, seed=seed)
    recipe = Recipe(settings, load_data(settings), rank, 4)
    dist.init_process_group("gloo")
    ddp, state = low_rank(matrix_rank, recipe.model, timing=False)
    for step in range(settings.steps):
        recipe.step(step, ddp)
    ratio, _, values = state.compression_stats()
    ring = 2 * 3 / 4 * 4 * values
    return {"accuracy": rank or recipe.score(), "ratio": ratio, "bytes_sent": ring}


def train(options: str | int, seed: int, data: str) -> dict:
    if isinstance(options, int):
        return on_ranks(4, power_sgd, options, seed, data)[0]
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "thinwire", "train", "--dataset", "cifar10", "--quiet"]
        command += ["--data", data, "--out", out, "--seed", str(seed), "--workers", "4"]
        subprocess.run([*command, "--checkpoint-every", "0", *options.split()], check=True)
        result = json.loads(Path(out, "run.json").read_text())["result"]
    return {key: result[key] for key in ("accuracy", "ratio", "bytes_sent")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(RUNS))
    parser.add_argument("--data", required=True)
    parser.add_argument("--seeds", type=int, default=3, help="At most this many for each.")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_suffix(".jsonl"))
    args = parser.parse_args()
    args.results.touch()
    rows = [json.loads(line) for line in args.results.read_text().splitlines()]
    for name in args.names or RUNS:
        options, seeds = RUNS[name]
        for seed in range(min(seeds, args.seeds)):
            if not any((row["name"], row["seed"]) == (name, seed) for row in rows):
                rows.append({"name": name, "seed": seed} | train(options, seed, args.data))
                with args.results.open("a") as file:
                    print(json.dumps(rows[-1]), file=file)
        found = [row for row in rows if row["name"] == name]
        scores = ", ".join(f"{100 * row['accuracy']:.1f}" for row in found)
        mean, ratio, sent = (
            statistics.mean(row[key] for row in found)
            for key in ("accuracy", "ratio", "bytes_sent")
        )
        print(
            f"{name:18} {mean:.1%} ({scores})  ratio {ratio:.0f}  {sent / 1e6:.1f} MB", flush=True
        )


if __name__ == "__main__":
    run(main)
