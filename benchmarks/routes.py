"""Real rounds on uneven networks: the plan beside direct sends, a ring and a star.

    python benchmarks/routes.py [NETWORK ... | unknown | traffic]

A round is the longest that any rank waits in a step with `schedule=False`, when all begin at once.
"""

import random
import statistics
import sys
from functools import partial
from itertools import combinations
from unittest import mock

import torch
import torch.distributed as dist
from harness import Job, interleaved, on_ranks, run, slowest, spread

import thinwire
from thinwire.lab.simulate import Rank, simulate
from thinwire.paper import baselines
from thinwire.route.planner import make_plan
from thinwire.route.topology import Limit, Link, Node, Topology

RATIO = 30  # The yardstick's model then has messages of 41 kB.
PLANNERS = {
    "plan": partial(make_plan, pattern="multicast"),
    "direct": baselines.direct,
    "ring": baselines.ring,
    "star": baselines.star,
}


def mesh(count: int, rate, limits=()) -> Topology:
    """`rate(a, b)` is in Mbit/s, both ways, and 0 where there is no link."""
    rates = {pair: rate(*pair) for pair in combinations(range(count), 2)}
    links = [
        Link(f"n{a}", f"n{b}", 1e6 * r) for p, r in rates.items() if r for a, b in (p, p[::-1])
    ]
    return Topology([Node(f"n{i}") for i in range(count)], links, limits)


def random_mesh(count: int, seed: int) -> Topology:
    chance = random.Random(seed)
    return mesh(count, lambda a, b: round(0.25 * 16 ** chance.random(), 2))


CELL = tuple((f"n{a}", f"n{b}") for a in range(3) for b in range(3) if a != b)
NETWORKS = {
    "two-sites": mesh(6, lambda a, b: 10 if a // 3 == b // 3 else 0.25),
    "random-8": random_mesh(8, seed=0),
    "random-5": random_mesh(5, seed=1),
    "cell": mesh(4, lambda a, b: 6 if b < 3 else 1 + a, [Limit("Wi-Fi", 6e6, CELL)]),
}
SLOW_PAIR = mesh(3, lambda a, b: 0.2 if (a, b) == (0, 1) else 20)


def attach(job: Job, planner: str, **options) -> thinwire.Sync:
    with mock.patch("thinwire.route.planner.make_plan", lambda *args: PLANNERS[planner](*args[:2])):
        return thinwire.attach(
            job.model, job.optimizer, ratio=RATIO, pattern="multicast", **options
        )


def rounds(rank: int, network: str) -> dict:
    dist.init_process_group("gloo")
    jobs = {name: Job("resnet8", 2, rank) for name in PLANNERS}
    options = {"topology": NETWORKS[network], "schedule": False}
    syncs = {name: attach(job, name, **options) for name, job in jobs.items()}
    times: dict = {name: [] for name in jobs}
    for turn in range(6):
        for name, job in list(jobs.items())[: 4 if turn < 3 else 2]:  # Ring and star take long.
            job.optimizer.zero_grad()
            job.forward().backward()
            dist.barrier()
            waited = syncs[name].stats()["wait_seconds"]
            job.optimizer.step()
            if turn:  # TCP finds its pace in the first.
                times[name].append(syncs[name].stats()["wait_seconds"] - waited)
    dist.barrier()
    return times


def unknown(rank: int) -> dict:
    dist.init_process_group("gloo")
    jobs = {name: Job("resnet8", 32, rank) for name in ("compute", "plan", "direct")}
    thinwire.attach(jobs["plan"].model, jobs["plan"].optimizer, ratio=RATIO)
    attach(jobs["direct"], "direct")

    def barrier() -> None:
        for job in jobs.values():
            job.model.state_dict()
        dist.barrier()

    times = interleaved({name: job.step for name, job in jobs.items()}, barrier, 4, 3)
    barrier()
    return times


def busiest(workers: int, ratio: float) -> float:
    """The bytes that the busiest worker sends and receives in a merged round, in memory."""
    even = Topology.uniform([f"n{i}" for i in range(workers)], 10e6)

    def script(me: Rank) -> float:
        job, totals = Job("resnet8", 2, me.rank), []
        options = {"ratio": ratio, "pattern": "merge", "topology": even, "timeout": 1000}
        sync = me.attach(job.model, job.optimizer, **options)
        for steps in (1, 3):
            for _ in range(steps):
                job.step()
            job.model.state_dict()
            me.barrier.wait()
            totals.append(sync.stats()["bytes_sent"] + sync.stats()["bytes_received"])
            me.barrier.wait()
        return (totals[1] - totals[0]) / 3

    torch.set_num_threads(1)
    return max(simulate(workers, script))


def main() -> None:
    size = Job("resnet8", 2, 0).dense_bytes // RATIO
    for name in sys.argv[1:] or [*NETWORKS, "unknown", "traffic"]:
        print(name, flush=True)
        if name == "traffic":
            few, many = busiest(8, 50), busiest(64, 50)
            print(f"  8 workers {few:.0f} B, 64 workers {many:.0f} B: {many / few:.2f} times")
        elif name == "unknown":
            ranks = on_ranks(SLOW_PAIR, unknown)
            alone = statistics.median(slowest(ranks, "compute"))
            for variant in ranks[0]:
                times = slowest(ranks, variant)
                print(f"  {variant:8} {spread(times)}, {statistics.median(times) / alone:.2f}x")
        else:
            ranks = on_ranks(NETWORKS[name], rounds, name)
            for planner, make in PLANNERS.items():
                plan = make(NETWORKS[name], size)
                took = spread(slowest(ranks, planner))
                print(f"  {planner:8} {took}, predicted {1000 * plan.seconds:.0f}")
            print(f"  bound    {1000 * plan.lower_bound_seconds:.0f} ms", flush=True)


if __name__ == "__main__":
    run(main)
