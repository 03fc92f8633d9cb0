"""The way in for a training loop."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from thinwire.errors import InputError
from thinwire.hooks.modules import refuse_shards, unwrap_model
from thinwire.hooks.optimizers import unwrap
from thinwire.net.environment import Rendezvous, find_rendezvous, place
from thinwire.sync.alone import Alone
from thinwire.sync.base import Sync
from thinwire.sync.options import Options
from thinwire.sync.registry import Registry
from thinwire.sync.updates import Updates


def attach(model: nn.Module, optimizer: Optimizer | Sequence[Optimizer], **options: Any) -> Sync:
    """Keep `model` in step with its copies on the other ranks, from rank 0's weights on.

    Every rank calls it, once the model is on its device, and calls `finish` at the end. After
    each step, the part of the change that matters most is sent, and the rest is
    kept for later. In a lone process, the script just trains.

    Keywords:
        ratio: float32 bytes of the weights over encoded bytes for each step; 1 is lossless.
            "auto", the default, compresses as far as the links demand, up to a safe ceiling.
        rule: "entropy", "paper", "topk", or a rule object.
        pattern: "auto", "multicast" or "merge".
        topology: a file or a `Topology`. None measures the links.
        weight: this rank's share of the mean, relative to the others'.
        schedule: False waits for the whole round inside `step()`.
        sync_every: optimizer steps for each round.
        late: apply each round one step late, so that a whole step hides it. "auto", the
            default, does so at a high automatic ratio if a forward pass cannot hide a round.
        timeout, stall_timeout: seconds of a peer's silence, and of no progress, to put up with.
        insecure: allow ranks on several machines without THINWIRE_KEY.
        timeline: a file, which rank 0 writes in `finish`, for Perfetto.
    """
    checked = Options.of(options)
    optimizers = checked_optimizers(model, optimizer)
    inner = unwrap_model(model)[0]
    if place()[1] == 1:
        return Sync(inner, Alone(inner, optimizers))
    refuse_shards(inner, optimizers)
    return attach_at(find_rendezvous(checked.timeout, checked.insecure), model, optimizers, checked)


def checked_optimizers(
    model: nn.Module, optimizer: Optimizer | Sequence[Optimizer]
) -> list[Optimizer]:
    """The optimizers inside any wrappers, if they have something of this model to train."""
    given = optimizer if isinstance(optimizer, Sequence) else [optimizer]
    optimizers = [unwrap(each) for each in given]
    if not isinstance(model, nn.Module) or not all(isinstance(o, Optimizer) for o in optimizers):
        raise InputError("attach() takes a torch.nn.Module, and then its torch.optim optimizer")
    Registry(unwrap_model(model)[0], optimizers, lambda _: True).at_start()
    return optimizers


def attach_at(
    rendezvous: Rendezvous, model: nn.Module, optimizers: Sequence[Optimizer], options: Options
) -> Sync:
    """`attach`, for a rank that knows where to meet the others."""
    return Sync(unwrap_model(model)[0], Updates(model, optimizers, options, rendezvous))
