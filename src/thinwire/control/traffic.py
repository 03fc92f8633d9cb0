"""How long the links are at work in a step, from what the members report."""

import statistics
from collections import deque

from thinwire.rounds.config import Config
from thinwire.rounds.notes import Notes

_SAMPLES = 3


class Traffic:
    """The reports since the ratio was last set."""

    def __init__(self) -> None:
        self._reports: dict[int, deque[float]] = {}

    def hear(self, notes: Notes) -> None:
        for rank, note in notes.items():
            if note.busy is not None:
                self._reports.setdefault(rank, deque(maxlen=_SAMPLES)).append(note.busy)
            if note.done:
                self._reports.pop(rank, None)

    def lacks(self, rank: int) -> bool:
        """Whether this rank has yet to report enough."""
        return len(self._reports.get(rank, ())) < _SAMPLES

    def seconds(self, config: Config, allowed: float, alarming: float) -> float | None:
        """The busiest link's time, or None while there are too few samples.

        A busy processor only ever adds time, so all of a rank's samples must agree on more than
        `allowed`. One that is `alarming` is too costly to wait for a second opinion.
        """
        reports = self._reports.values()
        if (last := max((each[-1] for each in reports), default=0.0)) >= alarming:
            return last
        if self.lacks(config.leader):
            return None
        return max(min(max(map(statistics.median, reports)), allowed), *map(min, reports))
