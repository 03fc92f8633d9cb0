"""The names that the docs give are the paper's own."""

from thinwire import schedule
from thinwire.paper import graph, ordering, tictac
from thinwire.route.staged import Item, staged_routes
from thinwire.route.topology import Topology


def test_algorithm_2_is_in_schedule():
    assert all(callable(getattr(schedule, name)) for name in schedule.__all__)
    assert (schedule.Graph, schedule.order) == (graph.Graph, ordering.order)
    assert schedule.paper_order is tictac.paper_order


def test_algorithm_3_is_in_route():
    routes = staged_routes(Topology.star(["a", "b"], "s", 8e6), [Item("a", ("b",), 1e6)])
    assert (routes.trees, routes.seconds) == (((("a", "s"), ("s", "b")),), 2.0)
