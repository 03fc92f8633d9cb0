"""How long the links are at work in a step.

Now and then each rank times its links for one round, and says in a note how long the busiest took.
"""

import statistics
from collections import deque

from thinwire.net.mesh import Mesh
from thinwire.rounds.notes import Note, Notes, said

_SAMPLES, _TIMED_EVERY = 3, 16


class Traffic:
    """Nothing is timed until the first `restart`."""

    def __init__(self, mesh: Mesh, sync_every: int) -> None:
        self._mesh, self._sync_every = mesh, sync_every
        self._reports: dict[int, deque[float]] = {}
        self._started = self._timing = self._stale = False
        self.urgent = False
        """Set this to have the next round timed."""

    def restart(self) -> None:
        """Forget what was timed, as the messages have another size from now on."""
        self._reports.clear()
        self._started = self._stale = True

    def note(self, round_number: int) -> Note:
        """What this rank has to say in the round that it is about to send."""
        note: Note = {}
        if self._timing and (busy := self._mesh.stop_timing()) is not None:
            if not self._stale:
                note["busy"] = round(busy / self._sync_every, 5)
            self._timing = False
        lacking = len(self._reports.get(self._mesh.node, ())) < _SAMPLES
        due = lacking or self.urgent or round_number % _TIMED_EVERY == 0
        if self._started and due and not self._timing:
            self._mesh.start_timing()
            self._timing, self._stale, self.urgent = True, False, False
        return note

    def heed(self, notes: Notes) -> None:
        for rank, busy in said(notes, "busy").items():
            self._reports.setdefault(rank, deque(maxlen=_SAMPLES)).append(busy)

    def seconds(self, allowed: float, alarming: float) -> float | None:
        """The busiest link's time, or None while there are too few samples.

        A busy processor only ever adds time, so all of a rank's samples must agree on more than
        `allowed`. One that is `alarming` is too costly to wait for a second opinion.
        """
        reports = self._reports.values()
        if (last := max((each[-1] for each in reports), default=0.0)) >= alarming:
            return last
        if len(self._reports.get(0, ())) < _SAMPLES:
            return None
        return max(min(max(map(statistics.median, reports)), allowed), *map(min, reports))
