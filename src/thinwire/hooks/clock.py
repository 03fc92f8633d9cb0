"""A thread that notices a step which stays paused."""

import threading
from collections.abc import Callable
from contextlib import suppress

from thinwire.errors import ThinwireError

SECONDS = 2.0


class Clock:
    """Calls `overdue(step)` for one that has been the latest for SECONDS, or up to twice that."""

    def __init__(self, overdue: Callable[[object], None]) -> None:
        self._overdue, self._stopped = overdue, threading.Event()
        self._thread = threading.Thread(target=self._run, name="thinwire clock", daemon=True)
        self._step: object = None

    def watch(self, step: object) -> None:
        self._step = step
        if self._thread.ident is None:  # Most loops never pause a step.
            self._thread.start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        seen = None
        while not self._stopped.wait(SECONDS):
            if seen is self._step:
                with suppress(ThinwireError):  # The next step raises it.
                    self._overdue(seen)
            seen = self._step
