"""Runs the real exchange with each rank as a thread of this process, over queues in memory."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from thinwire.net.environment import Rendezvous
from thinwire.net.transport import Endpoint, MemoryNetwork, Transport
from thinwire.rounds.relay import serve
from thinwire.sync.attach import attach_at, checked_optimizers
from thinwire.sync.base import Sync
from thinwire.sync.options import Options
from thinwire.sync.register import hook_into

T = TypeVar("T")
Listen = Callable[[Endpoint], Transport]


@dataclass
class Rank:
    """One thread's stand-in for what torchrun gives a process."""

    rank: int
    world_size: int
    _rendezvous: Callable[[int, int], Rendezvous]
    barrier: threading.Barrier
    syncs: list[Sync] = field(default_factory=list)

    def attach(
        self, model: nn.Module, optimizer: Optimizer | Sequence[Optimizer], **options: Any
    ) -> Sync:
        """As `thinwire.attach`."""
        optimizers = checked_optimizers(model, optimizer)
        rendezvous = self._rendezvous(self.rank, len(self.syncs))
        self.syncs.append(attach_at(rendezvous, model, optimizers, Options.of(options)))
        return self.syncs[-1]

    def register(self, ddp: nn.parallel.DistributedDataParallel, **options: Any) -> Sync:
        """As `thinwire.register`."""
        rendezvous = self._rendezvous(self.rank, len(self.syncs))
        self.syncs.append(hook_into(ddp, Options.of(options), rendezvous))
        return self.syncs[-1]


def simulate[T](
    workers: int,
    script: Callable[[Rank], T],
    listen: Listen | None = None,
    relays: Sequence[str] = (),
    keep_errors: bool = False,
) -> list[T | BaseException]:
    """Each rank's result. An error is raised, unless `keep_errors` makes it the result.

    `listen` replaces the network in memory, and `relays` name the topology's other hosts.
    """
    store, barrier = dist.HashStore(), threading.Barrier(workers, timeout=60)
    networks: dict[int, MemoryNetwork] = {}

    def rendezvous(rank: int | None, meeting: int, name: str = "") -> Rendezvous:
        network = networks.setdefault(meeting, MemoryNetwork())
        board = dist.PrefixStore(str(meeting), store)
        return Rendezvous(board, rank, workers, name, listen=listen or network.listen)

    def run(number: int) -> T:
        rank = Rank(number, workers, rendezvous, barrier)
        try:
            result = script(rank)
        except BaseException as error:
            for sync in rank.syncs:
                sync.__exit__(type(error), error, None)
            raise
        for sync in rank.syncs:
            sync.finish()
        return result

    with ThreadPoolExecutor(workers + len(relays)) as pool:
        served = [pool.submit(serve, rendezvous=rendezvous(None, 0, name)) for name in relays]
        futures = [pool.submit(run, number) for number in range(workers)]
    if keep_errors:
        return [future.exception() or future.result() for future in futures]
    results: list[T | BaseException] = [future.result() for future in futures]
    for future in served:
        future.result()
    return results
