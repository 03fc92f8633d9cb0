"""How much of a round the schedule hides, and what a late round hides of a long round trip.

    python benchmarks/overlap.py [mlp resnet20 transformer late]

Two single-threaded ranks on shaped links. The ratio is set so that a round takes as long as the
forward pass. Variants take turns, and the figures are medians over the turns.
"""

import math
import random
import statistics
import sys
from functools import partial
from unittest import mock

import torch.distributed as dist
from harness import Job, interleaved, on_ranks, run, seconds, slowest, spread

import thinwire
from thinwire.control.order import order_of_use
from thinwire.lab.emulator import switched

RATE, PAYLOAD = 2e6, 0.93  # Headers take the rest.
BATCHES = {"mlp": 3072, "resnet20": 64, "transformer": 32}
ORDERS = {
    "schedule": order_of_use,
    "reverse": lambda *args: order_of_use(*args)[::-1],
    "random": lambda _, count: random.Random(0).sample(range(count), count),
}


def agreed(value: float) -> float:
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]


def time_variants(jobs: dict, syncs: dict, steps: dict, turns: int) -> dict:
    def barrier() -> None:
        for job in jobs.values():
            job.model.state_dict()  # No other variant's round is left on the link.
        dist.barrier()

    interleaved(steps, barrier, 1, 5)  # The order is learned in these steps.
    foils = {name: steps.pop(name) for name in ("reverse", "random") if name in steps}
    times = interleaved(steps | foils, barrier, 3, 3)
    for name, more in interleaved(steps, barrier, turns - 3, 3).items():
        times[name] += more
    for name, sync in syncs.items():
        # A step that spans the other variants' turns says nothing, and late rounds have no E.
        rows = [row for row in sync.stats()["schedule"][6:] if row["m"] < 2 * max(times[name])]
        times[f"{name} E"] = statistics.median([row["E"] for row in rows] or [math.nan])
        times[f"{name} transfers"] = rows[-1]["transfers"] if rows else 1
        sync.finish()
    return times


def hide(rank: int, model: str) -> dict:
    dist.init_process_group("gloo")
    jobs = {name: Job(model, BATCHES[model], rank) for name in ("compute", "no schedule", *ORDERS)}
    jobs["compute"].step()
    forward = agreed(statistics.median(seconds(jobs["compute"].forward) for _ in range(5)))
    ratio = jobs["compute"].dense_bytes / (forward * RATE / 8 * PAYLOAD)
    syncs = {
        name: thinwire.attach(job.model, job.optimizer, ratio=ratio, schedule=name in ORDERS)
        for name, job in list(jobs.items())[1:]
    }

    def step(name: str) -> None:
        with mock.patch("thinwire.control.order.order_of_use", ORDERS.get(name)):
            jobs[name].step()

    times = time_variants(jobs, syncs, {name: partial(step, name) for name in jobs}, turns=11)
    return times | {"forward": forward, "ratio": ratio}


def late(rank: int) -> dict:
    dist.init_process_group("gloo")
    batch = 32
    for _ in range(2):  # Toward 200 ms of compute.
        trial = Job("resnet20", batch, rank)
        took = statistics.median(seconds(trial.step) for _ in range(7))
        batch = round(agreed(batch * 0.2 / took))
    jobs = {name: Job("resnet20", batch, rank) for name in ("compute", "on time", "late")}
    syncs = {
        name: thinwire.attach(job.model, job.optimizer, ratio=100, late=name == "late")
        for name, job in list(jobs.items())[1:]
    }
    return time_variants(jobs, syncs, {name: job.step for name, job in jobs.items()}, turns=8)


def added(ranks: list[dict], name: str) -> float:
    """The median of what a variant adds to compute alone in the same turn."""
    pairs = zip(slowest(ranks, name), slowest(ranks, "compute"), strict=False)
    return statistics.median(took - alone for took, alone in pairs)


def main() -> None:
    for model in sys.argv[1:] or [*BATCHES, "late"]:
        if model == "late":
            ranks = on_ranks(switched(2, 10e6, 10e6, delay=0.05), late)
            names = ["on time", "late"]
            print("ResNet-20, 10 Mbit/s, a round trip of 100 ms, ratio 100")
        else:
            ranks, names = on_ranks(switched(2, RATE, RATE), hide, model), ["no schedule", *ORDERS]
            forward, ratio = ranks[0]["forward"], ranks[0]["ratio"]
            print(f"{model}: forward {1000 * forward:.0f} ms, ratio {ratio:.0f}")
        median = {name: statistics.median(slowest(ranks, name)) for name in ["compute", *names]}
        print(f"  {'compute':12} {spread(slowest(ranks, 'compute'))}")
        for name in names:
            hidden = 1 - added(ranks, name) / added(ranks, names[0])
            print(
                f"  {name:12} {spread(slowest(ranks, name))},"
                f" {median[name] / median['compute']:.2f}x compute,"
                f" {hidden:.0%} hidden, E {ranks[0][f'{name} E']:.2f},"
                f" {ranks[0][f'{name} transfers']} transfers",
                flush=True,
            )


if __name__ == "__main__":
    run(main)
