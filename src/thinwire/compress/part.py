"""Lets a rule choose among some of the tensors only."""

from collections.abc import Sequence

import numpy as np
import torch

from thinwire.compress.entries import Entries
from thinwire.compress.residual import Residual


class Part:
    """A `Residual` in which all tensors but some seem to be zero."""

    def __init__(self, whole: Residual, errors: Sequence[torch.Tensor], tensors: list[int]) -> None:
        self._whole, self._shown = whole, np.isin(np.arange(len(errors)), tensors)
        self.sizes, self.moments = whole.sizes, np.zeros((len(errors), 2))
        if tensors:
            rows = [torch.stack([errors[t].sum(), errors[t].norm()]) for t in tensors]
            self.moments[tensors] = torch.stack(rows).cpu().numpy().clip(-1e38, 1e38)
            self.moments[:, 1] **= 2

    def gather(self, floors: np.ndarray, limit: int, dither: float) -> Entries | None:
        return self._whole.gather(np.where(self._shown, floors, np.inf), limit, dither)

    def read(self, positions: np.ndarray) -> np.ndarray:
        tensor = np.searchsorted(np.cumsum(self.sizes), positions, "right")
        return self._whole.read(positions) * self._shown[tensor]
