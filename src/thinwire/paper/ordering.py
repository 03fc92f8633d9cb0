"""The default order: pick the method that suits the graph."""

from itertools import pairwise
from typing import Any

from thinwire.paper.exact import best_order
from thinwire.paper.graph import Graph
from thinwire.paper.search import good_order
from thinwire.paper.tictac import timing_free_order
from thinwire.paper.waits import Waits

EXACT_LIMIT = 12


def order(graph: Graph) -> list[Any]:
    """The transfers' names, in an order that makes `makespan` small. Deterministic.

    It is optimal for a chain, where each op depends on one transfer, and where at most 12
    transfers are needed. Otherwise it is a heuristic's, and no worse than `paper_order`.
    Transfers that no op needs go last.
    """
    if _is_chain(graph):
        return timing_free_order(graph)
    waits = Waits.of(graph)
    solve = best_order if len(waits.link) <= EXACT_LIMIT else good_order
    return graph.complete(waits.source[solve(waits)].tolist())


def _is_chain(graph: Graph) -> bool:
    """Whether each dep(op) holds all smaller ones. Order of use is then best, at any times."""
    return all(a & b == a for a, b in pairwise(sorted(graph.masks)))
