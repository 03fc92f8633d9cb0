"""Hooks on the user's modules. In a copy or a pickle of the model they do nothing."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Hook:
    """Calls `function`, unless it is a copy."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if self._function is not None:
            self._function(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Hook, ()


def unwrap_model(model: nn.Module) -> tuple[nn.Module, DistributedDataParallel | None]:
    """The model inside DDP's and `torch.compile`'s wrappers, whose names ranks and files use."""
    ddp = None
    while True:
        if isinstance(model, DistributedDataParallel):
            ddp, model = model, model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model, ddp


def silence(ddp: DistributedDataParallel, undo: ExitStack) -> None:
    """Stop DDP's traffic for each step. Frameworks turn it on again, so do it before each pass."""
    quiet = {
        "require_backward_grad_sync": False,
        "require_forward_param_sync": False,
        "_static_graph_delay_allreduce_enqueued": True,
    }
    undo.callback(vars(ddp).update, {name: getattr(ddp, name, False) for name in quiet})
    vars(ddp).update(quiet)
    undo.callback(ddp.register_forward_pre_hook(Hook(lambda *_: vars(ddp).update(quiet))).remove)


def keep_buffers_local(ddp: DistributedDataParallel, undo: ExitStack) -> None:
    """Stop DDP's broadcast of the buffers before each pass, which no hook sees."""
    vars(ddp)["will_sync_module_buffers"] = bool  # Called with nothing, it says no.
    undo.callback(vars(ddp).pop, "will_sync_module_buffers", None)


class Keeper(Protocol):
    """Holds the shared weights behind some of a model's parameters."""

    def shared_copy(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """The shared weights, once the round in flight is in; None if it holds none for this."""

    def before_load(self) -> None:
        """Parameters are about to be overwritten."""

    def after_load(self, old: torch.Tensor, new: torch.Tensor) -> None:
        """Parameter `old` has been loaded. It is `new`, unless the load replaced it."""


class StateHooks:
    """Makes `state_dict` give the shared weights, and `load_state_dict` set them.

    Each module answers for its own parameters, so this holds for a part of the model too.
    """

    def __init__(self, keeper: Keeper, undo: ExitStack) -> None:
        self._keeper, self._undo = keeper, undo
        self._hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._loading: dict[str, torch.Tensor] = {}
        self._last_key: dict[int, tuple[str, weakref.ref[torch.Tensor]]] = {}

    def cover(self, model: nn.Module) -> None:
        """Hook the modules that are not hooked yet."""
        for module in model.modules():
            if module not in self._hooked and _own(module):
                self._hooked.add(module)
                register = partial(nn.Module._register_load_state_dict_pre_hook, module)
                for handle in (
                    nn.Module._register_state_dict_hook(module, Hook(self._on_save)),
                    register(Hook(self._before_load), with_module=True),
                    nn.Module.register_load_state_dict_post_hook(module, Hook(self._after_load)),
                ):
                    self._undo.callback(handle.remove)

    def _on_save(self, module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        for name, parameter in _own(module).items():
            key = prefix + name
            if key not in state or state[key] is parameter:  # The latter with `keep_vars`.
                continue
            # Tied weights stay one tensor, as savers expect.
            twin, reference = self._last_key.get(id(parameter), ("", lambda: None))
            copy = reference()
            if copy is None or twin == key or state.get(twin) is not copy:
                copy = self._keeper.shared_copy(parameter)
            if copy is not None:
                state[key], self._last_key[id(parameter)] = copy, (key, weakref.ref(copy))

    def _before_load(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        self._keeper.before_load()
        for name, parameter in _own(module).items():
            if getattr(state.get(prefix + name), "shape", None) == parameter.shape:
                self._loading[f"{id(module)} {name}"] = parameter

    def _after_load(self, module: nn.Module, _: Any) -> None:
        for name, parameter in _own(module).items():
            if (old := self._loading.pop(f"{id(module)} {name}", None)) is not None:
                self._keeper.after_load(old, parameter)


def _own(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))
