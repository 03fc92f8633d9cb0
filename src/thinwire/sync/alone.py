"""A lone process, which just trains. It counts the steps, and takes in saved residuals."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from thinwire.hooks.steps import Step, Steps
from thinwire.rounds.metrics import Metrics
from thinwire.sync import state as saved
from thinwire.sync.registry import Registry
from thinwire.weights.pieces import storage_of


class Alone:
    """A `Method`, and a listener to `Steps`."""

    member = None

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer] = ()) -> None:
        self._model, self._metrics, self._undo, self.finished = model, Metrics(), ExitStack(), False
        registry = Registry(model, optimizers, lambda _: True)
        self._steps = Steps(
            self, lambda: registry.optimizers, registry.optimizers.__contains__, self._undo
        )

    def guarded[T](self, work: Callable[..., T], *args: Any) -> T:
        return work(*args)

    aside = guarded

    def begin(self, moved: bool = False, goes_on: bool = False) -> Step:
        self._metrics.steps += not goes_on
        return Step(self._metrics.steps, None)

    def _ignore(self, *_: Any) -> None:
        """There is no one to tell."""

    check = prepare = record = pause = send = hold_back = written = _ignore

    def finish(self) -> None:
        self.finished = True
        self._undo.close()

    def abandon(self, error: BaseException) -> None:
        self.finish()

    def skip(self) -> None:
        self._steps.skip()

    def shared(self) -> AbstractContextManager[None]:
        return nullcontext()

    def stats(self, detail: bool) -> dict[str, Any]:
        totals = self._metrics.summary() | {"bytes_sent": 0, "bytes_received": 0}
        return totals | ({"layers": {}, "schedule": []} if detail else {})

    def state_dict(self, copy: bool) -> saved.State:
        return saved.empty(0, 1, 1.0, self._metrics.steps)

    def load_state_dict(self, state: saved.States) -> None:
        first, adopted = saved.sort_out(state, 0)
        parameters = {name: storage_of(p) for name, p in self._model.named_parameters()}
        for each in adopted:
            saved.check_fits(each, parameters)
        for name, parameter in parameters.items() if adopted else ():
            # Alone, there is no reason to hold anything back.
            fine = parameter.to(torch.promote_types(parameter.dtype, torch.float32)).contiguous()
            for each in adopted:
                saved.add_owed(fine, each, name)
            parameter.copy_(fine)
        self._metrics.steps = first["steps"]
