"""thinwire in a loop that uses Hugging Face Accelerate."""

from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
lazy from accelerate import Accelerator

from thinwire.errors import InputError
from thinwire.integrations import _fitting
from thinwire.integrations._ranks import RankFiles
from thinwire.sync.attach import attach
from thinwire.sync.base import Sync
from thinwire.sync.options import Options
lazy from thinwire.integrations._batches import share_out


def prepare(accelerator: Accelerator, *objects: Any, **options: Any) -> tuple[Any, ...]:
    """`accelerator.prepare` with no DDP, then `attach` and `carry_state`.

    `objects` are one model, its optimizers, and any loaders (the training one first) and
    schedulers. They are returned prepared, with the `Sync` after them. The keywords are those of
    `thinwire.attach`.
    """
    Options.of(options)
    _fitting.check_accelerator(accelerator)
    models = [i for i, each in enumerate(objects) if isinstance(each, nn.Module)]
    optimizers = [i for i, each in enumerate(objects) if isinstance(each, Optimizer)]
    if len(models) != 1 or not optimizers:
        raise InputError("prepare() takes one model with its optimizers: call it once for each")
    with ExitStack() as undo:
        _fitting.without_ddp(undo, accelerator)
        prepared = accelerator.prepare(*objects)
    if loaders := [each for each in prepared if isinstance(each, DataLoader)]:
        share_out(loaders[0], accelerator.gradient_accumulation_steps, accelerator)
    sync = attach(prepared[models[0]], [prepared[i] for i in optimizers], **options)
    _fitting.check_ranks(sync, accelerator.num_processes, "On CPUs, use Accelerator(cpu=True).")
    for loader in loaders:
        _fitting.check_loader(sync, loader)
    carry_state(accelerator, sync)
    return *prepared, sync


def carry_state(accelerator: Accelerator, sync: Sync) -> None:
    """Make `save_state` and `load_state` keep each rank's state. All ranks must call those."""
    _fitting.check_accelerator(accelerator)
    ours = {id(parameter) for parameter in sync.model.parameters()}
    places = [
        place
        for place, optimizer in enumerate(accelerator._optimizers)
        if any(id(p) in ours for group in optimizer.param_groups for p in group["params"])
    ]
    if not places:
        raise InputError("the accelerator has not prepared an optimizer for this model")
    optimizers = [accelerator._optimizers[place] for place in places]
    load_state, opened = accelerator.load_state, []

    def files(folder: str) -> RankFiles:  # Numbered as Accelerate numbers its optimizers' files.
        name = f"thinwire_{places[0]}" if places[0] else "thinwire"
        return RankFiles(Path(folder, name), sync, optimizers)

    def is_current() -> bool:
        # A script may free the accelerator, and go on to train another model.
        return optimizers[0] in accelerator._optimizers

    def save(models: Any, weights: Any, folder: str) -> None:
        if is_current():
            saved = files(folder)
            saved.remove(keep=saved.save())

    @wraps(load_state)
    def load(*args: Any, **kwargs: Any) -> None:
        # The hook knows the folder, but runs before the weights that name our files are loaded.
        with accelerator.register_load_state_pre_hook(lambda _, folder: opened.append(folder)):
            load_state(*args, **kwargs)
        if is_current() and not sync.finished:  # After that, only the weights matter.
            files(opened[-1]).load()

    accelerator.register_save_state_pre_hook(save)
    accelerator.load_state = load
