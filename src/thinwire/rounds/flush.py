"""Delivers the residuals at the end of a run, as far as that changes the result."""

import math
from collections.abc import Collection, Iterator
from functools import partial

import numpy as np

from thinwire.compress.budget import budget_bytes, is_lossless
from thinwire.compress.compressor import Compressor, Controller
from thinwire.compress.entries import Entries, starts_of
from thinwire.compress.residual import HostResidual
from thinwire.compress.rules import EntropyRule
from thinwire.rounds.config import Config
from thinwire.rounds.progress import shown
from thinwire.rounds.round import Rounds
from thinwire.weights.replica import Replica

_NEGLIGIBLE = 0.01  # Of the energy of the run's whole movement.
_FINEST, _SHORT = 0.002, 50  # A run of so few steps leaves no more than this of the residuals'.
_SMALL = 32_768  # Bytes. A model of this size is delivered whole, and a short run gets as many.
_LEAST_PART, _MOST_PARTS = 2**19, 128  # Coding takes about 30 bytes for each weight of a part.


def flush_ratio(config: Config, owed: float, movement: float, steps: int) -> float | None:
    """The ratio at which to send the residuals, or None if they are negligible already.

    `owed` is their energy, and `movement` that of the run's. In a short run they are most of what
    was learnt last, whatever their size, so the share that may be left grows with the steps.
    """
    if not owed and not any(share == 0 for share in config.shares):  # A server's is not counted.
        return None
    left = min(_NEGLIGIBLE * movement / owed if owed else 1.0, _FINEST * (steps / _SHORT) ** 2)
    if config.dense_bytes <= _SMALL or config.lossless:
        return 1.0
    if left <= _FINEST:
        return min(32 / 5, config.round_ratio, config.dense_bytes / _SMALL)
    # Each bit for a normal value leaves a quarter of the error, after half a bit for our code.
    return None if left >= 1 else min(32 / (0.5 - math.log2(left) / 2), config.round_ratio)


def flush(rounds: Rounds, tensors: Collection[int], ratio: float) -> Iterator[None]:
    """Send these tensors' residuals by water-filling, which leaves the least, whatever the run's
    rule. The caller applies a round at each yield."""
    if tensors and is_lossless(ratio):
        rounds.open()
        rounds.send(True)
        yield
        return
    starts = starts_of(rounds.config.sizes)
    step = max(_LEAST_PART, math.ceil(starts[-1] / _MOST_PARTS))
    wanted = np.isin(np.arange(len(starts) - 1), list(tensors))
    for first in shown(range(0, starts[-1], step), "delivering the last updates", rounds.mesh.node):
        lo, hi = (
            np.clip(at, starts[:-1], starts[1:]) - starts[:-1] for at in (first, first + step)
        )
        window = _Window(rounds.replica, lo, np.where(wanted, hi, lo))
        if size := len(window.values):
            # The search begins where a normal residual would end.
            rms = math.sqrt(window.moments[:, 1].sum() / size)
            controller = Controller(level=2.5 * rms * 2 ** (-32 / ratio), slope=0.3)
            compress = Compressor(EntropyRule(), controller=controller).compress
            rounds.open()
            rounds.send(partial(compress, window, budget_bytes=budget_bytes(size, ratio)))
            yield


class _Window(HostResidual):
    """A copy of elements `lo[t]` to `hi[t]` of each tensor's residual."""

    def __init__(self, replica: Replica, lo: np.ndarray, hi: np.ndarray) -> None:
        super().__init__(hi - lo)
        self._lo = lo.astype(np.int32)
        for t in np.flatnonzero(self.sizes).tolist():
            self.values[self.starts[t] : self.starts[t + 1]] = replica.owed(t, lo[t], hi[t])
        self.measure()

    def gather(self, floors: np.ndarray, limit: int, dither: float) -> Entries | None:
        if (entries := super().gather(floors, limit, dither)) is not None:
            entries.index[:] += np.repeat(self._lo[entries.tensor], entries.counts)
        return entries
