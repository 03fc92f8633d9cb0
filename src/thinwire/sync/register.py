"""The paper's way in: a DDP communication hook that compresses gradients."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from thinwire.errors import InputError
from thinwire.hooks.modules import unwrap_model
from thinwire.net.environment import Rendezvous, find_rendezvous
from thinwire.sync.alone import Alone
from thinwire.sync.base import Sync
from thinwire.sync.gradients import Gradients
from thinwire.sync.options import Options


def register(ddp_model: DistributedDataParallel, **options: Any) -> Sync:
    """Replace DDP's all-reduce by rounds on the gradients, which overlap with backward.

    It takes the keywords of `attach`, but for `sync_every` and `late`. The optimizer sees the
    mean gradient, as under DDP, but gradients bear far less compression than updates do.
    """
    checked = Options.of(options)
    model, ddp = unwrap_model(ddp_model)
    if ddp is None:
        raise InputError("register() takes a DistributedDataParallel model; attach() takes any")
    if checked.sync_every != 1 or checked.late is True:
        raise InputError("register() has no sync_every or late: use no_sync(), or attach()")
    if ddp.process_group.size() != dist.get_world_size():
        raise InputError("register() needs a DDP model that spans all ranks")
    if dist.get_world_size() == 1:
        return Sync(model, Alone(model))
    return hook_into(ddp, checked, find_rendezvous(checked.timeout, checked.insecure))


def hook_into(ddp: DistributedDataParallel, options: Options, rendezvous: Rendezvous) -> Sync:
    """`register`, for a rank that knows where to meet the others."""
    method = Gradients(ddp, options, rendezvous)

    def hook(_: None, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        if method.finished:  # A hook cannot be removed.
            return allreduce_hook(ddp.process_group, bucket)
        return method.reduce(bucket)

    ddp.register_comm_hook(None, hook)
    return Sync(unwrap_model(ddp)[0], method)
