"""Times a rank's steps. From its own, rank 0 proposes the order of transfers."""

import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise

import numpy as np

from thinwire.control.ratio import Throttle
from thinwire.rounds.config import Agenda
from thinwire.rounds.metrics import Metrics
from thinwire.rounds.notes import Note, Notes, said
from thinwire.schedule import Graph, Op, order, pack, timing_free_order

_STEADY_GROUPS = 12
_MESSAGE_SECONDS, _HEADER_BYTES = 2e-4, 130  # The cost of each message of a transfer.


def is_traced(step: int) -> bool:
    """Whether each weight's first use is timed in the pass before this step."""
    return step in (0, 2, 3, 4, 14, 15, 16) or step % 256 >= 253


def _is_reviewed(step: int) -> bool:
    return is_traced(step) and not is_traced(step + 1)


class Pacer:
    """Every rank heeds the proposals. A fixed ratio has no `throttle`."""

    def __init__(self, agenda: Agenda, rank: int, workers: int, throttle: Throttle | None) -> None:
        self._agenda, self._rank, self._workers, self._throttle = agenda, rank, workers, throttle
        self._traces: deque[dict[int, float]] = deque(maxlen=3)
        self._began: tuple[float, float, float] | None = None
        self._due = False
        self._bytes = np.zeros(0)  # A running mean for each tensor.
        self.first_uses: dict[int, float] = {}

    def guess_order(self) -> None:
        """Until a pass has been timed, weights are taken to be used as they were declared."""
        agenda = self._agenda
        guess = agenda.routes.byte_seconds * self._message_bytes / len(agenda.sizes)
        gaps = dict.fromkeys(range(len(agenda.sizes)), guess)
        agenda.reorder(self._groups(gaps, agenda.sizes, timing_free_order))

    @property
    def _slowdown(self) -> float:
        return self._throttle.slowdown if self._throttle else 1.0

    @property
    def _message_bytes(self) -> float:
        return 4 * float(self._agenda.sizes.sum()) / self._agenda.round_ratio

    def step_ended(self, step: int, metrics: Metrics) -> None:
        """The passes before `step`, counted from this run's start, have been made."""
        clock, coded = metrics.clock(), metrics.seconds["encode"] + metrics.seconds["apply"]
        waited = metrics.seconds["wait"]
        if self._throttle is not None and self._began is not None:
            coding = coded - self._began[1]
            compute = clock - self._began[0] - coding
            self._throttle.step_ended(metrics.steps, compute, coding, waited - self._began[2])
        self._began = clock, coded, waited
        if self.first_uses:
            times = [*self.first_uses.values(), clock]
            self._traces.append(dict(zip(self.first_uses, np.diff(times).tolist(), strict=True)))
            self.first_uses = {}
        self._due |= _is_reviewed(step)

    def note(self, tensor_bytes: np.ndarray, unproved: Collection[int], late: bool) -> Note:
        """For the next round. `tensor_bytes` is what each tensor took of the last message."""
        note = self._throttle.note() if self._throttle else {}
        if self._rank:
            return note
        if late:  # The whole round is applied at once, and one transfer costs least.
            whole = {"order": [[[0, len(self._agenda.sizes)]]]}
            return note | whole if len(self._agenda.groups) > 1 else note
        if len(tensor_bytes) != len(self._bytes):
            self._bytes = np.zeros(len(tensor_bytes))
        self._bytes += (tensor_bytes - self._bytes) / 8
        if not self._due:
            return note
        self._due, agenda = False, self._agenda
        if self._traces:
            latest = self._traces[-1]
            gaps = {t: min(trace.get(t, math.inf) for trace in self._traces) for t in latest}
            gaps = dict.fromkeys(sorted(unproved), 0.0) | gaps
            known = len(self._bytes) == len(agenda.sizes) and self._bytes.any()
            sizes = self._bytes if known else agenda.sizes
            groups = self._groups(gaps, sizes, order)
            if groups != agenda.groups:
                note["order"] = [_ranges(group) for group in groups]
        return note

    def heed(self, notes: Notes) -> None:
        if self._throttle is not None:
            self._throttle.heed(notes)
        for groups in said(notes, "order").values():
            self._agenda.reorder([[t for r in group for t in range(*r)] for group in groups])

    def _groups(
        self, gaps: dict[int, float], weights: np.ndarray, ordering: Callable[[Graph], list]
    ) -> list[list[int]]:
        """Order and pack the tensors. `gaps` has those in use, and the compute after each."""
        byte_seconds = max(self._agenda.routes.byte_seconds * self._slowdown, 1e-15)
        sizes = weights * (self._message_bytes / max(weights.sum(), 1))
        ops: list[Op] = []
        for t, seconds in gaps.items():
            ops.append(Op(f"use {t}", max(seconds, 0.0), (t, *(op.name for op in ops[-1:]))))
        sequence = ordering(Graph(dict(enumerate((sizes * byte_seconds).tolist())), ops))
        overhead = self._workers * _MESSAGE_SECONDS + _HEADER_BYTES * byte_seconds
        compute = [max(gaps.get(t, 0.0), 0.0) for t in sequence]
        ends = pack(sizes[sequence].tolist(), compute, 1 / byte_seconds, overhead)
        # Layers' bytes swing from round to round. A long transfer would turn a swing into a wait,
        # so it is cut again where that costs little.
        passed = np.cumsum(sizes[sequence]) * byte_seconds
        longest = max(passed[-1] / _STEADY_GROUPS, _STEADY_GROUPS * overhead)
        groups: list[list[int]] = []
        for a, b in pairwise([0, *ends]):
            parts = (passed[a:b] - passed[a]) // longest
            members = np.array(sequence[a:b])
            groups += [np.sort(members[parts == part]).tolist() for part in np.unique(parts)]
        return groups


def _ranges(ascending: Sequence[int]) -> list[list[int]]:
    """[1, 2, 3, 7] as [[1, 4], [7, 8]]."""
    ranges: list[list[int]] = []
    for t in ascending:
        if ranges and ranges[-1][1] == t:
            ranges[-1][1] += 1
        else:
            ranges.append([t, t + 1])
    return ranges
