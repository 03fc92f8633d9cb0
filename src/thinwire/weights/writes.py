"""What kind of write the training loop has made to a tensor w, which was showing x + α·e."""

from collections.abc import Iterator

import torch

from thinwire.weights.pieces import pieces

_ROUNDING = 4  # Units in the last place that a sum and its undoing can leave.
_SAMPLE = 64


def view(x: torch.Tensor, e: torch.Tensor, alpha: float, like: torch.Tensor) -> torch.Tensor:
    """x + α·e, as a tensor such as `like` would hold it."""
    return torch.add(x, e, alpha=alpha).to(like)


class Comparison:
    """w beside the view."""

    def __init__(self, w: torch.Tensor, x: torch.Tensor, e: torch.Tensor, alpha: float) -> None:
        self._w, self._x, self._e, self._alpha = w, x, e, alpha

    def _pairs(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for w, x, e in pieces(self._w, self._x, self._e):
            yield w, view(x, e, self._alpha, w)

    def is_equal(self) -> bool:
        return all(torch.equal(w, shown) for w, shown in self._pairs())

    def is_rounding(self) -> bool:
        """Whether a write and its undoing, as in w + d - d, could have left the difference."""
        unit = _ROUNDING * torch.finfo(self._x.dtype).eps
        return all(
            (w - shown).abs().max() <= unit * shown.abs().max() for w, shown in self._pairs()
        )

    def is_overwritten(self) -> bool:
        """Whether most of it has changed."""
        return 2 * sum(int((w != shown).sum()) for w, shown in self._pairs()) > self._w.numel()

    def is_discrete(self) -> bool:
        """Whether it was pruned or quantised: a mean of several such tensors would be neither."""
        for w, shown in self._pairs():
            if len(values := w[w != shown].cpu()):
                few = values[:_SAMPLE].float()
                return bool((values == 0).any()) or 2 * len(few.unique()) < len(few)
        return False
