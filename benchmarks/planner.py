"""How near the planner gets to its bounds, and the processor time that it takes.

    python benchmarks/planner.py [FOLDER] [--bytes 100MB] [--seeds 5]

Plans every topology file in FOLDER, then seeded random networks. `load` is the busiest link or
limit over the lower bound, and `time` the predicted round over the same bound. For a family of
random networks, each figure is the worst over the seeds.
"""

import argparse
import random
import time
from collections import Counter
from itertools import combinations, pairwise
from pathlib import Path

from thinwire.route.files import SUFFIXES
from thinwire.route.planner import make_plan
from thinwire.route.topology import Limit, Link, Node, Topology
from thinwire.route.units import parse_size


def mesh(n, degree, seed, *, directed=False):
    """A random tree with extra links, at rates from 1 to 100 Mbit/s."""
    rng = random.Random(seed)
    names = [f"n{i}" for i in range(n)]
    pairs = {(rng.randrange(i), i) for i in range(1, n)}
    pairs |= {p for p in combinations(range(n), 2) if rng.random() * (n - 1) < degree}
    links = []
    for a, b in sorted(pairs):
        there, back = (10 ** rng.uniform(6, 8) for _ in range(2))
        latency = rng.uniform(0.001, 0.02)
        links.append(Link(names[a], names[b], there, latency))
        links.append(Link(names[b], names[a], back if directed else there, latency))
    return Topology(tuple(map(Node, names)), tuple(links))


def probed(n, seed):
    """What a probe finds: a mesh with some pairs missing, and unequal uplinks and downlinks."""
    rng = random.Random(seed)
    base = mesh(n, 0.85 * (n - 1), seed)
    limits = [
        Limit(f"{name} {end}", 10 ** rng.uniform(*span), [e for e in base.link if e[end] == name])
        for name in base.workers
        for end, span in ((0, (6, 7.5)), (1, (7.3, 8)))
    ]
    return Topology(base.nodes, base.links, tuple(limits))


def busiest_seconds(topology, plan, size):
    carried = Counter()
    for tree in plan.trees:
        for a, b in tree.edges + tree.up:
            for edge in pairwise(topology.path(a, b)):
                carried[edge] += 8 * size * tree.share
    shared = [sum(carried[e] for e in limit.links) / limit.rate for limit in topology.limits]
    return max([bits / topology.link[edge].rate for edge, bits in carried.items()] + shared)


def report(name, topologies, size, pattern):
    rows = []
    for topology in topologies:
        start = time.process_time()
        plan = make_plan(topology, size, pattern)
        spent = time.process_time() - start
        bound = plan.lower_bound_seconds
        load = busiest_seconds(topology, plan, size) / bound
        rows.append((len(topology.hosts), len(plan.trees), load, plan.seconds / bound, spent))
    hosts, trees, load, predicted, spent = map(max, zip(*rows, strict=True))
    print(f"{name:26}{pattern:10}{hosts:6}{trees:6}{load:7.3f}{predicted:8.3f}{spent:8.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?", help="a folder of topology files")
    parser.add_argument("--bytes", type=parse_size, default="100MB", help="each worker's message")
    parser.add_argument("--seeds", type=int, default=5, help="networks in each random family")
    parser.add_argument("--default-rate", default="10 Mbit/s", help="for links with no capacity")
    args = parser.parse_args()
    seeds = range(args.seeds)

    print(f"{'network':26}{'pattern':10} hosts trees   load    time   CPU s")
    files = sorted(args.folder.glob("*")) if args.folder else []
    for file in (file for file in files if file.suffix.lower() in SUFFIXES):
        topology = Topology.read(file, default_rate=args.default_rate, largest_part=True)
        report(file.name, [topology], args.bytes, "multicast")
    for n in (4, 8, 20, 50):
        for kind, degree in (("sparse", 3), ("full", n)):
            meshes = [mesh(n, degree, seed, directed=seed % 2 == 1) for seed in seeds]
            report(f"{kind} meshes", meshes, args.bytes, "multicast")
    for pattern in ("multicast", "merge"):
        report("probed meshes", [probed(8, seed) for seed in seeds], args.bytes, pattern)
    for n in (500, 1000):
        report("sparse mesh", [mesh(n, 3, 0)], args.bytes, "merge")
    report("full mesh", [mesh(500, 500, 0)], args.bytes, "merge")
    for n in (64, 500):
        report("uniform", [Topology.uniform([f"n{i}" for i in range(n)], 1e7)], args.bytes, "merge")


if __name__ == "__main__":
    main()
