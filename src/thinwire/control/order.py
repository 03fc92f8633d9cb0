"""Chooses the order of a round's transfers, from when the forward pass first uses each weight.

A pass is a chain, and on a chain the paper's Algorithm 2 sends in the order of use.
"""

import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

import numpy as np

from thinwire.rounds.config import Config, Groups
from thinwire.rounds.notes import NOTHING, Note
from thinwire.schedule import pack

_STEADY_GROUPS = 12
_MESSAGE_SECONDS, _HEADER_BYTES = 2e-4, 130  # The cost of each message of a transfer.


def is_traced(step: int) -> bool:
    """Whether each weight's first use is timed in the pass before this step."""
    return step in (0, 2, 3, 4, 14, 15, 16) or step % 256 >= 253


def order_of_use(used: Collection[int], count: int) -> list[int]:
    """All tensors, with those that the pass does not use last."""
    return [*used, *(t for t in range(count) if t not in used)]


def declared_groups(config: Config) -> Groups:
    """Until a pass has been timed, weights are taken to be used as they were declared."""
    guess = config.routes.byte_seconds * config.message_bytes / len(config.sizes)
    return _groups(config, dict.fromkeys(range(len(config.sizes)), guess), config.sizes, 1.0)


class TransferScheduler:
    """Every member keeps its own traces, so that any of them can take over as the leader."""

    def __init__(self) -> None:
        self._traces: deque[dict[int, float]] = deque(maxlen=3)
        self._due = False
        self._bytes = np.zeros(0)  # A running mean for each tensor.

    def step_ended(self, step: int, first_uses: Mapping[int, float], now: float) -> None:
        """The passes before `step`, counted from this run's start, used these tensors then."""
        if first_uses:
            gaps = np.diff([*first_uses.values(), now]).tolist()
            self._traces.append(dict(zip(first_uses, gaps, strict=True)))
        self._due |= is_traced(step) and not is_traced(step + 1)

    def sent(self, tensor_bytes: np.ndarray) -> None:
        """What each tensor took of a message."""
        if len(tensor_bytes) != len(self._bytes):
            self._bytes = np.zeros(len(tensor_bytes))
        self._bytes += (tensor_bytes - self._bytes) / 4

    def propose(
        self, config: Config, urgent: Collection[int], at_once: bool, slowdown: float
    ) -> Note:
        """The leader's note.

        `urgent` tensors are needed before the pass begins. If the whole round is applied `at_once`,
        one transfer costs least.
        """
        if at_once:
            return Note(order=[[(0, len(config.sizes))]]) if len(config.groups) > 1 else NOTHING
        due, self._due = self._due, False
        if not due or not self._traces:
            return NOTHING
        gaps = {t: min(trace.get(t, math.inf) for trace in self._traces) for t in self._traces[-1]}
        gaps = dict.fromkeys(sorted(urgent), 0.0) | gaps
        known = len(self._bytes) == len(config.sizes) and self._bytes.any()
        groups = _groups(config, gaps, self._bytes if known else config.sizes, slowdown)
        return NOTHING if groups == config.groups else Note(order=list(map(_ranges, groups)))


def _groups(config: Config, gaps: dict[int, float], weights: np.ndarray, slowdown: float) -> Groups:
    """Order and pack the tensors. `gaps` has those in use, and the compute after each."""
    byte_seconds = max(config.routes.byte_seconds * slowdown, 1e-15)
    sizes = weights * (config.message_bytes / max(weights.sum(), 1))
    sequence = order_of_use(gaps, len(sizes))
    workers = sum(share > 0 for share in config.shares)
    overhead = workers * _MESSAGE_SECONDS + _HEADER_BYTES * byte_seconds
    compute = [max(gaps.get(t, 0.0), 0.0) for t in sequence]
    ends = pack(sizes[sequence].tolist(), compute, 1 / byte_seconds, overhead)
    # Layers' bytes swing from round to round. A long transfer would turn a swing into a wait,
    # so it is cut again where that costs little.
    passed = np.cumsum(sizes[sequence]) * byte_seconds
    longest = max(passed[-1] / _STEADY_GROUPS, _STEADY_GROUPS * overhead)
    groups: list[tuple[int, ...]] = []
    for a, b in pairwise([0, *ends]):
        parts = (passed[a:b] - passed[a]) // longest
        members = np.array(sequence[a:b])
        groups += [tuple(np.sort(members[parts == part]).tolist()) for part in np.unique(parts)]
    return tuple(groups)


def _ranges(ascending: Sequence[int]) -> list[tuple[int, int]]:
    """(1, 2, 3, 7) as [(1, 4), (7, 8)]."""
    ranges: list[tuple[int, int]] = []
    for t in ascending:
        ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == t else t, t + 1))
    return ranges
