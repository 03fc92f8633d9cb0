"""Algorithm 3 on worked examples. A link of 8/c bit/s carries a one-byte item in c seconds."""

from collections import Counter

import pytest

from tests.route.networks import network, random_network
from thinwire.errors import InputError
from thinwire.paper.staged import Item, staged_routes
from thinwire.route.topology import Limit


def route(topology, *items):
    return staged_routes(topology, [Item(item[0], tuple(item[1:]), 1) for item in items])


def test_a_fast_detour_beats_a_slow_link():
    routes = route(network({"01": 8, "12": 8, "02": 1}, both_ways=False), "02")
    assert routes.trees == ((("0", "1"), ("1", "2")),)
    assert routes.seconds == 2


@pytest.mark.parametrize(
    "topology",
    [
        network({"01": 1, "02": 1, "12": 8}, limits=[Limit("hop", 1, [("0", "1"), ("0", "2")])]),
        network({"0s": 1, "s1": 8, "s2": 8}, s="switch"),
    ],
    ids=["limit", "switch"],
)
def test_a_shared_hop_is_crossed_once(topology):
    assert route(topology, "012").seconds == 9


def test_separate_links_work_side_by_side():
    assert route(network({"01": 8, "23": 8}), *["01"] * 3, *["23"] * 3).seconds == 3


def test_items_spread_over_two_paths():
    routes = route(network({"01": 8, "13": 8, "02": 8, "23": 8}), *["03"] * 4)
    assert routes.seconds == 4
    assert Counter(tree[0][1] for tree in routes.trees) == {"1": 2, "2": 2}


def test_stages_do_not_overlap():
    assert route(network({"01": 8, "12": 8, "02": 8}), *["02"] * 6).seconds == 6


@pytest.mark.parametrize("seed", range(10))
def test_the_cost_is_the_sum_of_each_stages_slowest_link(seed):
    topology = random_network(seed, 7)
    names = topology.workers
    items = [Item(name, names[i % 3 :: 2], 1000 * (i + 1)) for i, name in enumerate(names)]
    routes = staged_routes(topology, items)
    stages = [Counter() for _ in names]
    for item, edges in zip(items, routes.trees, strict=True):
        depth = {item.source: 0}
        for a, b in edges:
            depth[b] = depth[a] + 1
            stages[depth[a]][a, b] += 8 * item.size / topology.link[a, b].rate
        assert depth.keys() >= set(item.destinations)
    assert routes.seconds == pytest.approx(sum(max(s.values(), default=0) for s in stages))


@pytest.mark.parametrize(("item", "words"), [("10", "'1' cannot reach '0'"), ("0x", "'x' is not")])
def test_an_impossible_item_is_named(item, words):
    with pytest.raises(InputError, match=words):
        route(network({"01": 8}, both_ways=False), item)
