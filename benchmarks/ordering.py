"""Measure the speed and the quality of the transfer orders: python benchmarks/ordering.py"""

import random
import statistics
import time
from collections.abc import Callable
from functools import partial

from thinwire.paper.exact import best_order
from thinwire.paper.search import good_order
from thinwire.paper.waits import Waits
from thinwire.schedule import (
    Graph,
    Op,
    efficiency,
    makespan,
    order,
    pack,
    paper_order,
    timing_free_order,
)

LARGE = 2000
Needs = Callable[[random.Random, int, int], list]


def earlier_ops(rng: random.Random, i: int) -> list:
    return [("op", j) for j in rng.sample(range(i), min(i, rng.randint(0, 2)))]


def some_transfers(rng: random.Random, i: int, n: int) -> list:
    return [i, *rng.sample(range(n), rng.randint(0, 2))]


# What op i of n needs. Every transfer is needed: a spare one masks a bad order.
SHAPES: dict[str, Needs] = {
    "chain": lambda rng, i, n: [i, ("op", i - 1)] if i else [i],
    "independent pairs": lambda rng, i, n: [i],
    "random, flat": lambda rng, i, n: some_transfers(rng, i, n),
    "random, deep": lambda rng, i, n: some_transfers(rng, i, n) + earlier_ops(rng, i),
    "random, dense": lambda rng, i, n: [i, *rng.sample(range(n), n // 10)],
}


def build(needs: Needs, n: int, seed: int) -> Graph:
    """n transfers and n ops, with times drawn evenly from 0.1 to 10."""
    rng = random.Random(seed)
    transfers = {r: rng.uniform(0.1, 10) for r in range(n)}
    ops = [Op(("op", i), rng.uniform(0.1, 10), needs(rng, i, n)) for i in range(n)]
    return Graph(transfers, ops)


def cpu_ms(call: Callable[[], object]) -> float:
    """The median process CPU time of three calls."""
    times = []
    for _ in range(3):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return 1000 * statistics.median(times)


def speed() -> None:
    print(f"CPU ms at {LARGE} transfers: Graph, order, paper_order, timing_free_order")
    for shape, needs in SHAPES.items():
        graph = build(needs, LARGE, seed=0)
        calls = [partial(Graph, graph.transfers, graph.ops)]
        calls += [partial(method, graph) for method in (order, paper_order, timing_free_order)]
        print(f"  {shape:18}", *(f"{cpu_ms(call):7.1f}" for call in calls), end="")
        ours, paper = (makespan(graph, method(graph)) for method in (order, paper_order))
        print(f"   makespan {ours / paper:.3f} of the paper's")
    rng = random.Random(0)
    sizes = [rng.uniform(100, 2000) for _ in range(LARGE)]
    compute = [rng.uniform(1e-4, 2e-3) for _ in range(LARGE)]
    print(f"  pack {cpu_ms(partial(pack, sizes, compute, 1e6, 1e-3)):.1f}")
    print(f"  efficiency {cpu_ms(partial(efficiency, compute, compute, 3.0)):.2f}")


def quality(n: int, graphs: int) -> None:
    """`order` is exact on small graphs, so its heuristic is also measured alone."""
    excess: dict[str, list[float]] = {"order": [], "heuristic": [], "paper_order": []}
    for seed in range(graphs):
        graph = build(SHAPES["random, deep" if seed % 2 else "random, flat"], n, seed)
        waits = Waits.of(graph)
        best, heuristic = (
            graph.complete(waits.source[solve(waits)].tolist())
            for solve in (best_order, good_order)
        )
        for name, found in zip(excess, (order(graph), heuristic, paper_order(graph)), strict=True):
            excess[name].append(makespan(graph, found) / makespan(graph, best) - 1)
    print(f"Over the optimum, on {graphs} random graphs of {n} transfers: mean, worst")
    for name, values in excess.items():
        print(f"  {name:18} {statistics.mean(values):7.2%} {max(values):7.2%}")


if __name__ == "__main__":
    speed()
    quality(n=7, graphs=200)
    quality(n=14, graphs=100)
