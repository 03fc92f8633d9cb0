"""The last rounds of a run, after which all ranks hold the same trained weights."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch

from thinwire.net.collective import Group
from thinwire.rounds.broadcast import average, broadcast, differences
from thinwire.rounds.flush import flush, flush_ratio
from thinwire.rounds.notes import NOTHING, Note
from thinwire.rounds.round import Rounds, verify

_CODING_SECONDS = 3e-8  # For each weight, on a quick processor. A link may be quicker still.


class Origin(IntEnum):
    """Where the loop's values of a tensor came from. The highest on any rank decides its end."""

    WRITTEN = 1  # Once, as an average is copied in: the mean over the ranks that wrote it.
    DISCRETE = 2  # Once, by pruning or quantising: the first such rank's.
    CONSTRAINED = 3  # In many steps: the mean over all ranks, which keeps a clamp or a mask.
    LOADED = 4  # The first such rank's.


type Pinned = Mapping[int, tuple[Origin, torch.Tensor]]


@dataclass(frozen=True)
class Result:
    """`values` stand in place of x. Whatever rounds do not carry should follow rank `source`."""

    values: dict[int, torch.Tensor]
    source: int
    loaded: bool


def conclude(
    rounds: Rounds, group: Group, pinned: Pinned, news: Callable[[], Note], lossless_seconds: float
) -> Generator[None, None, Result]:
    """Wait for all ranks, and deliver the residuals. The caller applies a round at each yield.

    `pinned` are copies, and x changes only by rounds, so a failure loses nothing.
    `lossless_seconds` is what a lossless round would take, or infinite where timing must not
    change the result.
    """
    replica, entered = rounds.replica, rounds.last.number
    yield
    while rounds.config.members:
        rounds.open(news() | Note(done=True) if group.node in rounds.config.members else NOTHING)
        rounds.send(False)
        yield

    sizes = rounds.config.sizes
    free = [t for t in range(len(sizes)) if t not in pinned]
    replica.drop_lead(free)
    replica.residual.measure()
    own = {
        "entered": entered,
        "origins": [[t, origin] for t, (origin, _) in pinned.items()],
        "checksum": replica.checksum(),
        "owed": rounds.config.shares[group.node] ** 2 * replica.residual.moments[free, 1].sum()
        + rounds.exchange.merger.energy(),
        "movement": replica.movement(),
        "steps": rounds.metrics.steps,
        "quick": bool(lossless_seconds < _CODING_SECONDS * sizes.sum()),
    }
    ranks = group.gather(own)
    verify({rank: told["checksum"] for rank, told in enumerate(ranks)}, "in finish()")
    origins: list[dict[int, int]] = [dict(told["origins"]) for told in ranks]
    tensors = sorted(set().union(*origins))
    values = {t: pinned[t][1] if t in pinned else replica.own_result(t) for t in tensors}
    owed, movement = sum(told["owed"] for told in ranks), min(told["movement"] for told in ranks)
    ratio = flush_ratio(rounds.config, owed, movement, max(told["steps"] for told in ranks))
    if ratio is not None:
        yield from flush(
            rounds, set(range(len(sizes))) - values.keys(), 1 if ranks[0]["quick"] else ratio
        )

    # A rank that stopped early has not seen the later weights, let alone clamped them.
    ends = np.array([told["entered"] for told in ranks])
    last = ends == ends.max()
    _agree(group, values, origins, np.array(rounds.config.shares[: group.size]), last)
    loaders = [rank for rank, told in enumerate(origins) if Origin.LOADED in told.values()]
    return Result(values, loaders[0] if loaders else int(last.argmax()), bool(loaders))


def _agree(
    group: Group,
    values: dict[int, torch.Tensor],
    origins: list[dict[int, int]],
    shares: np.ndarray,
    last: np.ndarray,
) -> None:
    """Make the loop's values the same on all ranks, as their `Origin` says."""
    by_source: dict[int, list[tuple[torch.Tensor, np.ndarray]]] = {}
    for t, value in values.items():
        row = np.array([told.get(t, 0) for told in origins])
        counted = last if row.max() == Origin.CONSTRAINED else row == row.max()
        if row.max() in (Origin.DISCRETE, Origin.LOADED):
            counted = np.arange(group.size) == counted.argmax()
        by_source.setdefault(int(counted.argmax()), []).append((value, shares * counted))
    for source, rows in by_source.items():
        odd = differences(group, [value for value, _ in rows], source)
        mixed = [row for row, ranks in zip(rows, odd, strict=True) if row[1][ranks].any()]
        average(group, [value for value, _ in mixed], [weights for _, weights in mixed])
        broadcast(group, [value for value, _ in rows], source)
