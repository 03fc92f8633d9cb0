"""Applies the round in flight as late as it can: each transfer just before it is first needed."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from thinwire.control.order import Pacer
from thinwire.errors import ThinwireError
from thinwire.hooks.gate import Gate
from thinwire.rounds.round import Rounds

_MOST_GATES = 256  # Closing and opening this many takes a few milliseconds.


class Landing:
    """Joins the gate to the rounds, and tells the pacer when each weight was first used."""

    def __init__(self, rounds: Rounds, pacer: Pacer) -> None:
        self._rounds, self._pacer = rounds, pacer
        self.gate = Gate(self._on_use)
        self._lock = threading.RLock()  # Another thread may touch a weight, as autograd's do.
        self._timing = False

    @contextmanager
    def working(self) -> Iterator[None]:
        """For all work on the weights. After a failure, none of them is waited for again."""
        with self._lock:
            try:
                with self._rounds.failing_together():
                    yield
            except ThinwireError:
                self.open()
                raise

    def hold_back(self, urgent: Collection[int], timing: bool) -> None:
        """Wait now for `urgent` tensors and any whose first use may go unseen. Gate the others.

        With `timing`, each tensor has a gate of its own, even if its update is in.
        """
        rounds, gate, self._timing = self._rounds, self.gate, timing
        for t in gate.unproved.union(urgent):
            rounds.land(t)
        # The first transfer is needed at once. Its gates hide only what comes before the pass.
        first = rounds.flight.program.transfers[0].tensors if rounds.flight else []
        if len(first) > _MOST_GATES:
            rounds.land(first[0])
        if timing:
            gate.close(range(len(gate.parameters)))
        elif flight := rounds.flight:
            gate.close(t for t, slot in flight.program.last_slot.items() if slot >= flight.applied)

    def land(self) -> None:
        """Apply all of the round in flight."""
        with self.working():
            self._rounds.land()
            self.open()

    def open(self) -> None:
        self.gate.open(self.gate.closed)

    def _on_use(self, t: int) -> None:
        with self.working():
            ready = self._rounds.land(t)
            if self._timing:
                self._pacer.first_uses[t] = self._rounds.metrics.clock()
            self.gate.open([t] if self._timing else [t, *ready])
