"""Sees each optimizer step once, whichever optimizer takes it and however it is wrapped."""

import sys
import threading
from types import FrameType
from typing import Any, Protocol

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


class _Step(threading.local):
    """The outermost step under way on this thread."""

    frame: FrameType | None = None
    listeners: tuple[Listener, ...] = ()
    announced = False


_listeners: list[Listener] = []
_step = _Step()
_hooks: list[Any] = []


def listen(listener: Listener) -> None:
    """The hooks are global, so that an optimizer that is made later cannot train unseen."""
    if not _hooks:
        _hooks.append(register_optimizer_step_pre_hook(_before))
        _hooks.append(register_optimizer_step_post_hook(_after))
    _listeners.append(listener)


def stop_listening(listener: Listener) -> None:
    if listener in _listeners:
        _listeners.remove(listener)


def unwrap(optimizer: Any) -> Optimizer:
    """The optimizer inside Accelerate's or Lightning's wrapper."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _before(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    if not _listeners:
        return None
    # Frames tell a nested step from a new one even after a step that raised, as a count cannot.
    caller = sys._getframe(1)
    frame = caller.f_back if _step.frame is not None else None
    while frame is not None:
        if frame is _step.frame:
            return None
        frame = frame.f_back
    listeners = tuple(each for each in tuple(_listeners) if each.follows(optimizer))
    if not listeners:
        return None
    _step.frame, _step.listeners, _step.announced = caller, listeners, False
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


def _announce(optimizer: Optimizer) -> None:
    if not _step.announced:
        _step.announced = True
        for listener in _step.listeners:
            listener.before_step(optimizer)


def _after(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
    if _step.frame is sys._getframe(1):
        _announce(optimizer)
        listeners, _step.frame, _step.listeners = _step.listeners, None, ()
        for listener in listeners:
            listener.after_step(optimizer)
