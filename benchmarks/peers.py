"""The methods that thinwire is measured against, by name: "powersgd:4", "diloco:20:0.7:0.9".

A peer is made from a model, its optimizer, a process group, the steps of the run, and the numbers
in its name. It returns the module to call. With no steps it is only being timed, and a warm-up
is left out.
"""

from contextlib import ExitStack

import torch.distributed as dist
from published import dgc, diloco, sparseloco
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel

from thinwire.hooks.modules import keep_buffers_local

_forever = ExitStack()


def ddp(model, optimizer, group, steps, **options) -> DistributedDataParallel:
    """With nothing on the links but the gradients: no first broadcast, and none of buffers."""
    wrapped = DistributedDataParallel(
        model, process_group=group, init_sync=False, gradient_as_bucket_view=True, **options
    )
    keep_buffers_local(wrapped, _forever)
    return wrapped


def fp16(model, optimizer, group, steps) -> nn.Module:
    wrapped = ddp(model, optimizer, group, steps)
    wrapped.register_comm_hook(group, default_hooks.fp16_compress_hook)
    return wrapped


def powersgd(model, optimizer, group, steps, rank) -> nn.Module:
    """With several buckets it can deadlock on gloo, so it gets one."""

    def hook(state, bucket: dist.GradBucket):
        if not steps and state.iter < state.start_powerSGD_iter:  # These two must be dense.
            state.maybe_increase_iter(bucket)
            return debugging_hooks.noop_hook(None, bucket)
        return power_sgd.powerSGD_hook(state, bucket)

    wrapped = ddp(model, optimizer, group, steps, bucket_cap_mb=4096)
    wrapped.register_comm_hook(power_sgd.PowerSGDState(group, rank, start_powerSGD_iter=2), hook)
    return wrapped


def local(model, optimizer, group, steps, period) -> nn.Module:
    """PyTorch's local SGD. The run ends on an average if `period` divides its steps."""
    averager = PeriodicModelAverager(period, period - 1, group)
    optimizer.register_step_post_hook(lambda *_: averager.average_parameters(model.parameters()))
    return model


PEERS = {peer.__name__: peer for peer in (ddp, fp16, powersgd, local, dgc, diloco, sparseloco)}


def wrap(name: str, model, optimizer, group, steps: int | None) -> nn.Module:
    kind, *words = name.split(":")
    numbers = [float(word) if "." in word else int(word) for word in words]
    return PEERS[kind](model, optimizer, group, steps, *numbers)
