"""Step times beside compute alone and the peers, in turns on the same kernel-shaped links.

    python benchmarks/speed.py [--record] [MODEL:RANKS:LINK ...]

LINK is a rate such as 10mbit, `unshaped`, `far` (10 Mbit/s and a round trip of 100 ms) or `mesh`
(4 ranks, with pairs from 0.5 to 20 Mbit/s). Each rank has one thread. Figures are the median
turn's, with the least and the most.

A method with H steps to a round is timed with a round in every step, and race.py spreads what
that adds over H steps. One whose bytes alone would take over 1.5 s is not run: only that time is
recorded. Everyone is timed as in the middle of a run, past any warm-up.
"""

import statistics
import sys
import warnings

import peers
import records
import torch
import torch.distributed as dist
from harness import Job, interleaved, on_ranks, run, slowest, spread
from routes import mesh

import thinwire
from thinwire.lab.emulator import switched
from thinwire.route.units import parse_rate

CELLS = [
    *(f"resnet8:4:{link}" for link in ("1mbit", "10mbit", "100mbit", "unshaped", "mesh", "far")),
    *(f"letters:4:{link}" for link in ("1mbit", "10mbit", "100mbit", "unshaped")),
    *(
        f"{model}:2:{link}"
        for model in ("resnet8", "resnet20", "alexnet", "transformer")
        for link in ("10mbit", "unshaped")
    ),
    "resnet18:2:100mbit",
]
# The peers' ring, 0-1-2-3, is the best that this mesh has: its slowest link is the 5.
MESH = {(0, 1): 20, (1, 2): 10, (2, 3): 20, (0, 3): 5, (0, 2): 0.5, (1, 3): 2}
DENSE_SHARES = {"ddp": 1.0, "fp16": 0.5, "local:1": 1.0, "diloco:1:1.0:0.5": 0.5}
SPARSE = [
    *(f"powersgd:{rank}" for rank in (1, 4, 8)),
    *(f"dgc:{density}" for density in (0.001, 0.01)),
    *(f"sparseloco:1:{density}:1.0" for density in (0.03, 0.1)),
]
LONGEST = 1.5


def cell(rank: int, model: str, rate: float | None, wide: bool) -> dict:
    """`wide` adds the peers that only a time to accuracy can judge, and `ratio=300`."""
    warnings.filterwarnings("ignore", "When period is 1")
    dist.init_process_group("gloo")
    workers, batch = dist.get_world_size(), 8 if model in ("transformer", "letters") else 32
    jobs, syncs, bounds = {"compute": Job(model, batch, rank)}, {}, {}
    ring = 16 * jobs["compute"].dense_bytes * (workers - 1) / workers / rate if rate else 0
    for name in [*DENSE_SHARES, *SPARSE] if wide else ["ddp", "fp16", *SPARSE[:2]]:
        if ring * DENSE_SHARES.get(name, 0) > LONGEST:
            bounds[name] = ring * DENSE_SHARES[name]
        else:
            job = jobs[name] = Job(model, batch, rank)
            job.model = peers.wrap(name, job.model, job.optimizer, dist.group.WORLD, None)
            if name.startswith("powersgd"):
                job.step()  # Its first two steps send nothing here.
                job.step()
    for name, options in {"default": {}, **({"ratio=300": {"ratio": 300}} if wide else {})}.items():
        jobs[name] = Job(model, batch, rank)
        sync = syncs[name] = thinwire.attach(jobs[name].model, jobs[name].optimizer, **options)
        sync.load_state_dict(sync.state_dict() | {"steps": 200})

    def barrier() -> None:
        for name in syncs:
            jobs[name].model.state_dict()  # No round is left on the link.
        dist.barrier()

    steps = {name: job.step for name, job in jobs.items()}
    interleaved({name: steps[name] for name in syncs}, barrier, 1, 17)  # Order and ratio settle.
    first = interleaved(steps, barrier, 1, 1)
    took = torch.tensor([first[name][0] for name in steps])
    dist.all_reduce(took, dist.ReduceOp.MAX)
    # A peer that is held by the link for this long is steady, and one step says enough.
    held = [n for n, t in zip(steps, took, strict=True) if rate and t > max(0.4, 4 * took[0])]
    steps = {name: step for name, step in steps.items() if name in syncs or name not in held}
    turns = 2 if model == "resnet18" else 4 if rate else 7
    times = first | interleaved(steps, barrier, turns, 10 if took[0] < 0.02 and not held else 3)
    barrier()
    stats = syncs["default"].stats()
    return {"times": times, "bounds": bounds, "ratio": stats["target_ratio"], "late": stats["late"]}


def measure(name: str) -> dict:
    model, count, link = name.split(":")
    workers = int(count)
    if link == "unshaped":
        network, rate = workers, None
    elif link == "mesh":
        network, rate = mesh(workers, lambda *pair: MESH[pair]), 1e6 * MESH[0, 3]
    else:
        rate = parse_rate("10mbit" if link == "far" else link)
        network = switched(workers, rate, rate, delay=0.05 * (link == "far"))
    ranks = on_ranks(network, cell, model, rate, workers == 4)
    times = [rank["times"] for rank in ranks]
    turns = {variant: [round(t, 4) for t in slowest(times, variant)] for variant in times[0]}
    return ranks[0] | {"cell": name, "times": turns}


def main() -> None:
    for name in [word for word in sys.argv[1:] if word != "--record"] or CELLS:
        row = measure(name)
        print(f"{name}: thinwire chose ratio {row['ratio']:g}{', late' * row['late']}")
        alone = statistics.median(row["times"]["compute"])
        for variant, times in row["times"].items():
            print(
                f"  {variant:22} {spread(times)}, {statistics.median(times) / alone:.2f}x compute"
            )
        sys.stdout.flush()
        if "--record" in sys.argv:
            records.append("speed", row)


if __name__ == "__main__":
    run(main)
