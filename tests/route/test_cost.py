"""Predicted times against sums done by hand, and against a replay of every piece."""

import heapq
import math
from collections import Counter
from itertools import product

import pytest

from tests.route.networks import network, random_network
from thinwire.paper import baselines
from thinwire.route.plan import merge_groups
from thinwire.route.planner import make_plan
from thinwire.route.topology import Limit, Link, Topology


def wire_seconds(plan, size, rate):
    return 8 * 1.045 * (size + 130 * math.ceil(size / plan.piece_bytes)) / rate


def replay(topology, plan, size):
    """Move each piece over each link in turn, first come, first served."""
    chunks = merge_groups(size, len(plan.trees)) if plan.pattern == "merge" else 1
    queue, free, arrived, end = [], Counter(), Counter(), 0.0
    pieces = [math.ceil(tree.share * size / chunks / plan.piece_bytes) for tree in plan.trees]

    def release(now, chunk, t, name, rising):
        for piece in range(pieces[t]):
            heapq.heappush(queue, (now, chunk, piece, t, name, rising, False))

    for t, tree in enumerate(plan.trees):
        leaves = {a for a, _ in tree.up} - {b for _, b in tree.up}
        for chunk, name in product(range(chunks), leaves or [tree.source]):
            release(0.0, chunk, t, name, bool(leaves))
    while queue:
        now, chunk, piece, t, name, rising, to_sum = heapq.heappop(queue)
        tree, end = plan.trees[t], max(end, now)
        if to_sum:
            arrived[t, chunk, name] += 1
            if arrived[t, chunk, name] == pieces[t] * sum(b == name for _, b in tree.up):
                release(now, chunk, t, name, name != tree.source)
            continue
        payload = min(plan.piece_bytes, tree.share * size / chunks - piece * plan.piece_bytes)
        for edge in (e for e in (tree.up if rising else tree.edges) if e[0] == name):
            link = topology.link[edge]
            free[edge] = max(free[edge], now) + 8 * 1.045 * (payload + 130) / link.rate
            arrival = free[edge] + link.latency + 60e-6
            heapq.heappush(queue, (arrival, chunk, piece, t, edge[1], rising, rising))
    return end


@pytest.mark.parametrize("pattern", ["multicast", "merge"])
@pytest.mark.parametrize("size", [2000, 60_000, 2_000_000])
@pytest.mark.parametrize("seed", range(5))
def test_the_prediction_matches_a_replay(seed, size, pattern):
    topology = random_network(seed, 4 + seed)
    plan = make_plan(topology, size, pattern)
    assert plan.seconds == pytest.approx(replay(topology, plan, size), rel=0.12)


@pytest.mark.parametrize("size", [2000, 50_000_000])
def test_direct_sends_queue_on_the_uplink(size):
    plan = baselines.direct(Topology.uniform("abcd", 1e7, 0.025), size)
    assert plan.seconds == pytest.approx(3 * wire_seconds(plan, size, 1e7) + 0.025, rel=0.01)


def test_a_cell_carries_every_message():
    mesh = Topology.uniform("abc", 1e9)
    plan = make_plan(
        Topology(mesh.nodes, mesh.links, [Limit("air", 1e6, mesh.link)]), 10**5, "multicast"
    )
    assert plan.lower_bound_seconds == pytest.approx(6 * 0.8)
    assert plan.seconds == pytest.approx(6 * wire_seconds(plan, 10**5, 1e6), rel=0.01)


def test_a_merge_pays_the_latency_up_and_down():
    plan = make_plan(Topology.star("ab", "s", 1e9, 0.1), 2000, "merge")
    assert plan.seconds == pytest.approx(0.2, rel=0.01)


def test_loss_slows_a_long_connection():
    clean = network({"ab": 1e8}, latency=0.05)
    lossy = Topology(clean.nodes, [Link(a, b, 1e8, 0.05, 0.015) for a, b in clean.link])
    plan = baselines.direct(lossy, 10**7)
    assert plan.seconds == pytest.approx(wire_seconds(plan, 10**7, 8 * 1448 * 100), rel=0.01)
