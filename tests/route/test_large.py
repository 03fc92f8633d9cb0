"""What the planner does otherwise on large networks must agree with the plain way."""

import math
from dataclasses import replace
from itertools import pairwise, permutations

import numpy as np
import pytest

from tests.route.networks import assert_sound, busiest_seconds, random_network
from thinwire.route import paths
from thinwire.route.fabric import Fabric
from thinwire.route.planner import make_plan
from thinwire.route.topology import Link, Node, Topology


@pytest.mark.parametrize("seed", range(5))
def test_dijkstra_and_floyd_warshall_agree(seed, monkeypatch):
    length = Fabric(random_network(seed, 20, density=0.1)).slowness * 1e-9
    few, first = paths.distances(length, [3, 7]), paths.first_hops(length)
    monkeypatch.setattr(paths, "_FEW_HOSTS", 0)
    for source, row in paths.distances(length, [3, 7]).items():
        assert row == pytest.approx(few[source], rel=1e-9, abs=0)
    apart = ~np.eye(20, dtype=bool)
    assert (paths.first_hops(length)[apart] == first[apart]).all()


@pytest.mark.parametrize("seed", [0, 2, 3, 4, 5, 6])
def test_hosts_that_share_a_switchs_paths_keep_their_own_links(seed, monkeypatch):
    plain = random_network(seed, 16, density=0.02, access=True, roles=("worker", "switch"))
    links = [replace(link, loss=0.1 * (i % 3 == 0)) for i, link in enumerate(plain.links)]
    topology = Topology(plain.nodes, links, plain.limits)
    assert any(map(topology.access_link, topology.hosts))
    fabric = Fabric(topology)
    found = {pair: topology.path(*pair) for pair in permutations(fabric.names, 2)}
    monkeypatch.setattr(Topology, "access_link", lambda *_: None)
    searched = replace(topology)
    for (a, b), path in found.items():
        hop = fabric.index[a], fabric.index[b]
        assert path == searched.path(a, b) and fabric.joined[hop] == bool(path)
        if path:
            edges = list(pairwise(path))
            latency = sum(topology.link[edge].latency for edge in edges)
            rates = [topology.link[edge].rate for edge in edges]
            rates += [limit.rate for limit in topology.limits for e in edges if e in limit.links]
            if loss := 1 - math.prod(1 - topology.link[edge].loss for edge in edges):
                rates.append(8 * 1448 / (2 * latency) * math.sqrt(1.5 / loss))
            assert fabric.latency[hop] == pytest.approx(latency)
            assert sorted(8 * fabric.capacity[fabric.resources(*hop)]) == pytest.approx(
                sorted(rates)
            )


def test_many_workers_merge_on_fewer_trees_with_nearly_a_rings_load():
    names = [f"n{i}" for i in range(400)]
    links = [Link(*edge, 1e7) for name in names for edge in ((name, "s"), ("s", name))]
    topology = Topology([*map(Node, names), Node("s", "switch")], links)
    plan = make_plan(topology, 10**7)
    assert_sound(topology, plan)
    assert plan.pattern == "merge" and len(plan.trees) < 200
    assert busiest_seconds(topology, plan, 10**7) <= 1.03 * 2 * 8
