"""The ways of keeping ranks in step that PyTorch ships. Each wraps a model in DDP."""

from contextlib import ExitStack

import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd
from torch.nn.parallel import DistributedDataParallel

from thinwire.sync.hooks import keep_buffers_local

_forever = ExitStack()


def dense(model: nn.Module, **options) -> DistributedDataParallel:
    """With nothing on the links but the gradients: no first broadcast, and none of buffers."""
    ddp = DistributedDataParallel(model, init_sync=False, gradient_as_bucket_view=True, **options)
    keep_buffers_local(ddp, _forever)
    return ddp


def fp16(model: nn.Module) -> DistributedDataParallel:
    ddp = dense(model)
    ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return ddp


def low_rank(rank: int, model: nn.Module, timing: bool = True) -> tuple:
    """PowerSGD, and its state. With several buckets it can deadlock on gloo, so it gets one."""

    def hook(state, bucket: dist.GradBucket):
        # Its first two steps must be dense. They are not timed, so for timing they are not sent.
        if timing and state.iter < state.start_powerSGD_iter:
            state.maybe_increase_iter(bucket)
            return debugging_hooks.noop_hook(None, bucket)
        return power_sgd.powerSGD_hook(state, bucket)

    ddp = dense(model, bucket_cap_mb=4096)
    state = power_sgd.PowerSGDState(None, rank, start_powerSGD_iter=2)
    ddp.register_comm_hook(state, hook)
    return ddp, state


PEERS = {
    "DDP": dense,
    "fp16": fp16,
    "PowerSGD-4": lambda model: low_rank(4, model)[0],
    "PowerSGD-1": lambda model: low_rank(1, model)[0],
}
