"""What a rank has measured: totals, each step's overlap, and a timeline."""

import json
import time
import zlib
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from thinwire.schedule import efficiency

KEPT_STEPS, KEPT_EVENTS = 1000, 20_000
_KINDS = "compute", "encode", "send", "receive", "wait", "apply"
_TRACKS = {"send": 1, "receive": 2}  # All else happens on the training thread, which is 0.

Event = tuple[str, float, float, int]  # What, from, to, and the round.


class Metrics:
    """Times are from `time.perf_counter`."""

    def __init__(self, timeline: bool = False) -> None:
        self.steps = self.dense_bytes = self.encoded_bytes = 0
        self.seconds = {"encode": 0.0, "wait": 0.0, "apply": 0.0}
        self._events: deque[Event] = deque(maxlen=KEPT_EVENTS if timeline else 0)
        self._epoch = time.time() - time.perf_counter()
        self._busy_until = time.perf_counter()
        self._overlaps: deque[tuple[int, list[float], list[float], float]] = deque(
            maxlen=KEPT_STEPS
        )
        self._round = 0
        self._arrivals: list[float] = []
        self._needs: list[float] = []

    now = staticmethod(time.perf_counter)

    def clock(self) -> float:
        """A clock that stops while this rank waits for others."""
        return time.perf_counter() - self.seconds["wait"]

    def spent(self, what: str, since: float) -> float:
        """The training thread did `what` from `since` until now, which is returned."""
        now = time.perf_counter()
        self.seconds[what] += now - since
        if since > self._busy_until:
            self._events.append(("compute", self._busy_until, since, self._round))
        self._events.append((what, since, now, self._round))
        self._busy_until = now
        return now

    def round_began(self, number: int) -> None:
        """The first transfer is about to leave."""
        self._round, self._arrivals, self._needs = number, [time.perf_counter()], [self.clock()]

    def sent(self, since: float, until: float) -> None:
        self._events.append(("send", since, until, self._round))

    def arrived(self, when: float) -> None:
        """The next transfer, which is needed now, was whole at `when`."""
        if self._arrivals:
            self._arrivals.append(max(when, self._arrivals[-1]))
            self._needs.append(self.clock())
            self._events.append(("receive", self._arrivals[-2], self._arrivals[-1], self._round))

    def step_ended(self) -> None:
        """The compute that followed the last round is over."""
        if len(self._arrivals) > 1:
            ends = [*self._needs, self.clock()], time.perf_counter()
            self._overlaps.append((self.steps, self._arrivals, *ends))
        self._arrivals = []

    def summary(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "encoded_bytes": self.encoded_bytes,
            "ratio": self.dense_bytes / self.encoded_bytes if self.encoded_bytes else 1.0,
            **{f"{what}_seconds": seconds for what, seconds in self.seconds.items()},
        }

    def overlaps(self) -> list[dict[str, float]]:
        """Worked out only now, to keep it out of the steps."""
        rows = []
        for step, arrivals, needs, end in self._overlaps:
            transfers = [b - a for a, b in pairwise(arrivals)]
            ops = [max(b - a, 0.0) for a, b in pairwise(needs)]
            found = vars(efficiency(transfers, ops, end - arrivals[0]))
            rows.append({"step": step, "transfers": len(transfers), **found})
        return rows

    def timeline(self) -> bytes:
        """The events on the wall clock, packed small, since they cross the slow links too."""
        rows = [
            (_KINDS.index(what), 1e6 * (a + self._epoch), 1e6 * (b + self._epoch), number)
            for what, a, b, number in self._events
        ]
        steps = np.diff(np.array(rows).reshape(-1, 4).round().astype("<i8"), axis=0, prepend=0)
        return zlib.compress(np.frombuffer(steps.tobytes(), np.uint8).reshape(-1, 32).T.tobytes())


def _unpacked(timeline: bytes | memoryview) -> list[tuple[str, int, int, int]]:
    """The events, with their times in microseconds."""
    planes = np.frombuffer(zlib.decompress(timeline), np.uint8).reshape(32, -1)
    rows = np.frombuffer(planes.T.tobytes(), "<i8").reshape(-1, 4).cumsum(axis=0)
    return [(_KINDS[kind], a, b, number) for kind, a, b, number in rows.tolist()]


def write_timeline(path: str | PathLike[str], timelines: Sequence[bytes | memoryview]) -> None:
    """Write all ranks' events in the Trace Event format, which Perfetto opens."""
    ranks = [_unpacked(timeline) for timeline in timelines]
    zero = min((event[1] for events in ranks for event in events), default=0)
    rows: list[dict[str, Any]] = []
    for rank, events in enumerate(ranks):
        title = {"ph": "M", "pid": rank + 1}
        rows.append(title | {"name": "process_name", "args": {"name": f"rank {rank}"}})
        for name, track in ({"train": 0} | _TRACKS).items():
            tid = 3 * rank + track + 1
            rows.append(title | {"name": "thread_name", "tid": tid, "args": {"name": name}})
        for what, a, b, number in events:
            place = {"pid": rank + 1, "tid": 3 * rank + _TRACKS.get(what, 0) + 1}
            span = {"name": what, "ph": "X", "ts": a - zero, "dur": b - a}
            rows.append(span | place | {"args": {"round": number}})
    Path(path).write_text(json.dumps({"traceEvents": rows}), encoding="utf-8")
