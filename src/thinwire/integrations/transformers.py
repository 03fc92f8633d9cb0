"""thinwire in the Hugging Face Trainer."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from thinwire.errors import ThinwireError
from thinwire.hooks.modules import unwrap_model
from thinwire.integrations import _fitting
from thinwire.integrations._ranks import RankFiles
from thinwire.integrations.tensorboard import scalars
from thinwire.sync.attach import attach
from thinwire.sync.base import Sync
from thinwire.sync.options import Options


class ThinwireCallback(TrainerCallback):
    """Takes DDP's place, given as `Trainer(..., callbacks=[ThinwireCallback()])`.

    The keywords are those of `thinwire.attach`.
    """

    sync: Sync | None = None
    """That of the training under way, or of the last one."""

    def __init__(self, **options: Any) -> None:
        Options.of(options)
        self._options, self._undo = options, ExitStack()
        self._listeners: list[TrainerCallback] = []

    def on_init_end(self, *_: Any, **__: Any) -> None:
        trainer = _caller()["self"]
        _check(trainer)
        trainer.train = partial(self._train, trainer, trainer.train)

    def _train(self, trainer: Trainer, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """No event comes before the model is wrapped, nor after an exception."""
        if self not in trainer.callback_handler.callbacks:
            return train(*args, **kwargs)
        with ExitStack() as undo:
            _fitting.without_ddp(undo, trainer.accelerator)
            undo.push(self._undo)
            return train(*args, **kwargs)

    def on_train_begin(self, args: Any, *_: Any, **given: Any) -> None:
        scope = _caller()
        trainer = scope["self"]
        _check(trainer)
        wrapped = unwrap_model(trainer.model_wrapped)[1] is not None
        if wrapped:
            warnings.warn(
                "DDP has already sent the weights to all ranks, unencrypted. To prevent that, "
                "give ThinwireCallback to the Trainer's constructor.",
                stacklevel=2,
            )
        self._undo.__exit__(ThinwireError, ThinwireError("the training was begun again"), None)
        model = trainer.model_wrapped if wrapped else trainer.model
        self.sync = sync = attach(model, trainer.optimizer, **self._options)
        self._undo.push(sync)
        _fitting.check_ranks(sync, args.world_size, "On CPUs, set use_cpu=True.")
        _fitting.check_loader(sync, given["train_dataloader"])

        override = partial(_fitting.override, self._undo)
        # The count costs a round trip for each step, to scale a gradient that is no longer summed.
        override(args, "average_tokens_across_devices", False)
        for name in ("evaluate", "predict"):
            override(trainer, name, partial(_on_shared, sync, getattr(trainer, name)))
        save = partial(_save_checkpoint, trainer, sync, trainer._save_checkpoint)
        override(trainer, "_save_checkpoint", save)
        override(self, "_listeners", trainer.callback_handler.callbacks)
        if (checkpoint := scope["resume_from_checkpoint"]) is not None:
            _files(checkpoint, trainer, sync).load()

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self.sync is None or "loss" not in given["logs"] or not state.is_world_process_zero:
            return
        # Through `Trainer.log`, hundreds of numbers would fill the console and the saved history.
        loggers = [each for each in self._listeners if each is not self and _keeps_logs(each)]
        figures = scalars(self.sync) if loggers else {}
        for logger in loggers:
            logger.on_log(args, state, control, **given | {"logs": dict(figures)})

    def on_train_end(self, *_: Any, **__: Any) -> None:
        # If the Trainer has just loaded its best model, `finish` leaves that as it is.
        self._undo.close()


def _caller() -> dict[str, Any]:
    """The variables of the Trainer's method that raised this event, which tells of neither."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(frame.f_locals.get("self"), Trainer):
            return dict(frame.f_locals)
        frame = frame.f_back
    raise ThinwireError("ThinwireCallback works only in a transformers.Trainer")


def _check(trainer: Trainer) -> None:
    _fitting.check_accelerator(trainer.accelerator)
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        raise _fitting.unsupported("a model that is sharded as it loads")
    if "lomo" in str(trainer.args.optim).lower():
        raise _fitting.unsupported("LOMO, which changes the weights without a step")


def _on_shared(sync: Sync, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with sync.shared():
        return method(*args, **kwargs)


def _files(checkpoint: str | Path, trainer: Any, sync: Sync) -> RankFiles:
    return RankFiles(Path(checkpoint, "thinwire"), sync, [trainer.optimizer])


def _save_checkpoint(
    trainer: Trainer, sync: Sync, save: Callable[..., None], model: Any, trial: Any
) -> None:
    """`on_save` would be too late: by then the Trainer has deleted the checkpoint before."""
    if not trainer.args.save_only_model:
        name = f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
        files = _files(Path(trainer._get_output_dir(trial), name), trainer, sync)
        files.remove(keep=files.save())
    save(model, trial)


def _keeps_logs(callback: TrainerCallback) -> bool:
    prints = isinstance(callback, PrinterCallback | ProgressCallback)
    in_notebook = type(callback).__name__ == "NotebookProgressCallback"
    return type(callback).on_log is not TrainerCallback.on_log and not (prints or in_notebook)
