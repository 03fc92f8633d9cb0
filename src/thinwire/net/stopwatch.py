"""Times a link at its real work, from the acknowledgements of what it carries.

The peer's network thread acknowledges at once, so a device that computes slowly does not count,
and no two clocks need agree.
"""

from collections import deque


class Stopwatch:
    """`busy` is the time for which the link carried the timed frames, less their round trip.

    The first frame after `start` must be empty: its acknowledgement gives the round trip.
    """

    def __init__(self) -> None:
        self.running, self.busy = False, 0.0
        self._trips: deque[float] = deque(maxlen=8)
        self.pending: deque[tuple[int, float, bool]] = deque()  # Number, time, whether first.
        self._first, self._free = False, 0.0

    @property
    def settled(self) -> bool:
        """Whether it has been stopped, and all that it timed has been acknowledged."""
        return not self.running and not self.pending

    def start(self) -> None:
        self.running, self.busy, self._first = True, 0.0, True

    def sent(self, number: int, now: float) -> None:
        if self.running:
            self.pending.append((number, now, self._first))
            self._first = False

    def confirmed(self, number: int, now: float) -> None:
        if not self.pending or self.pending[0][0] != number:
            return
        _, sent, first = self.pending[0]
        if first:
            self._trips.append(now - sent)
        else:
            done = now - min(self._trips)
            self.busy += max(done - max(sent, self._free), 0.0)
            self._free = max(self._free, done)
        self.pending.popleft()  # Last, since another thread reads `busy` once it is settled.
