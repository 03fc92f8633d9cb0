"""What a connection between two hosts crosses, for all pairs: resources, latency and loss."""

from collections.abc import Mapping
from functools import cache
from itertools import pairwise, zip_longest
from typing import NamedTuple

import numpy as np

from thinwire.errors import InputError
from thinwire.route.topology import Topology

_MOST_ENTRIES = 40_000_000
_SEGMENT_BYTES = 1448


class _Hops(NamedTuple):
    """From one node to the hosts `targets`. `kept` is the share of packets that arrive."""

    targets: np.ndarray
    uses: np.ndarray
    latency: np.ndarray
    kept: np.ndarray


def trace_hops(
    topology: Topology, index: Mapping[str, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A `Fabric`'s capacity, uses and latency, for the hosts in `index`."""
    rates = [np.inf] + [link.rate for link in topology.links]
    loaded = {edge: [i + 1] for i, edge in enumerate(topology.link)}
    for limit in topology.limits:
        for edge in limit.links:
            loaded[edge].append(len(rates))
        rates.append(limit.rate)

    @cache
    def traced(start: str) -> _Hops:
        found = []
        for end, path in topology.paths_from(start).items():
            if end in index and end != start:
                used, latency, kept = [], 0.0, 1.0
                for edge in pairwise(path):
                    link = topology.link[edge]
                    used += loaded[edge]
                    latency += link.latency
                    kept *= 1 - link.loss
                _check_width(len(used), len(index), start)
                found.append((index[end], used, latency, kept))
        if not found:
            return _Hops(np.zeros(0, np.intp), np.zeros((0, 1), np.intp), np.zeros(0), np.ones(0))
        targets, lists, *sums = zip(*found, strict=True)
        uses = np.array(list(zip_longest(*lists, fillvalue=0))).T
        return _Hops(np.array(targets), uses, *(np.array(column) for column in sums))

    def leaving(name: str) -> _Hops:
        """All the hosts on one switch share its paths, which spares N² of them."""
        if (link := topology.access_link(name)) is None:
            return traced(name)
        onward = traced(link.target)
        targets, uses, latency, kept = (column[onward.targets != index[name]] for column in onward)
        first = np.tile(loaded[name, link.target], (len(targets), 1))
        return _Hops(targets, np.c_[first, uses], link.latency + latency, (1 - link.loss) * kept)

    rows = []
    for name in index:
        row = leaving(name)
        if (lossy := row.kept < 1).any():
            own = np.where(lossy, len(rates) + lossy.cumsum() - 1, 0)
            rates += _lossy_rate(row.latency[lossy], 1 - row.kept[lossy]).tolist()
            row = row._replace(uses=np.c_[row.uses, own])
        _check_width(row.uses.shape[1], len(index), name)
        rows.append(row)
    size, width = len(rows), max(row.uses.shape[1] for row in rows)
    uses, latency = np.zeros((size, size, width), np.intp), np.zeros((size, size))
    for a, row in enumerate(rows):
        uses[a, row.targets, : row.uses.shape[1]] = row.uses
        latency[a, row.targets] = row.latency
    return np.array(rates) / 8, uses, latency


def _check_width(width: int, hosts: int, name: str) -> None:
    if width * hosts**2 > _MOST_ENTRIES:
        raise InputError(f"a path from {name!r} crosses too many links and limits")


def _lossy_rate(latency: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """What one TCP connection holds, in bit/s: MSS / RTT · √(3 / 2p) (Mathis et al., 1997)."""
    return 8 * _SEGMENT_BYTES / np.maximum(2 * latency, 1e-4) * np.sqrt(1.5 / loss)
