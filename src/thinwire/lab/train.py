"""One rank of `thinwire train`."""

import json
import math
import os
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from copy import replace
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from thinwire.compress.warm import warm_up as warm_up_codec
from thinwire.errors import InputError, ThinwireError
from thinwire.hooks.modules import keep_buffers_local
from thinwire.lab.details import details
from thinwire.lab.devices import check_device, take_device
from thinwire.lab.recipe import Recipe, load_data
from thinwire.lab.settings import RunFolder, Settings
from thinwire.net.environment import place
from thinwire.sync.attach import attach
from thinwire.sync.base import Sync
from thinwire.sync.checkpoint import load_checkpoint, save_atomically, save_checkpoint
from thinwire.sync.options import Options
from thinwire.weights.backends import warm_up as warm_up_passes

# It needs torch.distributed, as a lone rank does not.
lazy from thinwire.sync.register import register

_LOG_EVERY = 10
_SCORES, _QUICK_TEST = 10, 1000  # How often a run is scored on its way, and on how many images.

Row = dict[str, Any]

# If DDP is the last to hold a gloo group, it joins the group's threads without releasing the GIL,
# and hangs if one of them needs it to free the last all-reduce. So groups are kept until the end.
_groups: list[Any] = []


def check(settings: Settings, workers: int) -> Options:
    """Try all that can fail on the user's account, before `workers` ranks are started here."""
    check_device(settings.device, workers)
    options = _options(settings, workers)
    Recipe(replace(settings, device="cpu"), load_data(settings), 0, workers)
    return options


def warm_up() -> None:
    """Compile or load the kernels, and import the planner: a cost of the process, not the run."""
    warm_up_codec()
    warm_up_passes()
    import_module("thinwire.route.planner")


def train(settings: Settings, folder: RunFolder, report: Callable[[Row], None]) -> Row | None:
    """Train, resuming if the folder has a checkpoint. Rank 0 reports, and returns the result."""
    rank, workers = place()
    _options(settings, workers)
    settings = replace(settings, device=str(take_device(settings.device)))
    recipe = Recipe(settings, load_data(settings), rank, workers)
    if settings.exchange.method != "ddp" or workers == 1:
        warm_up()  # Like PyTorch's own import, it is not training time.
    with ExitStack() as stack:
        counted, began = interface_bytes(), time.perf_counter()
        forward, sync = _connect(settings, recipe, folder, workers, stack)
        first = _resume(settings, recipe, folder, sync)
        if rank == 0:
            folder.begin(settings, workers, first)
        dense = 4 * sum(parameter.numel() for parameter in recipe.model.parameters())

        def progress(step: int) -> Row:
            # DDP has no counter: this is what its ring all-reduce hands to TCP.
            ring = {
                "ratio": 1.0,
                "bytes_sent": (step - first) * 2 * (workers - 1) * dense // workers,
            }
            stats = ring if sync is None else sync.stats(detail=False)
            row = {"step": step, "seconds": time.perf_counter() - began}
            return row | {name: stats[name] for name in ring}

        losses, score_every = [], _LOG_EVERY * math.ceil(settings.steps / _LOG_EVERY / _SCORES)
        for step in range(first + 1, settings.steps + 1):
            losses.append(recipe.step(step - 1, forward))
            if step % _LOG_EVERY == 0 or step == settings.steps:
                loss, losses = torch.stack(losses).mean(), []
                if not loss.isfinite():
                    raise ThinwireError(f"the loss is not finite at step {step}: lower --lr")
                if rank == 0:
                    row = progress(step) | {"loss": float(loss)}
                    if step % score_every == 0:
                        with sync.shared() if sync else nullcontext():
                            since = time.perf_counter()
                            row["accuracy"] = recipe.accuracy(_QUICK_TEST)
                        began += time.perf_counter() - since  # Scoring is not training time.
                    folder.log(row)
                    report(row)
            if sync and settings.checkpoint_every and step % settings.checkpoint_every == 0:
                parts = {"optimizer": recipe.optimizer, "experiment": settings.experiment}
                save_checkpoint(folder.checkpoints, sync, **parts)
        if rank == 0 and sync is not None and workers > 1:
            folder.details.write_text(json.dumps(details(sync)), "utf-8")
        if sync is not None:
            sync.finish()
        result = progress(settings.steps)
        if counted is not None:
            result["interface_bytes"] = (interface_bytes() or 0) - counted
    if rank == 0:
        result["accuracy"] = recipe.score()
        save_atomically(recipe.model.state_dict(), folder.weights, folder.path / "weights.partial")
        folder.log(result)
        folder.write(settings, workers, result)
    if rank == 0 or not folder.record.exists():  # On rank 0's disk, only it may say so.
        folder.finished.touch()
    return result if rank == 0 else None


def _options(settings: Settings, workers: int) -> Options:
    options = Options.of(settings.exchange.keywords(workers))
    options.check_workers(workers)
    return options


def _connect(
    settings: Settings, recipe: Recipe, folder: RunFolder, workers: int, stack: ExitStack
) -> tuple[torch.nn.Module, Sync | None]:
    """The module to call, and the `Sync` unless the method is dense DDP."""
    exchange = settings.exchange
    keywords = exchange.keywords(workers) | {"timeline": folder.timeline}
    if exchange.method == "thinwire" or workers == 1:
        return recipe.model, stack.enter_context(attach(recipe.model, recipe.optimizer, **keywords))
    dist.init_process_group("gloo", timeout=timedelta(seconds=max(5 * exchange.timeout, 300)))
    _groups.append(dist.group.WORLD)
    stack.callback(dist.destroy_process_group)
    # The strides differ only where a dimension has size 1, which costs nothing.
    warnings.filterwarnings("ignore", "Grad strides do not match")
    # All ranks have built the same weights from the seed, and BatchNorm's are taken at the end.
    ddp = DistributedDataParallel(recipe.model, init_sync=False)
    keep_buffers_local(ddp, stack)
    return ddp, None if exchange.method == "ddp" else stack.enter_context(register(ddp, **keywords))


def _resume(settings: Settings, recipe: Recipe, folder: RunFolder, sync: Sync | None) -> int:
    """The steps that have been taken already."""
    saved = sync and load_checkpoint(folder.checkpoints, sync, optimizer=recipe.optimizer)
    if not saved:
        return 0
    for name, value in saved["experiment"].items():
        if settings.experiment[name] != value:
            raise InputError(
                f"{folder.path} holds an unfinished run with --{name.replace('_', '-')} {value}: "
                "use the same settings to resume it, or choose another --out"
            )
    return saved["steps"]


def interface_bytes() -> int | None:
    """The bytes that this rank's own interface has sent, where it has one, as when emulated."""
    name, counters = os.environ.get("GLOO_SOCKET_IFNAME"), Path("/proc/net/dev")
    if name in (None, "lo") or not counters.exists():
        return None
    rows = (line.replace(":", " ").split() for line in counters.read_text().splitlines())
    return next((int(row[9]) for row in rows if row[0] == name), None)
