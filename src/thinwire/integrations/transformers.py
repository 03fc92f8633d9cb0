"""thinwire in the Hugging Face Trainer."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

lazy from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback
lazy from transformers.trainer import TRAINER_STATE_NAME
lazy from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from thinwire.errors import InputError, ThinwireError, require_extra
from thinwire.hooks.modules import unwrap_model
from thinwire.integrations import _fitting
from thinwire.integrations._ranks import RankFiles, choose_step
from thinwire.integrations._tokens import Tokens
from thinwire.integrations.tensorboard import scalars
from thinwire.sync.attach import attach
from thinwire.sync.base import Sync
from thinwire.sync.options import Options
lazy from thinwire.integrations._batches import share_out

require_extra("transformers", "transformers", "accelerate")

_FOLDER = "thinwire"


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

    def _train(
        self,
        trainer: Trainer,
        train: Callable[..., Any],
        resume_from_checkpoint: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """No event comes before the model is wrapped, nor after an exception."""
        callbacks = trainer.callback_handler.callbacks
        with ExitStack() as undo:
            if self in callbacks:
                # As under DDP, the other callbacks begin with the same weights on all ranks.
                callbacks.insert(0, callbacks.pop(callbacks.index(self)))
                _fitting.without_ddp(undo, trainer.accelerator)
                loader = partial(self._loader, trainer, trainer.get_train_dataloader)
                _fitting.override(undo, trainer, "get_train_dataloader", loader)
                undo.push(self._undo)
                if resume_from_checkpoint is True:
                    resume_from_checkpoint = _newest_whole(trainer.args) or True
            return train(resume_from_checkpoint, *args, **kwargs)

    def _loader(self, trainer: Trainer, get: Callable[[], Any]) -> Any:
        loader = get()
        if self.sync is None or self.sync.finished:  # Later on, one rank may ask alone.
            share_out(loader, trainer.args.gradient_accumulation_steps, trainer.accelerator)
        return loader

    def on_train_begin(self, args: Any, state: Any, *_: Any, **given: Any) -> None:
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
        ranks = _fitting.gather(args.device, [state.max_steps, self._options.get("weight", 1.0)])
        steps, weights = zip(*ranks, strict=True)
        if len(set(steps)) > 1:
            raise InputError(
                f"the ranks would take {list(steps)} steps, and the Trainer makes each wait for "
                "the others. Give them the same max_steps, or the same data set with "
                "ThinwireCallback in the Trainer's constructor, which then shares it out."
            )
        model = trainer.model_wrapped if wrapped else trainer.model
        self.sync = sync = attach(model, trainer.optimizer, **self._options)
        self._undo.push(sync)
        _fitting.check_ranks(sync, args.world_size, "On CPUs, set use_cpu=True.")
        _fitting.check_loader(sync, given["train_dataloader"])

        def wrap(owner: Any, name: str, wrapper: Callable[..., Any], *first: Any) -> None:
            method = partial(wrapper, *first, getattr(owner, name))
            _fitting.override(self._undo, owner, name, method)

        if args.average_tokens_across_devices and sync.group is not None:
            wrap(
                trainer,
                "get_batch_samples",
                _count_in_background,
                args,
                Tokens(sync.group, weights),
            )
        wrap(trainer, "evaluate", _on_shared, sync)
        wrap(trainer, "predict", _on_shared, sync)
        wrap(trainer, "_save_checkpoint", _save_checkpoint, trainer, sync)
        wrap(trainer.callback_handler, "on_train_end", self._end, sync)
        _fitting.override(self._undo, self, "_listeners", trainer.callback_handler.callbacks)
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

    def _end(self, sync: Sync, call_all: Callable[..., Any], args: Any, *rest: Any) -> Any:
        # If the Trainer has just loaded its best model, `finish` leaves that as it is.
        with self._undo, _fitting.ending(sync, self._options, args.device):
            return call_all(args, *rest)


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


def _count_in_background(
    args: Any, tokens: Tokens, get: Callable[..., Any], *given: Any, **named: Any
) -> tuple[Any, Any]:
    """The step's batches, and all ranks' count of tokens."""
    with ExitStack() as undo:
        _fitting.override(undo, args, "average_tokens_across_devices", False)
        batches, count = get(*given, **named)
    return batches, None if count is None else tokens.total(count)


def _newest_whole(args: Any) -> str | None:
    """The checkpoint to resume from, if the newest has rank files. Theirs may be incomplete."""
    found = Path(args.output_dir).glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}")
    named = ((path.parent.name.rpartition("-")[2], path.parent / _FOLDER) for path in found)
    folders = {int(step): folder for step, folder in named if step.isdigit()}
    gather = partial(_fitting.gather, args.device)
    if not any(gather(bool(folders) and folders[max(folders)].exists())):
        return None
    step = choose_step(folders, args.process_index, gather)
    return None if step is None else str(Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}"))


def _on_shared(sync: Sync, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with sync.shared():
        return method(*args, **kwargs)


def _files(checkpoint: str | Path, trainer: Any, sync: Sync) -> RankFiles:
    return RankFiles(Path(checkpoint, _FOLDER), sync, [trainer.optimizer])


def _save_checkpoint(
    trainer: Trainer, sync: Sync, save: Callable[..., None], model: Any, trial: Any
) -> None:
    """`on_save` would be too late: by then the Trainer has deleted the checkpoint before."""
    if not trainer.args.save_only_model:
        name = f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
        files = _files(Path(trainer._get_output_dir(trial), name), trainer, sync)
        files.remove(keep=files.save())
        files.wait_for_all()  # Nor may it, until all ranks have the next.
    save(model, trial)


def _keeps_logs(callback: TrainerCallback) -> bool:
    prints = isinstance(callback, PrinterCallback | ProgressCallback)
    in_notebook = type(callback).__name__ == "NotebookProgressCallback"
    return type(callback).on_log is not TrainerCallback.on_log and not (prints or in_notebook)
