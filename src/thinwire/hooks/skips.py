"""Notices a step that is skipped for gradients that are not finite, which fires no hook.

The other ranks must hear of it before this one enters a collective of the user's, or each would
wait for the other.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import Optimizer

_QUESTION = "_step_supports_amp_scaling"


class Skips:
    """Calls `skip(optimizer)` once for each step that is not taken, however many signs of it there
    are, and `cleared()` after each `zero_grad`."""

    def __init__(
        self, skip: Callable[[Optimizer], None], cleared: Callable[[], None], undo: ExitStack
    ) -> None:
        self._skip, self._cleared, self._undo = skip, cleared, undo
        self._watched: WeakSet[Optimizer] = WeakSet()
        self._counted: set[int] = set()  # The ids of those whose gradients have had their turn.
        self._noticed = False

    def stepped(self, optimizer: Optimizer) -> None:
        self._counted.add(id(optimizer))
        self._noticed = False

    def asked(self) -> bool:
        """The user says that there is no step. Returns whether that is news."""
        noticed, self._noticed = self._noticed, False
        self._counted = set(map(id, self._watched))
        return not noticed

    def watch(self, optimizer: Optimizer) -> None:
        if optimizer in self._watched:
            return
        self._watched.add(optimizer)
        clear = optimizer.zero_grad

        @wraps(clear)  # Accelerate reads its signature.
        def zero_grad(*args: Any, **kwargs: Any) -> None:
            self._noticed = False
            if id(optimizer) not in self._counted:
                self._inspect(optimizer)
            self._counted.discard(id(optimizer))
            clear(*args, **kwargs)
            self._cleared()

        stand_ins: dict[str, Any] = {"zero_grad": zero_grad}
        if not getattr(optimizer, _QUESTION, False):  # One that says yes is never skipped.
            stand_ins[_QUESTION] = _No(lambda: self._inspect(optimizer))
        for name, stand_in in stand_ins.items():
            if name not in vars(optimizer):
                setattr(optimizer, name, stand_in)
                self._undo.callback(vars(optimizer).pop, name, None)

    def _inspect(self, optimizer: Optimizer) -> None:
        if not largest_gradient(optimizer) < float("inf"):
            self._skip(optimizer)
            self._counted.add(id(optimizer))
            self._noticed = True


def largest_gradient(optimizer: Optimizer) -> float:
    """Its magnitude, or -1 if there is none."""
    groups = optimizer.param_groups
    grads = [grad for group in groups for p in group["params"] if (grad := p.grad) is not None]
    dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
    if not (dense := [grad for grad in dense if grad.numel()]):
        return -1.0
    # It enters `no_grad`, which a signal's exception can leave in force.
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        return float(torch.nn.utils.get_total_norm(dense, float("inf")))


class _No:
    """The answer when a GradScaler, about to step, asks if the optimizer unscales by itself."""

    def __init__(self, on_asked: Callable[[], None]) -> None:
        self._on_asked = on_asked

    def __bool__(self) -> bool:
        if isinstance(sys._getframe(1).f_locals.get("self"), torch.amp.GradScaler):
            self._on_asked()
        return False
