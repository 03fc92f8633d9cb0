"""A process group whose ranks are threads, so that DDP and its hooks run inside one process."""

import threading

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.futures import Future


class ThreadGroup(dist.ProcessGroup):
    """`sent` counts what this rank would put on a link, if sums went round a ring."""

    def __init__(self, rank: int, table: list, barrier: threading.Barrier) -> None:
        super().__init__(rank, len(table))
        self._table, self._barrier, self.sent = table, barrier, 0.0

    @classmethod
    def of(cls, workers: int) -> list[ThreadGroup]:
        table, barrier = [None] * workers, threading.Barrier(workers)
        return [cls(rank, table, barrier) for rank in range(workers)]

    def abandon(self) -> None:
        """Make the other ranks raise, where they would wait for this one."""
        self._barrier.abort()

    def _everyones(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        self._table[self.rank()] = tensor.clone()
        self._barrier.wait()
        tensors = list(self._table)
        self._barrier.wait()
        return tensors

    def allreduce(self, tensors: list[torch.Tensor], options: object = None) -> dist.Work:
        for tensor in tensors:
            first, *others = self._everyones(tensor)
            tensor.copy_(first)
            for other in others:
                tensor.add_(other)
            self.sent += 2 * len(others) / self.size() * tensor.nbytes
        return _done(tensors)

    def allgather(self, outputs: list, tensors: list, options: object = None) -> dist.Work:
        torch._foreach_copy_(outputs[0], self._everyones(tensors[0]))
        self.sent += (self.size() - 1) * tensors[0].nbytes
        return _done(outputs[0])

    def broadcast(self, tensors: list[torch.Tensor], options: dist.BroadcastOptions) -> dist.Work:
        """Only DDP's one note of its buckets, which is not counted."""
        for tensor in tensors:
            tensor.copy_(self._everyones(tensor)[options.rootRank])
        return _done(tensors)

    def getBackendName(self) -> str:
        return "threads"


def _done(result: list[torch.Tensor]) -> dist.Work:
    future: Future = Future()
    future.set_result(result)
    return _create_work_from_future(future)
