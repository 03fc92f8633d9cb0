"""The way in for a training loop."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from thinwire.errors import InputError
from thinwire.hooks import optimizers as stepping
from thinwire.hooks.modules import unwrap_model
from thinwire.net.environment import find_rendezvous, place
from thinwire.rounds.metrics import Metrics
from thinwire.sync.base import Sync
from thinwire.sync.options import Options
from thinwire.sync.registry import Trainees
from thinwire.sync.updates import UpdateSync


def attach(model: nn.Module, optimizer: Optimizer | Sequence[Optimizer], **options: Any) -> Sync:
    """Keep `model` in step with its copies on the other ranks, from rank 0's weights on.

    Every rank calls it, once the model is on its device, and calls `finish` at the end. After
    each `optimizer.step()`, the part of the change that matters most is sent, and the rest is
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
    given = optimizer if isinstance(optimizer, Sequence) else [optimizer]
    optimizers = [stepping.unwrap(each) for each in given]
    if not isinstance(model, nn.Module) or not all(isinstance(o, Optimizer) for o in optimizers):
        raise InputError("attach() takes a torch.nn.Module, and then its torch.optim optimizer")
    Trainees(unwrap_model(model)[0], optimizers, lambda _: True).at_start()
    if place()[1] == 1:
        return _Alone(unwrap_model(model)[0], optimizers)
    return UpdateSync(
        model, optimizers, checked, find_rendezvous(checked.timeout, checked.insecure)
    )


class _Alone(Sync):
    """Only counts the steps."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        super().__init__(model, Metrics())
        self._hooks = [each.register_step_post_hook(self._count) for each in optimizers]

    def _count(self, *_: Any) -> None:
        self._metrics.steps += 1

    def finish(self) -> None:
        super().finish()
        for hook in self._hooks:
            hook.remove()
