"""thinwire in Lightning, whether it is imported as `lightning` or as `pytorch_lightning`."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from thinwire.errors import InputError
from thinwire.integrations import _fitting
from thinwire.integrations._ranks import RankFiles
from thinwire.integrations.tensorboard import scalars
from thinwire.rounds.broadcast import checksum
from thinwire.sync.attach import attach
from thinwire.sync.base import Sync, tensors_of
from thinwire.sync.options import Options

# The two packages have the same code but separate classes, and each accepts only its own.
_BASES: Any = [
    import_module(name).Callback
    for name in ("lightning.pytorch", "pytorch_lightning")
    if find_spec(name.partition(".")[0])
]
if not _BASES:
    raise ModuleNotFoundError("Lightning is missing: pip install lightning")


class ThinwireCallback(*_BASES):  # type: ignore[misc]
    """Takes DDP's place, given as `Trainer(strategy="ddp", callbacks=[ThinwireCallback()])`.

    The keywords are those of `thinwire.attach`.
    """

    sync: Sync | None = None
    """That of the `fit` under way, or of the last one."""

    def __init__(self, **options: Any) -> None:
        Options.of(options)
        self._options = options
        self._undo, self._validation = ExitStack(), ExitStack()
        self._running: Sync | None = None
        self._resuming = False

    def __getstate__(self) -> dict[str, Any]:
        """The spawning strategies pickle their callbacks, even after a `fit`."""
        idle = {"_undo": ExitStack(), "_validation": ExitStack(), "_running": None, "sync": None}
        return vars(self) | idle

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._undo.close()
        self._resuming = False
        strategy, override = trainer.strategy, partial(_fitting.override, self._undo)
        if not _is_ddp(strategy):
            return
        if stage != "fit":
            return override(strategy, "setup", partial(self._set_up_quietly, strategy.setup))
        # With no wrapper, nothing can turn its traffic on again, as manual optimisation does.
        override(strategy, "configure_ddp", lambda: None)
        # Lightning asks rank 0 about SIGTERM before each batch, and its handler joins in that
        # broadcast. A rank that stops tells the others anyway.
        override(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None)
        override(trainer._signal_connector, "_sigterm_notifier_fn", partial(_on_sigterm, trainer))

    def _set_up_quietly(self, set_up: Callable[[Any], None], trainer: Any) -> None:
        """Before `validate`, `test` and `predict`, Lightning would broadcast all the weights."""
        model, strategy = trainer.lightning_module, trainer.strategy
        mark = checksum(tensors_of(model).values())
        marks = torch.tensor([mark, -mark], device=strategy.root_device)
        if strategy.reduce(marks, reduce_op="max").sum():  # The greatest less the least.
            # `attach` aligns all of a model, and must have something to train.
            token = nn.ParameterList([torch.zeros(1)])
            optimizer = torch.optim.SGD(token.parameters())
            attach(nn.ModuleList([model, token]), optimizer, **self._options).finish()
        names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
        with ExitStack() as undo:
            _fitting.override(undo, model, "_ddp_params_and_buffers_to_ignore", names)
            set_up(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.sync = sync = attach(pl_module, trainer.optimizers, **self._options)
        override = partial(_fitting.override, self._undo)
        override(self, "_running", sync)
        _fitting.check_ranks(sync, trainer.world_size, 'Set strategy="ddp" and num_nodes.')

        def files(path: Any) -> RankFiles:
            return RankFiles(f"{path}.thinwire", sync, trainer.optimizers)

        save, remove = trainer.save_checkpoint, trainer.strategy.remove_checkpoint

        # No hook is told where a checkpoint goes, or that it is deleted.
        def save_both(
            filepath: Any, weights_only: bool | None = None, *args: Any, **kw: Any
        ) -> None:
            mark = None if weights_only else files(filepath).save()
            save(filepath, weights_only, *args, **kw)
            files(filepath).remove(keep=mark)  # Only now, as `last.ckpt` is written over.

        def remove_both(filepath: Any) -> None:
            remove(filepath)
            files(filepath).remove()

        override(trainer, "save_checkpoint", save_both)
        override(trainer.strategy, "remove_checkpoint", remove_both)
        if self._resuming:
            path = trainer.ckpt_path
            files(os.path.realpath(path) if os.path.lexists(path) else path).load()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._running is not None:
            checkpoint["thinwire"] = True

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._resuming = "thinwire" in checkpoint

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if self._running is None or not (trainer.is_global_zero and trainer.loggers):
            return
        loop = trainer.fit_loop
        if trainer._logger_connector.should_update_logs and not loop._should_accumulate():
            figures = scalars(self._running)
            for logger in trainer.loggers:
                logger.log_metrics(figures, loop.epoch_loop._batches_that_stepped)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._running is not None:
            self._validation.enter_context(self._running.shared())

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._validation.close()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._running is not None:
            self._running.finish()
        self._undo.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # The overrides stay, for a checkpoint that is saved because of this exception.
        self._validation.close()
        if self._running is not None:
            self._running.__exit__(type(exception), exception, None)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._undo.close()


def _is_ddp(strategy: Any) -> bool:
    """False for a single device. By name, so that it holds for both packages."""
    kinds = {kind.__name__ for kind in type(strategy).__mro__}
    if "SingleDeviceStrategy" in kinds:
        return False
    if "DDPStrategy" not in kinds or kinds & {"DeepSpeedStrategy", "XLAStrategy"}:
        raise _fitting.unsupported(type(strategy).__name__)
    if strategy._ddp_comm_hook is not None:
        raise InputError("ThinwireCallback replaces DDP's exchange: leave ddp_comm_hook out")
    return True


def _on_sigterm(trainer: Any, number: int, _frame: Any) -> None:
    if not trainer.received_sigterm and trainer.strategy.launcher is not None:
        trainer.strategy.launcher.kill(number)
    trainer._signal_connector.received_sigterm = True
