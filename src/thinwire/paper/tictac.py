"""The paper's Algorithm 2, completed from TicTac (Hashemi et al., MLSys 2019)."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from thinwire.errors import InputError
from thinwire.paper.graph import Graph, least_cost
from thinwire.paper.waits import Indices, Waits, unpack, weigh


@dataclass(frozen=True)
class Properties:
    """Seconds, for the set R of transfers that are outstanding.

    - `M[op]`: the sum of T(r) over dep(op) ∩ R. A transfer's own M is its time, T(r).
    - `P[r]`: the time of the ops whose only outstanding transfer is r.
    - `M_plus[r]`: the least M among ops that wait for r and another transfer, or infinity.
    """

    M: dict[Hashable, float]
    P: dict[Hashable, float]
    M_plus: dict[Hashable, float]


def properties(graph: Graph, sent: Iterable[Hashable] = ()) -> Properties:
    """M, P and M⁺ once the transfers in `sent` have arrived."""
    outstanding = {name: r for r, name in enumerate(graph.transfers)}
    for name in sent:
        if name not in outstanding:
            raise InputError(f"sent names {name!r}, which is not an outstanding transfer")
        del outstanding[name]
    remaining = sum(1 << r for r in outstanding.values())
    masks = [mask & remaining for mask in graph.masks]
    link = np.array(list(graph.transfers.values()))
    M = weigh(unpack(masks, len(link)), link).tolist()
    P = [0.0] * len(link)
    for op, mask in zip(graph.ops, masks, strict=True):
        if mask.bit_count() == 1:
            P[mask.bit_length() - 1] += op.seconds
    M_plus = _least_shared(masks, M)
    return Properties(
        M={op.name: seconds for op, seconds in zip(graph.ops, M, strict=True)},
        P={name: P[r] for name, r in outstanding.items()},
        M_plus={name: M_plus.get(r, math.inf) for name, r in outstanding.items()},
    )


def timing_free_order(graph: Graph) -> list[Any]:
    """TicTac's order for unknown times: by M⁺, with each transfer counted as 1 and each op as 0.

    M⁺ cannot tell the first two transfers of a chain apart, so a tie goes to the transfer that
    feeds the op with the fewest dependencies. Transfers that no op needs go last.
    """
    M = [mask.bit_count() for mask in graph.masks]
    M_plus = _least_shared(graph.masks, M)
    by_first_use = least_cost(graph.masks, M)
    return graph.complete(sorted(by_first_use, key=lambda r: M_plus.get(r, math.inf)))


def paper_order(graph: Graph) -> list[Any]:
    """The paper's order: take the least transfer, update M, P and M⁺, and repeat.

    A precedes B if min(P_B, M_A) < min(P_A, M_B). Ties under that rule are not transitive, so we
    use Johnson's key, which never contradicts it: transfers with M < P by rising M, then the
    others by falling P. The smaller M⁺ breaks a tie. Transfers that no op needs go last.
    """
    waits = Waits.of(graph)
    return graph.complete(waits.source[johnson(waits)].tolist())


def johnson(waits: Waits) -> Indices:
    """`paper_order` as indices into `waits`. M and P are updated rather than recomputed."""
    n = len(waits.link)
    M = weigh(waits.needs, waits.link)
    missing = waits.needs.sum(axis=1)
    outstanding = np.ones(n, dtype=bool)
    P = np.zeros(n)
    packed_feeds = np.packbits(waits.feeds, axis=1)
    changed = np.ones(len(M), dtype=bool)
    chosen = np.empty(n, dtype=np.intp)
    for step in range(n):
        for job in np.flatnonzero(changed & (missing == 1)):
            P[(waits.needs[job] & outstanding).argmax()] += waits.work[job]
        gains = outstanding & (waits.link < P)
        key = np.where(gains, waits.link, np.inf) if gains.any() else -P
        least = outstanding & (key == key[outstanding].min())
        tied = np.flatnonzero(least)
        r = tied[0]
        if len(tied) > 1:
            # The least M⁺ among the tied is the least M of a shared job that any of them feeds.
            fed = np.unpackbits(np.bitwise_or.reduce(packed_feeds[tied]), count=len(M))
            shared = np.flatnonzero(fed.view(bool) & (missing > 1))
            if len(shared):
                r = (waits.needs[shared[M[shared].argmin()]] & least).argmax()
        chosen[step] = r
        outstanding[r] = False
        changed = waits.feeds[r]
        missing -= changed
        M -= waits.link[r] * changed
    return chosen


def _least_shared(masks: Sequence[int], M: Sequence[float]) -> dict[int, float]:
    """M⁺ by transfer index, where it is finite."""
    return least_cost([mask if mask.bit_count() > 1 else 0 for mask in masks], M)
