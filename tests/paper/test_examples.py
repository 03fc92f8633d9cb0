"""The worked examples of Algorithm 2."""

import itertools
import math

import pytest

from tests.paper.oracle import pairs
from thinwire.schedule import (
    Graph,
    Op,
    efficiency,
    makespan,
    order,
    paper_order,
    properties,
    timing_free_order,
)

timed_orders = pytest.mark.parametrize("method", [order, paper_order])
all_orders = pytest.mark.parametrize("method", [order, paper_order, timing_free_order])


@all_orders
def test_two_layers(method):
    graph = Graph({"b": 1, "a": 1}, [Op("op1", 1, ["a"]), Op("op2", 1, ["op1", "b"])])
    assert method(graph) == ["a", "b"]
    assert (makespan(graph, ["a", "b"]), makespan(graph, ["b", "a"])) == (3, 4)
    found = efficiency([1, 1], [1, 1], 3)
    assert (found.U, found.m, found.L, found.E, found.S) == (4, 3, 2, 0.5, 1)


@timed_orders
def test_two_pairs_under_both_readings_of_L(method):
    graph = pairs((1, 4), (3, 2))
    assert method(graph) == [1, 2]
    assert (makespan(graph, [1, 2]), makespan(graph, [2, 1])) == (7, 9)
    found = efficiency([1, 3], [4, 2], 7)
    assert pytest.approx((6, 0.75, 4 / 6)) == (found.L, found.E, found.S)
    assert (found.paper_L, found.paper_E, found.paper_S) == (4, 0.5, 1.5)


@all_orders
def test_nested_needs(method):
    graph = Graph(dict.fromkeys("dcba", 1), [Op(s, 1, list(s)) for s in ("ab", "abc", "abcd")])
    assert properties(graph).M_plus == {"a": 2, "b": 2, "c": 3, "d": 4}
    assert makespan(graph, method(graph)) == 5
    assert max(makespan(graph, other) for other in itertools.permutations("abcd")) == 7


@timed_orders
def test_five_jobs(method):
    graph = pairs((3, 6), (5, 2), (1, 2), (6, 6), (7, 5))
    assert paper_order(graph) == [3, 1, 4, 5, 2]
    assert makespan(graph, method(graph)) == 24


@timed_orders
def test_ties_that_are_not_transitive(method):
    assert makespan(pairs((3, 2), (1, 1), (2, 3)), [1, 2, 3]) == 9
    for jobs in itertools.permutations([(3, 2), (1, 1), (2, 3)]):
        graph = pairs(*jobs)
        assert makespan(graph, method(graph)) == 8


def test_work_that_waits_for_two_transfers():
    graph = Graph({"a": 3, "b": 1, "c": 1}, [Op("short", 1, ["a"]), Op("long", 5, ["b", "c"])])
    found = properties(graph)
    assert found.M == {"short": 3, "long": 2}
    assert found.P == {"a": 1, "b": 0, "c": 0}
    assert found.M_plus == {"a": math.inf, "b": 2, "c": 2}
    assert paper_order(graph)[0] == "a"
    assert makespan(graph, paper_order(graph)) == 10
    assert order(graph) == ["b", "c", "a"]
    assert makespan(graph, order(graph)) == 8
