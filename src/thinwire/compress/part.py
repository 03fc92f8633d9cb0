"""Lets a rule choose among some of the tensors only."""

from collections.abc import Sequence

import numpy as np

from thinwire.compress.entries import Entries
from thinwire.compress.residual import Residual


class Part:
    """A `Residual` in which all tensors but some seem to be zero."""

    def __init__(self, whole: Residual, tensors: Sequence[int]) -> None:
        self._whole, self._tensors, self.sizes = whole, tensors, whole.sizes
        self._shown = np.zeros(len(self.sizes), bool)
        self._shown[list(tensors)] = True
        self.measure()

    def measure(self, tensors: Sequence[int] | None = None) -> None:
        self._whole.measure(self._tensors if tensors is None else tensors)
        self.moments = np.where(self._shown[:, None], self._whole.moments, 0.0)

    def gather(self, floors: np.ndarray, limit: int, dither: float) -> Entries | None:
        return self._whole.gather(np.where(self._shown, floors, np.inf), limit, dither)

    def read(self, positions: np.ndarray) -> np.ndarray:
        tensor = np.searchsorted(np.cumsum(self.sizes), positions, "right")
        return self._whole.read(positions) * self._shown[tensor]
