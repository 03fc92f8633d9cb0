"""Notices a step that is skipped for gradients that are not finite, which fires no hook.

The other ranks must hear of it before this one enters a collective of the user's, or each would
wait for the other.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer

_QUESTION = "_step_supports_amp_scaling"


class Skips:
    """Calls `skip` once for each step that is not taken, however many signs of it there are."""

    def __init__(self, skip: Callable[[], None], undo: ExitStack) -> None:
        self._skip, self._undo = skip, undo
        self._watched: set[Optimizer] = set()
        self._counted = False  # Whether the present gradients have had their step or their skip.
        self._noticed = False

    def stepped(self) -> None:
        self._counted, self._noticed = True, False

    def asked(self) -> None:
        """The user says that there is no step, perhaps after we have noticed it."""
        if not self._noticed:
            self._skip()
        self.stepped()

    def watch(self, optimizer: Optimizer) -> None:
        if optimizer in self._watched:
            return
        self._watched.add(optimizer)
        clear = optimizer.zero_grad

        def zero_grad(*args: Any, **kwargs: Any) -> None:
            self._noticed = False
            if not self._counted:
                self._inspect(optimizer)
            self._counted = False
            clear(*args, **kwargs)

        stand_ins: dict[str, Any] = {"zero_grad": zero_grad}
        if not getattr(optimizer, _QUESTION, False):  # One that says yes is never skipped.
            stand_ins[_QUESTION] = _No(lambda: self._inspect(optimizer))
        for name, stand_in in stand_ins.items():
            if name not in vars(optimizer):
                setattr(optimizer, name, stand_in)
                self._undo.callback(vars(optimizer).pop, name, None)

    def _inspect(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups
        grads = [p.grad for group in groups for p in group["params"] if p.grad is not None]
        dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
        largest = torch.nn.utils.get_total_norm([g for g in dense if g.numel()], float("inf"))
        if not largest.isfinite():
            self._skip()
            self._counted = self._noticed = True


class _No:
    """The answer when a GradScaler, about to step, asks if the optimizer unscales by itself."""

    def __init__(self, on_asked: Callable[[], None]) -> None:
        self._on_asked = on_asked

    def __bool__(self) -> bool:
        if isinstance(sys._getframe(1).f_locals.get("self"), torch.amp.GradScaler):
            self._on_asked()
        return False
