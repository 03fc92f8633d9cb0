"""Step times beside compute alone and PyTorch's own methods, in turns on the same links.

    python benchmarks/speed.py [MODEL:RANKS:LINK ...]

LINK is a rate such as 10mbit, `far` (10 Mbit/s and a round trip of 100 ms) or `unshaped`.
Each rank has one thread and a batch of 32 (8 for the transformer).
A dense method is left out where its bytes alone would take over 3 s a step.
Figures are the median turn's, with the least and the most.
"""

import statistics
import sys

import torch.distributed as dist
from harness import Job, interleaved, on_ranks, run, slowest, spread
from peers import PEERS

import thinwire
from thinwire.lab.emulator import switched
from thinwire.route.units import parse_rate

CELLS = [
    *(f"resnet8:4:{link}" for link in ("1mbit", "10mbit", "unshaped")),
    *(f"resnet8:2:{link}" for link in ("10mbit", "100mbit", "far", "unshaped")),
    *(
        f"{m}:2:{link}"
        for m in ("resnet20", "alexnet", "transformer")
        for link in ("10mbit", "unshaped")
    ),
    "resnet18:2:100mbit",
]
OURS = {"thinwire": {}, "ratio=300": {"ratio": 300}}
DENSE_SHARES, LONGEST = {"DDP": 1.0, "fp16": 0.5}, 3.0


def cell(rank: int, model: str, rate: float | None) -> dict:
    dist.init_process_group("gloo")
    workers, batch = dist.get_world_size(), 8 if model == "transformer" else 32
    jobs, syncs = {"compute": Job(model, batch, rank)}, {}
    ring = 16 * jobs["compute"].dense_bytes * (workers - 1) / workers / rate if rate else 0
    for name, wrap in PEERS.items():
        if ring * DENSE_SHARES.get(name, 0) <= LONGEST:
            jobs[name] = Job(model, batch, rank)
            jobs[name].model = wrap(jobs[name].model)
    for name, options in OURS.items():
        jobs[name] = Job(model, batch, rank)
        syncs[name] = thinwire.attach(jobs[name].model, jobs[name].optimizer, **options)

    def barrier() -> None:
        for name in syncs:
            jobs[name].model.state_dict()  # No round is left on the link.
        dist.barrier()

    steps = {name: job.step for name, job in jobs.items()}
    slow = {n: steps.pop(n) for n in DENSE_SHARES if n in steps and ring * DENSE_SHARES[n] > 0.3}
    interleaved({name: steps[name] for name in syncs}, barrier, 1, 17)  # Order and ratio settle.
    interleaved(steps, barrier, 1, 2)
    times = interleaved(steps, barrier, 5 if rate else 9, 3) | interleaved(slow, barrier, 2, 1)
    barrier()
    return times | {"chosen": syncs["thinwire"].stats()["target_ratio"]}


def main() -> None:
    for name in sys.argv[1:] or CELLS:
        model, workers, link = name.split(":")
        rate = None if link == "unshaped" else parse_rate("10mbit" if link == "far" else link)
        network = rate and switched(int(workers), rate, rate, delay=0.05 * (link == "far"))
        ranks = on_ranks(network or int(workers), cell, model, rate)
        print(f"{name}: thinwire chose ratio {ranks[0].pop('chosen'):g}")
        alone = statistics.median(slowest(ranks, "compute"))
        for variant in ranks[0]:
            times = slowest(ranks, variant)
            print(
                f"  {variant:11} {spread(times)}, {statistics.median(times) / alone:.2f}x compute"
            )
        sys.stdout.flush()


if __name__ == "__main__":
    run(main)
