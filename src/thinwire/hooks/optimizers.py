"""Sees each call of an optimizer's `step` once, however the optimizer is wrapped or compiled."""

import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


class Listener(Protocol):
    def follows(self, optimizer: Optimizer) -> bool:
        """Whether this optimizer's steps concern the listener."""

    def before_step(self, optimizer: Optimizer) -> None:
        """The gradients are ready, and the weights are about to move."""

    def after_step(self, optimizer: Optimizer) -> None:
        """The weights have moved."""


class _Call(threading.local):
    """The outermost call under way on this thread, or one that raised."""

    optimizer: Optimizer | None = None
    listeners: Sequence[Listener] = ()
    announced = False


_listeners: list[Listener] = []
_call = _Call()
_hooks: list[Any] = []


def listen(listener: Listener) -> None:
    """The hooks are global, so that an optimizer that is made later cannot train unseen."""
    if not _hooks:
        _hooks.append(register_optimizer_step_pre_hook(_before))
        _hooks.append(register_optimizer_step_post_hook(_after))
    _listeners.append(listener)


def stop_listening(listener: Listener) -> None:
    with suppress(ValueError):
        _listeners.remove(listener)
    if listener in _call.listeners:
        _call.optimizer, _call.listeners = None, ()


def unwrap(optimizer: Any) -> Optimizer:
    """The optimizer inside Accelerate's or Lightning's wrapper."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def is_moving() -> bool:
    """Whether this was called from inside a step that has its gradients."""
    return _call.announced and _is_inside(_call.optimizer, ("step", "wrapper"))


def collectives() -> int:
    """How many the default process group has run."""
    if not (dist.is_available() and dist.is_initialized()):
        return 0
    with suppress(RuntimeError):  # Not every back end counts them.
        world: Any = dist.group.WORLD
        return world._get_sequence_number_for_group()
    return 0


def _is_inside(optimizer: Optimizer | None, names: Sequence[str] = ("step",)) -> bool:
    """The stack tells a nested step from a new one even after one that raised. A count cannot."""
    frame = sys._getframe().f_back if optimizer is not None else None
    while frame is not None:
        for name in names:
            if name in frame.f_code.co_name and frame.f_locals.get("self") is optimizer:
                return True
        frame = frame.f_back
    return False


@torch.compiler.disable
def _before(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    if not _listeners or _is_inside(_call.optimizer):
        return None
    listeners = tuple(each for each in tuple(_listeners) if each.follows(optimizer))
    if not listeners:
        return None
    _call.optimizer, _call.listeners, _call.announced = optimizer, listeners, False
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        return _announce(optimizer)

    def closure_first() -> Any:  # Lightning's forward pass is in here, and may still overlap.
        loss = closure()
        _announce(optimizer)
        return loss

    if "closure" in kwargs:
        return args, kwargs | {"closure": closure_first}
    return (args[0], closure_first, *args[2:]), kwargs


@torch.compiler.disable
def _announce(optimizer: Optimizer) -> None:
    if not _call.announced:
        _call.announced = True
        for listener in _call.listeners:
            listener.before_step(optimizer)


@torch.compiler.disable
def _after(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
    if optimizer is _call.optimizer and not _is_inside(optimizer):
        _announce(optimizer)
        listeners, _call.optimizer, _call.listeners = _call.listeners, None, ()
        for listener in listeners:
            listener.after_step(optimizer)
