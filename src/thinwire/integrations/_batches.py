"""Shares a data set out among ranks that take unequal numbers of samples for a step.

Accelerate deals whole batches in turn. With unequal ones, ranks would read some samples twice and
others never, and would end an epoch at different steps, each waiting for the other.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import batched, cycle, islice
from typing import Any

from accelerate.data_loader import BatchSamplerShard

from thinwire.integrations._fitting import gather


def share_out(loader: Any, accumulation: int, accelerator: Any) -> None:
    """Given a loader that Accelerate has prepared. All ranks call it."""
    shard: Any = getattr(loader, "batch_sampler", None)
    plain = isinstance(shard, BatchSamplerShard) and hasattr(shard.batch_sampler, "sampler")
    own = [shard.batch_size, accumulation] if plain and shard.batch_size else None
    ranks = gather(accelerator.device, own)
    if all(ranks) and ranks.count(own) < len(ranks) and not shard.split_batches:
        shares = [size * count for size, count in ranks]
        # A DataLoader refuses the plain assignment.
        vars(loader.base_dataloader)["batch_sampler"] = _Shares(shard, shares)


class _Shares(BatchSamplerShard):
    """Each step takes `sum(shares)` samples from the one order, and a rank gets its slice."""

    def __init__(self, shard: BatchSamplerShard, shares: Sequence[int]) -> None:
        super().__init__(shard.batch_sampler, shard.num_processes, shard.process_index)
        start = sum(shares[: self.process_index])
        self._own, self._total = slice(start, start + shares[self.process_index]), sum(shares)

    def _steps(self) -> int:
        steps = len(self.batch_sampler.sampler) / self._total
        return math.floor(steps) if self.drop_last else math.ceil(steps)

    def __len__(self) -> int:
        return self._steps() * (self._own.stop - self._own.start) // self.batch_size

    def __iter__(self) -> Iterator[list[int]]:
        # As in Accelerate, the last step is filled up from the start.
        order = islice(cycle(self.batch_sampler.sampler), self._steps() * self._total)
        for step in batched(order, self._total, strict=True):
            yield from map(list, batched(step[self._own], self.batch_size, strict=True))
