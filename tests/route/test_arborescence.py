import networkx as nx
import numpy as np
import pytest

from thinwire.route.arborescence import cheapest_parents


@pytest.mark.parametrize("seed", range(40))
def test_it_costs_what_networkx_finds(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.integers(2, 12))
    cost = rng.integers(1, 6 if seed % 2 else 1000, (n, n)).astype(float)
    cost = np.minimum(cost, cost.T) if seed % 3 else cost  # Symmetric costs make nested cycles.
    root = int(rng.integers(n))
    parents = cheapest_parents(cost, root)

    tree = nx.DiGraph((parents[v], v) for v in range(n) if v != root)
    assert nx.is_arborescence(tree) and len(tree) == n
    graph = nx.DiGraph()
    graph.add_weighted_edges_from((a, b, w) for (a, b), w in np.ndenumerate(cost) if a != b != root)
    best = nx.minimum_spanning_arborescence(graph).size("weight")
    assert sum(cost[edge] for edge in tree.edges) == best


def test_an_unreachable_cycle_has_no_tree():
    cost = np.full((3, 3), np.inf)
    cost[1, 2] = cost[2, 1] = cost[1, 0] = 1
    assert cheapest_parents(cost, 0) is None
