"""Networks for the tests, and arithmetic on plans that shares no code with the planner."""

import random
from collections import Counter
from itertools import combinations, pairwise
from pathlib import Path

import pytest

from thinwire.route.topology import Limit, Link, Node, Topology

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "topologies"


def network(rates, *, both_ways=True, latency=0.0, limits=(), **roles):
    """From {"ab": bit/s}, with one letter for each node. Keywords give roles: s="server"."""
    names = sorted({name for pair in rates for name in pair})
    links = [Link(a, b, rate, latency) for (a, b), rate in rates.items()]
    if both_ways:
        links += [Link(b, a, rate, latency) for (a, b), rate in rates.items()]
    return Topology([Node(name, roles.get(name, "worker")) for name in names], links, limits)


def random_network(seed, size, *, density=0.4, access=False, roles=("worker",)):
    """Connected, with unequal rates each way. `access` adds uplinks and downlinks."""
    rng = random.Random(seed)
    nodes = [Node(f"n{i}", rng.choice(roles) if i > 1 else "worker") for i in range(size)]
    pairs = {(rng.randrange(i), i) for i in range(1, size)}
    pairs |= {pair for pair in combinations(range(size), 2) if rng.random() < density}
    edges = [(f"n{a}", f"n{b}") for pair in sorted(pairs) for a, b in (pair, pair[::-1])]
    links = [Link(*edge, 10 ** rng.uniform(6, 8), rng.uniform(0, 0.01)) for edge in edges]
    limits = [
        Limit(f"{n.name} {end}", 10 ** rng.uniform(6, 7.5), [e for e in edges if e[end] == n.name])
        for n in nodes
        for end in (0, 1)
        if access
    ]
    return Topology(nodes, links, limits)


def busiest_seconds(topology, plan, size):
    bits = Counter()
    for tree in plan.trees:
        for hop in tree.up + tree.edges:
            bits.update(dict.fromkeys(pairwise(topology.path(*hop)), 8 * size * tree.share))
    own = [bits[link.source, link.target] / link.rate for link in topology.links]
    shared = [sum(bits[edge] for edge in limit.links) / limit.rate for limit in topology.limits]
    return max(own + shared)


def cut_seconds(topology, size, *, merged=False):
    """The cut bound, by trying every set of nodes."""
    names, workers = [node.name for node in topology.nodes], set(topology.workers)
    worst = 0.0
    for count in range(1, len(names)):
        for inside in map(set, combinations(names, count)):
            if workers & inside and workers - inside:
                out = (k for k in topology.links if k.source in inside and k.target not in inside)
                messages = 1 if merged else len(workers & inside)
                worst = max(worst, 8 * size * messages / sum(link.rate for link in out))
    return worst


def assert_sound(topology, plan):
    """Every tree joins all workers over real hops, and the shares cover every message."""
    shares = Counter()
    for tree in plan.trees:
        assert tree.share > 0
        shares[tree.source if plan.pattern == "multicast" else None] += tree.share
        assert_spans(topology, tree.source, tree.edges)
        assert all(topology.path(*hop) for hop in tree.up + tree.edges)
        if plan.pattern == "merge":
            assert_spans(topology, tree.source, [(b, a) for a, b in reversed(tree.up)])
        else:
            assert not tree.up
    owners = topology.workers if plan.pattern == "multicast" else [None]
    assert shares == pytest.approx(dict.fromkeys(owners, 1.0))
    assert plan.piece_bytes >= 1000
    assert plan.seconds >= plan.lower_bound_seconds > 0


def assert_spans(topology, root, edges):
    reached = {root}
    for parent, child in edges:
        assert parent in reached and child not in reached
        reached.add(child)
    assert set(topology.workers) <= reached <= set(topology.hosts)
    assert reached - {parent for parent, _ in edges} <= set(topology.workers)
