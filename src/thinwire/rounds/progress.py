"""A line on the terminal for a transfer that takes long."""

import sys
import time
from collections.abc import Iterator, Sequence

from thinwire.route.units import format_duration

_QUIET_SECONDS = 1.0


def shown[T](parts: Sequence[T], what: str, rank: int) -> Iterator[T]:
    """Yields `parts`, which are of about one size. Only rank 0 draws: ranks may share a screen."""
    began, drawn = time.monotonic(), False
    try:
        for done, part in enumerate(parts):
            took = time.monotonic() - began
            if done and took > _QUIET_SECONDS and rank == 0 and sys.stderr and sys.stderr.isatty():
                left = format_duration(took * (len(parts) - done) / done)
                sys.stderr.write(f"\rthinwire: {what}, {done / len(parts):.0%}, {left} left\033[K")
                drawn = True
            yield part
    finally:
        if drawn:
            sys.stderr.write("\r\033[K")
