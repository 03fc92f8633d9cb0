import math
import random

import pytest

from tests.paper.oracle import random_graph, simulate
from thinwire.errors import InputError
from thinwire.schedule import Efficiency, Graph, efficiency, makespan


def test_makespan_matches_a_simulation_and_lies_within_its_bounds():
    for seed in range(200):
        graph = random_graph(seed)
        order = random.Random(seed).sample(list(graph.transfers), len(graph.transfers))
        m = makespan(graph, order)
        assert m == pytest.approx(simulate(graph, order))
        found = efficiency(list(graph.transfers.values()), [op.seconds for op in graph.ops], m)
        assert found.paper_L <= found.L <= m + 1e-9 <= found.U + 2e-9


def test_an_empty_graph_takes_no_time():
    assert makespan(Graph({}, []), []) == 0


@pytest.mark.parametrize("order", [["a"], ["a", "a"], ["a", "c"], ["a", "b", "a"]])
def test_an_order_must_name_each_transfer_once(order):
    with pytest.raises(InputError, match="exactly once"):
        makespan(Graph({"a": 1, "b": 1}, []), order)


def test_nothing_to_overlap():
    assert efficiency([], [], 0) == Efficiency(0, 0, 0, 1, 0, 0, 1, 0)
    assert efficiency([0], [2], 3) == Efficiency(2, 3, 2, 1, 0, 2, 1, 0)
    assert efficiency([], [1, 1], 2) == Efficiency(2, 2, 2, 1, 0, 1, 0, 1)


def test_a_step_slower_than_no_overlap_has_negative_E():
    assert efficiency([1], [1], 3).E == -1


@pytest.mark.parametrize("arguments", [([-1], [1], 1), ([1], [math.nan], 1), ([1], [1], math.inf)])
def test_bad_times(arguments):
    with pytest.raises(InputError, match="finite"):
        efficiency(*arguments)
