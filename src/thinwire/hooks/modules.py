"""Hooks on the user's modules. In a copy or a pickle of the model they do nothing."""

import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from thinwire.hooks.steps import sharded

type Table = dict[str, torch.Tensor | None]


class Hook:
    """Calls `function`, unless it is a copy or is being compiled."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling() and self._function is not None:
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


def refuse_shards(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Their packages are slow to import, and are loaded already wherever they are in use."""
    zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    if zero and any(isinstance(each, zero.ZeroRedundancyOptimizer) for each in optimizers):
        raise sharded("ZeroRedundancyOptimizer shares its step out among the ranks")
    tensors = sys.modules.get("torch.distributed.tensor")
    for name, p in model.named_parameters():
        if (tensors and isinstance(p, tensors.DTensor)) or getattr(p, "_fsdp_flattened", False):
            raise sharded(f"{name} is sharded over the ranks, as by FSDP")


def silence(ddp: DistributedDataParallel, undo: ExitStack) -> None:
    """Stop DDP's traffic for each step. Frameworks turn it on again, so do it before each pass."""
    quiet = {
        "require_backward_grad_sync": False,
        "require_forward_param_sync": False,
        "_static_graph_delay_allreduce_enqueued": True,
    }
    undo.callback(vars(ddp).update, {name: getattr(ddp, name, False) for name in quiet})
    vars(ddp).update(quiet)
    before_forward(ddp, lambda: vars(ddp).update(quiet), undo)


def before_forward(module: nn.Module, call: Callable[[], None], undo: ExitStack) -> None:
    undo.callback(module.register_forward_pre_hook(Hook(lambda *_: call())).remove)


def keep_buffers_local(ddp: DistributedDataParallel, undo: ExitStack) -> None:
    """Stop DDP's broadcast of the buffers before each pass, which no hook sees."""
    vars(ddp)["will_sync_module_buffers"] = bool  # Called with nothing, it says no.
    undo.callback(vars(ddp).pop, "will_sync_module_buffers", None)


def buffers_of(model: nn.Module, statistics: bool) -> dict[str, tuple[Table, str]]:
    """Where each persistent buffer is kept: those of normalisation layers, or else all others."""
    return {
        f"{prefix}.{name}".lstrip("."): (module._buffers, name)
        for prefix, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and buffer.layout == torch.strided
        if name not in module._non_persistent_buffers_set
        if statistics == (name in _STATISTICS and hasattr(module, "track_running_stats"))
    }


def buffer_tables(model: nn.Module) -> list[Table]:
    """Each module's buffers, by name. The tables stay up to date."""
    return [module._buffers for module in model.modules()]


_STATISTICS = "running_mean", "running_var", "num_batches_tracked"


def tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and the persistent buffers, each once, by name."""
    kept = buffers_of(model, True).keys() | buffers_of(model, False).keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in kept}
    return dict(model.named_parameters()) | buffers


class Keeper(Protocol):
    """Holds the shared weights behind some of a model's parameters."""

    def before_state(self, whole: bool) -> None:
        """A state dict of the `whole` model, or of a module, is about to be made or loaded."""

    def lend(self, parameter: torch.Tensor, alias: torch.Tensor) -> None:
        """A state dict has this alias of a parameter."""

    def loaded(self, parameter: torch.Tensor) -> None:
        """A state dict is being loaded into this parameter."""


class StateHooks:
    """Tells the keeper of `state_dict` and `load_state_dict`.

    Each module answers for its own parameters, so this holds for a part of the model too.
    """

    def __init__(self, keeper: Keeper, undo: ExitStack) -> None:
        self._keeper, self._undo = keeper, undo
        self._hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def cover(self, model: nn.Module) -> None:
        """Hook the modules that are not hooked yet."""
        for module in model.modules():
            if module not in self._hooked and (module is model or _own(module)):
                self._hooked.add(module)
                on_load = partial(nn.Module._register_load_state_dict_pre_hook, with_module=True)
                for handle in (
                    nn.Module.register_state_dict_pre_hook(
                        module, Hook(partial(self._before, module is model))
                    ),
                    nn.Module._register_state_dict_hook(module, Hook(self._on_save)),
                    on_load(module, Hook(partial(self._on_load, module is model))),
                ):
                    self._undo.callback(handle.remove)

    def _before(self, is_root: bool, module: nn.Module, *_: Any) -> None:
        if is_root:  # A parametrization moves a parameter to a module of its own.
            self.cover(module)
        self._keeper.before_state(is_root)

    def _on_save(self, module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        for name, parameter in _own(module).items():
            if (alias := state.get(prefix + name)) is not None and alias is not parameter:
                self._keeper.lend(parameter, alias)

    def _on_load(
        self, is_root: bool, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
    ) -> None:
        self._before(is_root, module)
        for name, parameter in _own(module).items():
            if getattr(state.get(prefix + name), "shape", None) == parameter.shape:
                self._keeper.loaded(parameter)


def _own(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))
