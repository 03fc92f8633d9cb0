import math
import random
import statistics

import pytest

from tests.paper.oracle import brute_force, dependencies, pairs, random_graph, simulate
from thinwire.paper.search import good_order
from thinwire.paper.waits import Waits
from thinwire.schedule import Graph, Op, order, paper_order, properties, timing_free_order

all_orders = pytest.mark.parametrize("method", [order, paper_order, timing_free_order])


def heuristic(graph):
    """What `order` does for a large graph, here made to run on a small one."""
    waits = Waits.of(graph)
    return graph.complete(waits.source[good_order(waits)].tolist() if len(waits.link) else [])


def test_optimal_where_each_op_waits_for_one_transfer():
    for seed in range(80):
        graph = random_graph(seed, single=True)
        best = brute_force(graph)
        for method in (order, paper_order, heuristic):
            assert simulate(graph, method(graph)) == pytest.approx(best), (seed, method)


def test_any_small_graph_against_brute_force():
    ratios = []
    for seed in range(150):
        graph = random_graph(seed)
        best = brute_force(graph)
        assert simulate(graph, order(graph)) == pytest.approx(best), seed
        ratios.append(simulate(graph, heuristic(graph)) / best)
    assert statistics.mean(ratios) < 1.005


def test_large_graphs_are_never_worse_than_the_paper():
    for seed in range(20):
        graph = random_graph(seed, size=40)
        found = order(graph)
        assert sorted(found) == sorted(graph.transfers)
        assert found == order(random_graph(seed, size=40))
        ours, paper = simulate(graph, found), simulate(graph, paper_order(graph))
        assert ours <= paper + 1e-9


def test_a_large_graph_whose_work_waits_for_two_transfers():
    transfers, ops = {}, []
    for i in range(20):
        transfers |= {f"a{i}": 3, f"b{i}": 1, f"c{i}": 1}
        ops += [Op(f"short{i}", 1, [f"a{i}"]), Op(f"long{i}", 5, [f"b{i}", f"c{i}"])]
    graph = Graph(transfers, ops)
    # No op can start before 2, and there are 120 seconds of them.
    assert simulate(graph, order(graph)) == 122 < simulate(graph, paper_order(graph))


def test_many_pairs_end_when_johnsons_order_does():
    rng = random.Random(0)
    jobs = [(rng.randint(1, 50), rng.randint(1, 50)) for _ in range(200)]
    early = sorted(job for job in jobs if job[0] < job[1])
    late = sorted((job for job in jobs if job[0] >= job[1]), key=lambda job: -job[1])
    graph = pairs(*jobs)
    assert simulate(graph, order(graph)) == simulate(pairs(*early, *late), range(1, 201))


@pytest.mark.parametrize("method", [order, timing_free_order])
def test_a_long_chain_is_sent_in_order_of_use(method):
    rng = random.Random(0)
    uses = [0, *(1 + r // 2 for r in range(1999))]
    transfers = {r: rng.random() for r in rng.sample(range(2000), 2000)}
    needs = [[f"op{i - 1}"] if i else [] for i in range(uses[-1] + 1)]
    for r, i in enumerate(uses):
        needs[i].append(r)
    graph = Graph(transfers, [Op(f"op{i}", rng.random(), n) for i, n in enumerate(needs)])
    assert [uses[r] for r in method(graph)] == uses


def test_properties_follow_their_definitions():
    for seed in range(60):
        graph = random_graph(seed)
        sent = list(graph.transfers)[: seed % 3]
        left = {op: dep - set(sent) for op, dep in dependencies(graph).items()}
        M = {op: sum(graph.transfers[r] for r in dep) for op, dep in left.items()}
        found = properties(graph, sent)
        assert pytest.approx(M) == found.M
        assert found.P.keys() == found.M_plus.keys() == graph.transfers.keys() - sent
        for r, P in found.P.items():
            assert pytest.approx(sum(op.seconds for op in graph.ops if left[op.name] == {r})) == P
            shared = [M[op] for op, dep in left.items() if dep > {r}]
            assert found.M_plus[r] == pytest.approx(min(shared, default=math.inf))


def test_each_choice_of_the_paper_obeys_its_rule():
    for seed in range(1, 200, 2):
        graph = random_graph(seed)
        chosen, M = paper_order(graph), graph.transfers
        for step, a in enumerate(chosen):
            now = properties(graph, chosen[:step])
            for b in chosen[step + 1 :]:
                assert min(now.P[b], M[a]) <= min(now.P[a], M[b]), seed
                if (M[a], now.P[a]) == (M[b], now.P[b]):
                    assert now.M_plus[a] <= now.M_plus[b], seed


def test_the_timing_free_order_is_by_M_plus_at_unit_times():
    for seed in range(40):
        graph = random_graph(seed)
        unit = Graph(
            dict.fromkeys(graph.transfers, 1), [Op(op.name, 0, op.needs) for op in graph.ops]
        )
        found = timing_free_order(graph)
        assert found == timing_free_order(unit)
        keys = [properties(unit).M_plus[r] for r in found]
        assert keys == sorted(keys)


@all_orders
@pytest.mark.parametrize("size", [1, 3, 30])
def test_unneeded_transfers_go_last_even_when_all_times_are_zero(method, size):
    transfers = dict.fromkeys(["spare", *range(size), "extra"], 0)
    found = method(Graph(transfers, [Op(f"op{r}", 0, [r]) for r in range(size)]))
    assert sorted(found[:-2]) == list(range(size))
    assert found[-2:] == ["spare", "extra"]


@all_orders
def test_graphs_with_nothing_to_order(method):
    assert method(Graph({}, [])) == []
    assert method(Graph({}, [Op("op", 1)])) == []
    assert method(Graph({"b": 2, "a": 1}, [])) == ["b", "a"]
