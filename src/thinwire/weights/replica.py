"""This rank's copy of the trained weights: x, e and l behind the model's own tensors."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch

from thinwire.compress.entries import Blocks
from thinwire.errors import ThinwireError
from thinwire.weights.backends import passes_for
from thinwire.weights.backends.passes import GAIN, KEEP, Write


def storage_of(tensor: torch.Tensor) -> torch.Tensor:
    """A real-valued alias through which writes leave autograd alone."""
    return torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data


def make(writes: Iterable[Write]) -> None:
    for write in writes:
        write()


class Replica:
    """Tensors are numbered in the order in which they joined.

    A tensor that the user writes to shows its whole residual from then on (α = 1), and goes
    past the lead filter. Only so can the model keep the written values, and the ranks' mean
    keep what all of them wrote.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor], alpha: float) -> None:
        self._alpha = alpha
        self.names: list[str] = []
        self.weights: list[torch.Tensor] = []
        self.edits = np.zeros(0, np.int64)
        """For each tensor, the number of steps before which the user wrote to it."""
        self._build(tensors)
        self.reset(range(len(self.names)))

    def _build(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.names = [*self.names, *tensors]
        self.number = {name: t for t, name in enumerate(self.names)}
        self.weights = [*self.weights, *map(storage_of, tensors.values())]
        self.addresses = [w.data_ptr() for w in self.weights]
        self.edits = np.concatenate([self.edits, np.zeros(len(tensors), np.int64)])
        self.sizes = Blocks.whole([w.numel() for w in self.weights]).hi
        self.size = int(self.sizes.sum())
        self.passes = passes = passes_for(self.weights)
        passes.alpha[:] = np.where(self.edits > 0, 1, self._alpha)
        self.x, self.e, self.lead = passes.x, passes.e, passes.lead

    def extend(
        self, tensors: Mapping[str, torch.Tensor], before: Mapping[str, torch.Tensor]
    ) -> None:
        """Take on more tensors. What one has moved since it was `before` becomes its residual."""
        old, known = self.passes, len(self.names)
        self._build(tensors)
        for part in ("x", "e", "lead"):
            torch._foreach_copy_(getattr(self.passes, part)[:known], getattr(old, part))
        for t in range(known, len(self.names)):
            self.x[t].copy_(storage_of(before.get(self.names[t], self.weights[t])))
        self.accumulate(self.holding())

    def holding(self) -> np.ndarray:
        """Coefficients that pass a change straight to e, and leave the filter as it is."""
        coefficients = np.zeros((len(self.names), 4), np.float32)
        coefficients[:, [GAIN, KEEP]] = 1
        return coefficients

    def accumulate(self, coefficients: np.ndarray) -> None:
        failed = np.flatnonzero(self.passes.accumulate(coefficients))
        if len(failed):
            raise NotFinite(self.names[failed[0]])

    def show(self, tensors: Iterable[int]) -> None:
        """Write the view of these tensors into the model."""
        for t in tensors:
            self.weights[t].copy_(self._view(t))

    def _view(self, t: int) -> torch.Tensor:
        return torch.add(self.x[t], self.e[t], alpha=float(self.passes.alpha[t]))

    @contextmanager
    def showing_shared(self) -> Iterator[None]:
        """Inside, the model holds x. What the user wrote before, or writes inside, stays."""
        edited = np.flatnonzero(self.passes.edited()).tolist()
        written = {t: self.weights[t].clone() for t in edited}
        for w, x in zip(self.weights, self.x, strict=True):
            w.copy_(x)
        try:
            yield
        finally:
            for t, (w, x) in enumerate(zip(self.weights, self.x, strict=True)):
                before = written[t] if t in written else self._view(t).to(w)
                w.copy_(torch.where(w == x.to(w), before, w))

    def reset(self, tensors: Iterable[int]) -> None:
        """Take what the model holds as the shared weights, with nothing left to send."""
        for t in tensors:
            self.x[t].copy_(self.weights[t])
            self.e[t].zero_()
            self.lead[t].zero_()
            self.weights[t].copy_(self.x[t])  # Rounds float64.

    def set_edits(self, t: int, count: int) -> None:
        self.edits[t], self.passes.alpha[t] = count, 1 if count else self._alpha

    def absorb(self) -> bool:
        """Move what the user has written into the residual, and say if there was any."""
        edited = np.flatnonzero(self.passes.edited()).tolist()
        for t in edited:
            w, x, e = self.weights[t], self.x[t], self.e[t]
            if not w.isfinite().all():
                self.show([t])
                raise NotFinite(self.names[t])
            written = (w != self._view(t).to(w)).to(e.device)
            e.copy_(torch.where(written, w.to(e) - x, e - self.lead[t]))
            self.lead[t].zero_()
            self.set_edits(t, self.edits[t] + 1)
            self.show([t])
        return bool(edited)


class NotFinite(ThinwireError):
    """A tensor's change was NaN or infinite. It has been left out."""
