"""thinwire in Lightning, whether it is imported as `lightning` or as `pytorch_lightning`."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from thinwire.errors import InputError, require_extra
from thinwire.integrations import _fitting
from thinwire.integrations._ranks import RankFiles
from thinwire.integrations.tensorboard import scalars
from thinwire.sync.attach import attach
from thinwire.sync.base import Sync
from thinwire.sync.options import Options

# The two packages have the same code but separate classes, and each accepts only its own.
_BASES: Any = [
    import_module(name).Callback
    for name in ("lightning.pytorch", "pytorch_lightning")
    if find_spec(name.partition(".")[0])
]
if not _BASES:
    require_extra("lightning", "lightning")


class ThinwireCallback(*_BASES):  # type: ignore[misc]
    """Takes DDP's place, given as `Trainer(strategy="ddp", callbacks=[ThinwireCallback()])`.

    The keywords are those of `thinwire.attach`.
    """

    sync: Sync | None = None
    """That of the `fit` under way, or of the last one."""

    def __init__(self, **options: Any) -> None:
        Options.of(options)
        self._options, self._undo = options, ExitStack()
        self._running: Sync | None = None
        self._resuming = False

    def __getstate__(self) -> dict[str, Any]:
        """The spawning strategies pickle their callbacks, even after a `fit`."""
        return vars(self) | {"_undo": ExitStack(), "_running": None, "sync": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Hooks run in the order of the callbacks, so all else is done around them, not in one."""
        self._undo.close()
        self._resuming = False
        strategy, override = trainer.strategy, partial(_fitting.override, self._undo)
        if _is_ddp(strategy):
            if stage != "fit":
                return self._wrap(trainer, strategy, "setup", self._set_up_quietly)
            # With no wrapper, nothing can turn its traffic on again, as manual optimisation does.
            override(strategy, "configure_ddp", lambda: None)
            # Lightning asks rank 0 about SIGTERM before each batch, and its handler joins in that
            # broadcast. A rank that stops tells the others anyway.
            override(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None)
            on_sigterm = partial(_on_sigterm, trainer)
            override(trainer._signal_connector, "_sigterm_notifier_fn", on_sigterm)
        if stage == "fit":
            self._wrap(trainer, strategy, "setup", self._set_up)
            self._wrap(trainer, trainer, "_run_stage", self._fit)

    def _wrap(self, trainer: Any, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls to the method go to `wrapper(trainer, method, ...)`."""
        _fitting.override(self._undo, owner, name, partial(wrapper, trainer, getattr(owner, name)))

    def _set_up_quietly(self, trainer: Any, set_up: Callable[[Any], None], _: Any) -> None:
        """Before `validate`, `test` and `predict`, Lightning would broadcast all the weights."""
        model = trainer.lightning_module
        _fitting.align(model, self._options, trainer.strategy.root_device)
        names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
        with ExitStack() as undo:
            _fitting.override(undo, model, "_ddp_params_and_buffers_to_ignore", names)
            set_up(trainer)

    def _set_up(self, trainer: Any, set_up: Callable[[Any], None], _: Any) -> None:
        """From here on DDP's ranks have the same weights, which a callback may copy."""
        set_up(trainer)
        if not self._resuming:  # If so, they have, and the optimizers are yet to get their groups.
            self._attach(trainer)

    def _attach(self, trainer: Any) -> Sync:
        self.sync = sync = attach(trainer.lightning_module, trainer.optimizers, **self._options)
        _fitting.override(self._undo, self, "_running", sync)
        _fitting.check_ranks(sync, trainer.world_size, 'Set strategy="ddp" and num_nodes.')
        self._wrap(trainer, trainer.fit_loop.epoch_loop.val_loop, "run", self._validate)
        # No hook is told where a checkpoint goes, or that it is deleted.
        self._wrap(trainer, trainer.strategy, "save_checkpoint", self._save)
        self._wrap(trainer, trainer.strategy, "remove_checkpoint", self._remove)
        return sync

    def _fit(self, trainer: Any, run: Callable[[], None]) -> None:
        sync = self._running or self._attach(trainer)
        if self._resuming:
            path = trainer.ckpt_path
            self._files(trainer, os.path.realpath(path) if os.path.lexists(path) else path).load()
        self._wrap(trainer, trainer.fit_loop, "on_run_end", self._end)
        run()
        sync.finish()  # If there was nothing left to train, no end has come.

    def _validate(self, trainer: Any, run: Callable[[], Any]) -> Any:
        assert self._running is not None
        with self._running.shared():
            return run()

    def _end(self, trainer: Any, call_hooks: Callable[[], None]) -> None:
        assert self._running is not None
        if self not in trainer.callbacks:  # A tuner's trial, after which training goes on.
            return call_hooks()
        with _fitting.ending(self._running, self._options, trainer.strategy.root_device):
            call_hooks()

    def _files(self, trainer: Any, path: Any) -> RankFiles:
        assert self._running is not None
        return RankFiles(f"{path}.thinwire", self._running, trainer.optimizers)

    def _save(
        self, trainer: Any, save: Callable[..., None], checkpoint: Any, filepath: Any, **kw: Any
    ) -> None:
        files = self._files(trainer, filepath)
        path = files.save() if "optimizer_states" in checkpoint else None
        # Whenever a rank is killed, what lies at `filepath` has all of its files.
        files.wait_for_all()
        save(checkpoint, filepath, **kw)
        files.wait_for_all()
        files.remove(keep=path)

    def _remove(self, trainer: Any, remove: Callable[[Any], None], filepath: Any) -> None:
        remove(filepath)
        self._files(trainer, filepath).remove()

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

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # The overrides stay, for a checkpoint that is saved because of this exception.
        if self._running is not None:
            self._running.__exit__(type(exception), exception, None)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._running is not None:  # The tuner leaves `fit` before its loop.
            self._running.finish()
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
