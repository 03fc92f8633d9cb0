"""Makes what rounds do not carry, frozen parameters and buffers, agree when a run ends."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from thinwire.hooks.modules import buffers_of
from thinwire.net.collective import Group
from thinwire.rounds.broadcast import average, broadcast, differences
from thinwire.weights.pieces import checksum, pieces, storage_of

_ROUNDINGS, _MOST_NOISE = 32, 0.02  # Units in the last place, and a share of the tensor's norm.
_TILE, _PROJECTIONS = 4099, 8


class Untrained:
    """Remembers a few numbers about each of these tensors, to tell later how it has changed."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._checksums = {name: checksum([tensor]) for name, tensor in tensors.items()}
        self._sketches = {
            name: _sketch(t)
            for name, t in tensors.items()
            if isinstance(t, nn.Parameter) and _is_inexact(t)
        }

    def agree(
        self,
        group: Group,
        model: nn.Module,
        tensors: Mapping[str, torch.Tensor],
        shares: np.ndarray,
        source: int,
        loaded: bool,
    ) -> None:
        """Average the parameters and normalisation statistics that differ, unless the source has
        `loaded` its own. All else follows the source."""
        # What some rank has not got is the others' own affair.
        changes = group.gather(sorted(tensors.keys() ^ self._checksums.keys()))
        common = sorted(set.intersection(*(self._checksums.keys() ^ names for names in changes)))
        odd = differences(group, [tensors[name] for name in common], source)
        if not (names := [name for name, ranks in zip(common, odd, strict=True) if ranks]):
            return
        moved = dict(
            zip(
                names,
                np.array(group.gather([self._has_moved(n, tensors[n]) for n in names])).T,
                strict=True,
            )
        )
        names = [name for name in names if moved[name].any()]
        meaningful = self._sketches.keys() | buffers_of(model, statistics=True).keys()
        means = [
            name
            for name in names
            if name in meaningful and _is_inexact(tensors[name]) and not loaded
        ]
        average(group, [tensors[name] for name in means], [moved[name] * shares for name in means])
        broadcast(group, [tensors[name] for name in names if name not in means], source)

    def _has_moved(self, name: str, tensor: torch.Tensor) -> bool:
        """By more than rounding, which merging an adapter and taking it out again leaves behind."""
        if name not in self._sketches:
            return checksum([tensor]) != self._checksums.get(name)
        (norm, *old), (_, *new) = self._sketches[name], _sketch(tensor)
        noise = min(_ROUNDINGS * torch.finfo(tensor.dtype).eps, _MOST_NOISE) * norm
        return not np.sqrt(np.mean(np.subtract(new, old) ** 2)) <= noise


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _sketch(tensor: torch.Tensor) -> np.ndarray:
    """Its norm, and then random projections, each of which moves about as far as it does."""
    folded, squares = torch.zeros(_TILE, dtype=torch.float64, device="cpu"), 0.0
    for (piece,) in pieces(storage_of(tensor)):
        flat = piece.reshape(-1).cpu().double()
        folded += nn.functional.pad(flat, (0, -len(flat) % _TILE)).view(-1, _TILE).sum(0)
        squares += float(flat @ flat)
    return np.array([squares**0.5, *_SIGNS @ folded.numpy()])


_SIGNS = np.random.default_rng(0).choice([-1.0, 1.0], (_PROJECTIONS, _TILE))
