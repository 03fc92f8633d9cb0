"""A rank's measurements as named numbers, for TensorBoard and for the frameworks' loggers."""

import math

lazy from torch.utils.tensorboard import SummaryWriter

from thinwire.sync.base import Sync


def scalars(sync: Sync) -> dict[str, float]:
    """Totals as `thinwire/ratio`, and each layer's figures as `thinwire_density/NAME`.

    It reads every residual once, but sends nothing and waits for nothing.
    """
    stats = sync.stats()
    named = {f"thinwire/{key}": value for key, value in stats.items()}
    for layer, figures in stats["layers"].items():
        named |= {f"thinwire_{key}/{layer}": value for key, value in figures.items()}
    return {
        name: float(value)
        for name, value in named.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }


def write_stats(writer: SummaryWriter, sync: Sync, step: int | None = None) -> None:
    """Add `scalars(sync)` at `step`, which by default is the number of steps taken."""
    step = sync.stats(detail=False)["steps"] if step is None else step
    for name, value in scalars(sync).items():
        writer.add_scalar(name, value, step)
