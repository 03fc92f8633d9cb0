"""The last rounds of a run, after which all ranks hold the same trained weights."""

from collections.abc import Collection

import numpy as np
import torch

from thinwire.compress.compressor import Compressor, Controller
from thinwire.compress.part import Part
from thinwire.compress.rules import EntropyRule
from thinwire.net.collective import Group
from thinwire.rounds.broadcast import average
from thinwire.rounds.config import LOSSLESS_BELOW
from thinwire.rounds.round import Rounds

_FLUSH_RATIO = 32 / 5  # Five bits a weight deliver 99.8% of a normal residual's energy.
_PART_SIZE = 2**21  # Weights for each round. Coding takes 16 bytes of memory for each.
_CODING_SECONDS = 3e-8  # For each weight, on a quick processor. A link may be quicker still.
_FLUSH_BYTES = 32_768  # A small model gets at least this much, or is delivered whole.


def conclude(
    rounds: Rounds,
    group: Group,
    pinned: dict[int, torch.Tensor],
    loaded: Collection[int],
    lossless_seconds: float,
) -> tuple[int, bool]:
    """Wait for all ranks, deliver the residuals, and write the result into the model.

    `pinned` has the values of the tensors that the user keeps writing to, and of those that
    were just `loaded`. A mean of the former keeps a clamp or a mask that every rank applied,
    so it is taken exactly. The latter stand as they are. `lossless_seconds` is what a lossless
    round would take, or infinite where timing must not change the result.

    Returns the rank that the others should match, and whether it has loaded weights.
    """
    replica, entered = rounds.replica, rounds.count
    rounds.checking = False  # A rank that has loaded weights is out of step until the end.
    rounds.land()
    while len(rounds.finished) < group.size:
        rounds.send(None, {} if group.node in rounds.finished else {"done": True})
        rounds.land()

    is_quick = lossless_seconds < _CODING_SECONDS * replica.size
    cards = group.gather([entered, sorted(pinned), sorted(loaded), is_quick])
    last = [card[0] == max(card[0] for card in cards) for card in cards]
    loaders = [rank for rank, card in enumerate(cards) if card[2]]
    source = loaders[0] if loaders else last.index(True)
    given = set(cards[source][2])
    exact = sorted({t for card in cards for t in card[1]} - given)

    torch._foreach_sub_(replica.e, replica.lead)
    torch._foreach_zero_(replica.lead)
    means = [pinned[t] if t in pinned else replica.x[t] + replica.e[t] for t in exact]
    means = [mean.to(replica.weights[t].dtype) for t, mean in zip(exact, means, strict=True)]
    for t in [*exact, *given]:
        replica.e[t].zero_()
    everything = range(len(replica.names))
    replica.show(everything)
    if not rounds.agenda.lossless or any(group.gather(any(e.any() for e in replica.e))):
        _flush(rounds, whole=cards[0][3])

    # A rank that stopped early has not seen the later weights, let alone clamped them.
    shares = np.array(rounds.exchange.shares[: group.size]) * last
    average(group, means, [shares] * len(means))
    final = dict(zip(exact, means, strict=True))
    if group.node == source:
        final |= {t: pinned[t] for t in given}
    for t in everything:
        replica.weights[t].copy_(final.get(t, replica.x[t]))
    replica.reset(everything)
    return source, bool(loaders)


def _flush(rounds: Rounds, whole: bool) -> None:
    """Deliver the residuals by water-filling, which leaves the least, whatever the run's rule."""
    replica, usage = rounds.replica, rounds.usage
    moments = replica.passes.residual.moments.copy()
    ratio = min(_FLUSH_RATIO, rounds.agenda.round_ratio, 4 * replica.size / _FLUSH_BYTES)
    if whole or ratio < LOSSLESS_BELOW:
        rounds.send(1.0, {})
        rounds.land()
    else:
        parts = (np.cumsum(replica.sizes) - replica.sizes) // _PART_SIZE
        for tensors in (np.flatnonzero(parts == part) for part in np.unique(parts)):
            program, budget = rounds.begin().program, 4 * replica.sizes[tensors].sum() / ratio
            part = Part(replica.passes.residual, tensors.tolist())
            # The search begins where a normal residual would end.
            rms = np.sqrt(part.moments[:, 1].sum() / max(replica.sizes[tensors].sum(), 1))
            controller = Controller(level=2.5 * rms * 2 ** (-32 / ratio), slope=0.3)
            compressor = Compressor(EntropyRule(), controller=controller)
            quantised = compressor.compress(part, program.blocks, budget)
            rounds.emit(len(program.transfers), quantised, empty=False, note={})
            rounds.land()
    # The statistics stay those of the last step.
    rounds.usage, replica.passes.residual.moments[:] = usage, moments
