"""Sees backward passes."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch.autograd import Variable
from torch.utils.hooks import RemovableHandle, unserializable_hook


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(call: Callable[[], None]) -> None:
    """Have the backward pass under way end with `call`."""
    Variable._execution_engine.queue_callback(call)


def version(tensor: torch.Tensor) -> int:
    """Counts the writes to a tensor, but for those through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


class Passes:
    """Calls `began(parameter)` just before a pass gives any of these parameters a gradient."""

    def __init__(
        self, parameters: Iterable[torch.Tensor], began: Callable[[torch.Tensor], None]
    ) -> None:
        self._began, self._task = began, -1
        self._handles: list[RemovableHandle] = [
            p.register_hook(unserializable_hook(partial(self._on_gradient, weakref.ref(p))))
            for p in parameters
        ]

    def _on_gradient(self, parameter: weakref.ref[torch.Tensor], _: torch.Tensor) -> None:
        task, self._task = self._task, torch._C._current_graph_task_id()
        if task != self._task and (held := parameter()) is not None:
            self._began(held)

    def stop(self) -> None:
        while self._handles:
            self._handles.pop().remove()
