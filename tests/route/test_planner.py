import os
import subprocess
import sys
from collections import Counter
from itertools import product

import numpy as np
import pytest
from scipy.optimize import linprog

from tests.route.networks import (
    ROOT,
    assert_sound,
    busiest_seconds,
    cut_seconds,
    network,
    random_network,
)
from thinwire.errors import InputError
from thinwire.paper import baselines
from thinwire.route.planner import make_plan
from thinwire.route.topology import Limit, Topology

LARGE = 10**8
BASELINES = (baselines.direct, baselines.ring, baselines.star)


def uniform(n):
    return Topology.uniform([f"w{i}" for i in range(n)], 1e7, 0.001)


def sent(plan):
    """The messages that each host sends."""
    total = Counter()
    for tree in plan.trees:
        for sender, _ in tree.up + tree.edges:
            total[sender] += tree.share
    return total


@pytest.mark.parametrize("seed", range(24))
def test_large_multicast_is_near_the_cut_bound(seed):
    topology = random_network(seed, 3 + seed % 8, density=(0.2, 0.5, 1)[seed % 3])
    plan = make_plan(topology, LARGE, "multicast")
    assert_sound(topology, plan)
    assert plan.lower_bound_seconds == pytest.approx(cut_seconds(topology, LARGE))
    assert busiest_seconds(topology, plan, LARGE) <= 1.10 * plan.lower_bound_seconds


@pytest.mark.parametrize("pattern", ["multicast", "merge"])
@pytest.mark.parametrize("seed", range(2))
def test_max_flow_finds_a_cut_between_two_clusters(seed, pattern):
    base = random_network(seed, 13)
    rates = {
        (a, b): link.rate / (300 if (int(a[1:]) < 6) != (int(b[1:]) < 6) else 1)
        for (a, b), link in base.link.items()
    }
    topology = network(rates, both_ways=False, n7="relay")
    expected = cut_seconds(topology, 1000, merged=pattern == "merge")
    assert make_plan(topology, 1000, pattern).lower_bound_seconds == pytest.approx(expected)


def least_busiest(topology, size):
    """The exact optimum, from a linear program over every tree of every source."""
    names, shared = topology.workers, [(k.rate, {e}) for e, k in topology.link.items()]
    shared += [(limit.rate, set(limit.links)) for limit in topology.limits]
    columns, owners = [], []
    for source in names:
        into = [[e for e in topology.link if e[1] == name] for name in names if name != source]
        for edges in product(*into):
            reached = {source}
            for _ in names:
                reached |= {b for a, b in edges if a in reached}
            if len(reached) == len(names):
                columns.append([8 * size * len(on & set(edges)) / rate for rate, on in shared])
                owners.append([source == name for name in names])
    loads = np.c_[np.transpose(columns), -np.ones(len(shared))]
    shares = np.c_[np.transpose(owners), np.zeros(len(names))]
    return linprog([0] * len(columns) + [1], loads, [0] * len(shared), shares, [1] * len(names)).fun


@pytest.mark.parametrize("seed", range(10))
def test_shared_limits_are_planned_near_the_optimum(seed):
    topology = random_network(seed, 5, density=0.8, access=True)
    plan = make_plan(topology, LARGE, "multicast")
    best = least_busiest(topology, LARGE)
    assert plan.lower_bound_seconds <= best * (1 + 1e-6)
    assert busiest_seconds(topology, plan, LARGE) <= 1.15 * best


@pytest.mark.parametrize("seed", range(24))
def test_every_plan_is_sound_and_no_slower_than_a_baseline(seed):
    roles = ("worker", "worker", "relay", "switch", "server")[: 2 + seed % 4]
    topology = random_network(seed, 4 + seed % 5, access=seed % 3 == 0, roles=roles)
    size = (100, 2000, 40_000, 3_000_000, 500_000)[seed % 5]
    multicast, merge = (make_plan(topology, size, p) for p in ("multicast", "merge"))
    others = [make(topology, size) for make in (*BASELINES, baselines.staged)]
    for plan in (multicast, merge, *others):
        assert_sound(topology, plan)
        assert plan.lower_bound_seconds <= busiest_seconds(topology, plan, size) * (1 + 1e-9)
    assert multicast.seconds <= 1.05 * min(plan.seconds for plan in others[:3])
    if servers := topology.named("server"):
        assert {tree.source for tree in merge.trees} <= set(servers)


def test_a_slow_pair_is_routed_round():
    topology = network({"ab": 1e8, "bc": 1e8, "ac": 2e5})
    plan = make_plan(topology, 40_000, "multicast")
    assert not any({a, b} == {"a", "c"} for tree in plan.trees for a, b in tree.edges)
    assert plan.seconds < baselines.direct(topology, 40_000).seconds / 50


def test_a_relay_copies_for_a_slow_uplink_and_a_useless_one_is_left_out():
    rates = {"as": 1e6, **{f"{n}s": 1e8 for n in "bcdr"}, "xs": 1e4}
    uplinks = [Limit(n, 1e6, [(n, "s")]) for n in "bcd"]
    fast_down = {(b, a): 1e8 for a, b in rates if a != "x"} | {"sx": 1e4}
    roles = {"r": "relay", "x": "relay", "s": "switch"}
    topology = network(rates | fast_down, both_ways=False, limits=uplinks, **roles)
    plan = make_plan(topology, 500_000, "multicast")
    assert sent(plan) == {"a": 1, "b": 1, "c": 1, "d": 1, "r": 12}


@pytest.mark.parametrize("size", [2000, LARGE])
def test_an_even_network_gets_direct_sends(size):
    nearly = network({"ab": 1e7, "bc": 1.02e7, "ac": 0.99e7})
    for topology in (uniform(5), nearly):
        assert make_plan(topology, size, "multicast") == baselines.direct(topology, size)


def test_baselines_have_their_usual_shapes():
    topology = uniform(4)
    direct, ring, star = (make(topology, 1000).trees[2].edges for make in BASELINES)
    assert direct == (("w2", "w0"), ("w2", "w1"), ("w2", "w3"))
    assert ring == (("w2", "w3"), ("w3", "w0"), ("w0", "w1"))
    assert star == (("w2", "w0"), ("w0", "w1"), ("w0", "w3"))


@pytest.mark.parametrize("n", [2, 3, 8, 9, 10, 16, 64])
def test_a_large_merge_sends_no_more_than_a_ring(n):
    plan = make_plan(uniform(n), LARGE, "merge")
    assert_sound(uniform(n), plan)
    assert max(sent(plan).values()) == pytest.approx(2 * (n - 1) / n)


@pytest.mark.parametrize("seed", range(5))
def test_merge_traffic_does_not_grow_with_the_workers(seed):
    def busiest(n):
        plan = make_plan(uniform(n), 4000, "merge")
        sizes = 4000 * np.random.default_rng(seed).dirichlet([0.5] * len(plan.trees))
        traffic = Counter()
        for tree, size in zip(plan.trees, sizes, strict=True):
            assert tree.share * 4000 >= 500 and tree.levels <= 2
            assert max(Counter(parent for parent, _ in tree.edges).values()) <= 8
            for sender, _ in tree.up + tree.edges:
                traffic[sender] += size + 130
        return max(traffic.values())

    assert busiest(64) <= 1.5 * busiest(8)


def test_merge_crosses_a_thin_link_once_each_way():
    topology = network({"ab": 1e8, "ac": 1e8, "bc": 1e8, "de": 1e8, "df": 1e8, "cd": 1e6})
    plan = make_plan(topology, 100_000, "merge")
    assert busiest_seconds(topology, plan, 100_000) == pytest.approx(0.8)


def test_auto_merges_where_many_messages_would_cross_a_thin_link():
    sides = dict.fromkeys(["ab", "ac", "ad", "ae", "fg", "fh", "fi", "fj"], 1e8)
    assert make_plan(network(sides | {"af": 1e6}), 100_000).pattern == "merge"


def test_devices_and_a_server():
    topology = Topology.star(list("abcdefghijkl"), "hub", 1e6)
    (tree,) = make_plan(topology, 50_000).trees
    assert (tree.source, tree.depth, tree.levels) == ("hub", 1, 1)


def test_auto_keeps_multicast_while_it_is_close():
    patterns = [make_plan(uniform(n), 100_000).pattern for n in (2, 4, 8, 16)]
    assert patterns == ["multicast", "multicast", "merge", "merge"]


@pytest.mark.parametrize("pattern", ["multicast", "merge"])
def test_one_worker_sends_nothing(pattern):
    plan = make_plan(uniform(1), 1000, pattern)
    assert (plan.pattern, plan.seconds, sent(plan)) == (pattern, 0, {})
    assert all(make(uniform(1), 1000).seconds == 0 for make in BASELINES)


def test_extreme_rates_stay_finite():
    topology = network({"ab": 1e-3, "bc": 1e18, "ac": 10, "cd": 1e12, "bd": 1}, latency=100)
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        for size, pattern in product((1, 10**15), ("multicast", "merge")):
            assert_sound(topology, make_plan(topology, size, pattern))


def test_bad_requests_name_the_cause():
    with pytest.raises(InputError, match="not 'ring'"):
        make_plan(uniform(2), 1000, "ring")
    with pytest.raises(InputError, match="not 0"):
        make_plan(uniform(2), 0)
    with pytest.raises(InputError, match=r"split: 'c' .* --largest-part"):
        make_plan(network({"ab": 1e6, "ba": 1e6, "bc": 1e6}, both_ways=False), 1000)


def test_ranks_agree_and_need_neither_scipy_nor_networkx():
    script = """
import sys
from thinwire.route.planner import make_plan
from thinwire.route.topology import Topology
make_plan(Topology.uniform([str(i) for i in range(40)], 1e7), 50_000)
for file in ("home.toml", "two-sites.csv"):
    for pattern in ("multicast", "merge"):
        print(make_plan(Topology.read(f"examples/topologies/{file}"), 200_000, pattern))
assert not {"scipy", "networkx", "torch"} & set(sys.modules)
"""
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, cwd=ROOT
        )
        for seed in "12"
    }
    assert len(outputs) == 1
