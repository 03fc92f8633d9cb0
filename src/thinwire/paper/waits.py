"""A graph as a matrix of who waits for what: the form that the searches work on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from thinwire.paper.graph import Graph
from thinwire.schedule.packing import Floats, Indices


def unpack(masks: Sequence[int], width: int) -> NDArray[np.bool_]:
    """Bit sets as the rows of a matrix with `width` columns."""
    size = (width + 7) // 8
    packed = np.frombuffer(b"".join(mask.to_bytes(size, "little") for mask in masks), np.uint8)
    rows = packed.reshape(len(masks), size)
    return np.unpackbits(rows, axis=1, count=width, bitorder="little").view(np.bool_)


def weigh(rows: NDArray[np.bool_], weights: Floats) -> Floats:
    """`rows @ weights`, without the float copy of the matrix that `@` would make."""
    return np.einsum("ij,j->i", rows, weights)


@dataclass(frozen=True)
class Waits:
    """Transfer r takes `link[r]` seconds and job j `work[j]`; `needs[j, r]` if j waits for r.

    A job is all the ops that have one dep(op), since they become ready together. Ops that need
    no transfer and transfers that no op needs are left out: they do not bear on the order.
    `feeds` is `needs` transposed, and `source[r]` is r's index in the graph.
    """

    link: Floats
    work: Floats
    needs: NDArray[np.bool_]
    feeds: NDArray[np.bool_]
    source: Indices

    @classmethod
    def of(cls, graph: Graph) -> Waits:
        jobs: dict[int, float] = {}
        for op, mask in zip(graph.ops, graph.masks, strict=True):
            if mask:
                jobs[mask] = jobs.get(mask, 0.0) + op.seconds
        needs = unpack(list(jobs), len(graph.transfers))
        source = np.flatnonzero(needs.any(axis=0))
        needs = needs.take(source, axis=1)
        link = np.array(list(graph.transfers.values()))[source]
        return cls(link, np.array(list(jobs.values())), needs, needs.T.copy(), source)
