"""What is done to an optimizer's change on its way through the residual.

The view. If every residual were delivered, the weights would be x + Σs·e, for shares s. A rank
knows its own term alone, so its model holds x + s·e. With more, it trains on its own noise.

The lead. A residual delays an update, as momentum μ does by μ/(1-μ) steps, and the two together
cost accuracy. So the update runs ahead by a third of that lag. The total movement is the same.
A lead also amplifies a swing from one step to the next, and near the optimizer's own limit of
stability it would diverge. So it is halved whenever two updates in a row turn back on the one
before. A single turn belongs to a slower swing, which the lead damps. It recovers only to half
of where the swing began, which would else come back, and further as the learning rate falls.

The overshoot. A weight that drifts is always behind by what its residual holds. So an entry is
sent a little larger than it is, and the residual takes the difference back.

The gain. An optimizer that divides by the gradient's size divides by that of a local batch,
which is noisier than the mean of all ranks' batches, and so takes steps that are too short. With
shares s and a correlation ρ between the ranks' gradients, the mean's square is q + (1-q)·ρ of
a local one's, where q = Σs². Steps are lengthened by the root of that.
"""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import optim

from thinwire.compress.entries import starts_of
from thinwire.weights.backends.passes import GAIN, LEAD, PULL

_LEAST_VIEW, _MOST_VIEW = 1 / 8, 1 / 2
_LEAD_SHARE, _HALF_LEAD_RATIO = 1 / 3, 15.0
_RECOVERY = 1 / 128  # Of the lead, in each step that does not swing.
_SWING_STEPS = 16
_OVERSHOOT, _HALF_OVERSHOOT_RATIO = 0.45, 150.0  # In thresholds.
_LATE_LEAD = 2.0  # Steps by which a late round looks ahead, where no residual delays it more.
_MOST_GAIN = 4.0
_SKETCH = 256  # Gradient entries whose signs the ranks compare.

_ADAMS = optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.Adamax
_NORMALISING = optim.Adam, optim.AdamW, optim.NAdam, optim.RMSprop, optim.Adagrad


def is_known(optimizer: optim.Optimizer) -> bool:
    """Whether its momentum can be read."""
    return isinstance(optimizer, (*_ADAMS, optim.SGD, optim.RMSprop))


def view_share(share: float, optimizers: Sequence[optim.Optimizer]) -> float:
    """α for a rank with this share of the mean. It is a power of two, so that α·e is exact.

    A small α under momentum needs the lead, which an unknown optimizer does not get.
    """
    if not all(map(is_known, optimizers)):
        return _MOST_VIEW
    return 2.0 ** round(math.log2(min(max(share, _LEAST_VIEW), _MOST_VIEW)))


def _faded(ratio: float, half: float) -> float:
    """0 for a lossless round, a half at `half` past that, and then on towards 1."""
    return (ratio - 1) / (ratio - 1 + half)


def overshoot(ratio: float) -> float:
    """The share of the threshold that is added to the magnitude of an entry."""
    return _OVERSHOOT * _faded(ratio, _HALF_OVERSHOOT_RATIO)


@dataclass
class Calm:
    """The share of the lead that the next step may take."""

    share: float = 1.0
    turned: bool = False
    limit: float = math.inf
    """The most that the share times the learning rate may be: half of what last set off a swing."""
    quiet: int = _SWING_STEPS
    rate: float = 1.0

    def observe(self, persistence: float) -> None:
        swings, self.turned = self.turned and persistence < 0, persistence < 0
        if swings and self.quiet >= _SWING_STEPS and self.rate:  # Else it is the last, dying down.
            self.limit = self.share * self.rate / 2
        most = min(self.limit / self.rate, 1.0) if self.rate else 1.0
        self.share = min(self.share / 2 if swings else self.share + _RECOVERY, most)
        self.quiet = 0 if swings else self.quiet + 1


def lead(
    optimizer: optim.Optimizer, group: dict[str, Any], ratio: float, calm: float, late: bool
) -> float:
    """The steps by which a group runs ahead. On time, 0 for an unknown optimizer or ratio 1."""
    momentum = 0.0
    if isinstance(optimizer, _ADAMS):
        momentum = float(group["betas"][0])
    elif isinstance(optimizer, optim.SGD | optim.RMSprop):
        momentum = float(group["momentum"])
    lag = momentum / (1 - momentum) if 0 < momentum < 1 else 0.0
    if group.get("nesterov") or isinstance(optimizer, optim.NAdam):
        lag *= momentum
    sparse = _faded(ratio, _HALF_LEAD_RATIO)
    return calm * _LEAD_SHARE * lag * sparse + _LATE_LEAD * late * (1 - sparse)


def moves_unused(optimizer: optim.Optimizer) -> bool:
    """Whether lossless rounds are DDP for it, and a gradient of zero would move a weight."""
    groups = optimizer.param_groups
    return isinstance(optimizer, optim.SGD) and any(
        g["momentum"] or g["weight_decay"] for g in groups
    )


def decay_rate(optimizer: optim.Optimizer, group: dict[str, Any]) -> float:
    """The share of a weight that a step removes apart from the gradient. It needs no gain."""
    decoupled = isinstance(optimizer, optim.AdamW) or group.get("decoupled_weight_decay")
    return float(group["lr"]) * group["weight_decay"] if decoupled else 0.0


@dataclass
class Gain:
    """Estimates ρ from the signs of a few gradient entries, which ranks send in their notes."""

    correlation: float = 1.0
    samples: int = 0

    def value(self, shares: Sequence[float]) -> float:
        q = sum(share * share for share in shares)
        return min((1 - (1 - q) * (1 - max(self.correlation, 0.0))) ** -0.5, _MOST_GAIN)

    @staticmethod
    def is_due(step: int, message_bytes: float) -> bool:
        """Often at first, and then so that the signs add under 1% to the traffic."""
        return step & (step - 1) == 0 or step % max(int(12_000 / message_bytes), 8) == 0

    @staticmethod
    def sketch(parameters: Sequence[torch.Tensor], seed: int) -> str:
        """The signs of the gradient, two bits each, at places that depend on `seed` alone."""
        starts = starts_of([parameter.numel() for parameter in parameters])
        places = np.sort(np.random.default_rng(seed).integers(max(starts[-1], 1), size=_SKETCH))
        edges, signs = np.searchsorted(places, starts), np.zeros(_SKETCH, np.float32)
        # Views cost a device no work, so it has a launch or two however many tensors there are.
        kinds: dict[object, tuple[list[int], list[torch.Tensor]]] = {}
        for t in np.flatnonzero(np.diff(edges)).tolist():
            if (grad := parameters[t].grad) is not None and not grad.is_sparse:
                rows, values = kinds.setdefault((grad.dtype, grad.device), ([], []))
                rows += range(edges[t], edges[t + 1])
                index = np.unravel_index(
                    places[edges[t] : edges[t + 1]] - starts[t], (1, *grad.shape)
                )
                offsets = np.dot((0, *grad.stride()), index) + grad.storage_offset()
                values += [grad.detach().as_strided((1,), (1,), at) for at in offsets.tolist()]
        for rows, values in kinds.values():
            signs[rows] = torch.cat(values).cpu().real.sign().float().numpy()
        return base64.b64encode(np.packbits([signs > 0, signs < 0]).tobytes()).decode()

    def observe(self, sketches: Sequence[str]) -> None:
        """Take in several ranks' sketches of the same step."""
        if len(sketches) < 2 or len(set(map(len, sketches))) > 1:
            return
        rows = [np.unpackbits(np.frombuffer(base64.b64decode(s), np.uint8)) for s in sketches]
        positive, negative = np.split(np.array(rows, np.int64), 2, axis=1)
        signs = positive - negative
        if own := int((signs**2).sum()):
            agreement = (int((signs.sum(axis=0) ** 2).sum()) - own) / (len(signs) - 1) / own
            self.samples += 1
            # Normal variables with correlation ρ have signs with correlation 2·asin(ρ)/π.
            error = math.sin(agreement * math.pi / 2) - self.correlation
            self.correlation += error / min(self.samples, 16)


@dataclass
class Corrections:
    """What one rank's corrections carry from step to step."""

    shares: Sequence[float]
    every_step: bool  # Whether each step has a round. If not, there is no gain.
    gain: Gain = field(default_factory=Gain)
    calm: Calm = field(default_factory=Calm)

    def gains(self, optimizer: optim.Optimizer) -> bool:
        return self.every_step and isinstance(optimizer, _NORMALISING)

    def fill(
        self,
        table: np.ndarray,
        optimizer: optim.Optimizer,
        rows: Sequence[np.ndarray],
        parameters: Sequence[torch.Tensor],
        ratio: float,
        late: bool,
    ) -> None:
        """Set the coefficients of `accumulate` in the `rows` of each of an optimizer's groups."""
        gain = self.gain.value(self.shares) if self.gains(optimizer) else 1.0
        if is_known(optimizer):
            self.calm.rate = float(optimizer.param_groups[0]["lr"])
        for group, own in zip(optimizer.param_groups, rows, strict=True):
            row = np.zeros(4, np.float32)
            row[GAIN], row[LEAD] = gain, lead(optimizer, group, ratio, self.calm.share, late)
            table[own] = row
            if gain != 1 and (decay := decay_rate(optimizer, group)):
                stepped = [t for t in own.tolist() if parameters[t].grad is not None]
                table[stepped, PULL] = (gain - 1) * decay
