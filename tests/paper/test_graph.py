import copy
import math

import pytest

from tests.paper.oracle import dependencies, random_graph
from thinwire.errors import InputError
from thinwire.schedule import Graph, Op, makespan, properties


def test_dependencies_are_transitive():
    for seed in range(50):
        graph = random_graph(seed)
        assert graph.dependencies() == dependencies(graph)


def test_depth_has_no_limit():
    ops = [Op(i, 1, [i + 1]) for i in range(20_000)] + [Op(20_000, 1, ["a"])]
    graph = Graph({"a": 1}, ops)
    assert graph.dependencies()[0] == {"a"}
    assert makespan(graph, ["a"]) == 20_002


def test_a_graph_keeps_its_own_copy_and_can_be_copied():
    transfers, needs = {"a": 1}, ["a"]
    graph = Graph(transfers, [Op("op", 2, needs)])
    transfers["a"] = 9
    needs.append("b")
    assert makespan(copy.deepcopy(graph), ["a"]) == 3


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ([Op("x", 1, ["x"])], "cycle"),
        ([Op("x", 1, ["y"]), Op("y", 1, ["a", "z"]), Op("z", 1, ["y"])], "cycle.*'z' needs 'y'"),
        ([Op("x", 1, ["a", "b"])], "'x' needs the unknown name 'b'"),
        ([Op("x", 1), Op("x", 2)], "'x' is used twice"),
        ([Op("a", 1)], "'a' is used twice"),
    ],
)
def test_bad_graphs(ops, message):
    with pytest.raises(InputError, match=message):
        Graph({"a": 1}, ops)


@pytest.mark.parametrize("seconds", [-1, math.nan, math.inf, "1", None])
def test_bad_times(seconds):
    with pytest.raises(InputError, match="transfer 'a'"):
        Graph({"a": seconds}, [])
    with pytest.raises(InputError, match="op 'x'"):
        Op("x", seconds)


@pytest.mark.parametrize("needs", ["weight", 3])
def test_a_bare_name_is_not_a_list_of_needs(needs):
    with pytest.raises(InputError, match="list of names"):
        Op("x", 1, needs)


def test_only_transfers_can_have_been_sent():
    with pytest.raises(InputError, match="'x'"):
        properties(Graph({"a": 1}, [Op("x", 1)]), sent=["x"])
