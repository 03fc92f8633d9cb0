"""Shortest paths on a matrix of lengths, which are positive, and infinite where there is no hop."""

from collections.abc import Sequence

import numpy as np
lazy from scipy.sparse import csr_array
lazy from scipy.sparse.csgraph import dijkstra

_FEW_HOSTS = 300  # up to here, Floyd-Warshall is quicker than importing SciPy


def distances(length: np.ndarray, sources: Sequence[int]) -> dict[int, np.ndarray]:
    """From each of `sources` to every host."""
    if len(length) <= _FEW_HOSTS:
        rows = _floyd_warshall(length)[0][sources]
    else:
        rows = dijkstra(_sparse(length), indices=sources)
    return dict(zip(sources, rows, strict=True))


def first_hops(length: np.ndarray) -> np.ndarray:
    """For each pair (a, b), the host after a on the shortest path to b."""
    if len(length) <= _FEW_HOSTS:
        return _floyd_warshall(length)[1]
    return dijkstra(_sparse(length.T), return_predecessors=True)[1].T


def _sparse(length: np.ndarray) -> csr_array:
    """Given a dense matrix, SciPy would take any length under 1e-8 for no hop."""
    return csr_array(np.where(np.isfinite(length), length, 0))


def _floyd_warshall(length: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distance = length.copy()
    np.fill_diagonal(distance, 0)
    first = np.tile(np.arange(len(length)), (len(length), 1))
    for k in range(len(length)):
        through = distance[:, k, None] + distance[k]
        np.copyto(first, first[:, k, None].copy(), where=through < distance)
        np.minimum(distance, through, out=distance)
    return distance, first
