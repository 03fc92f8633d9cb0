"""What the integrations do alike to make room in a framework."""

import warnings
from contextlib import ExitStack
from typing import Any

from thinwire.errors import InputError
from thinwire.sync.base import Sync


def override(undo: ExitStack, owner: object, name: str, value: Any) -> None:
    """Set an attribute of this one object, until `undo` closes. For where there is no hook."""
    own = vars(owner)
    if name in own:
        undo.callback(own.__setitem__, name, own[name])
    else:
        undo.callback(own.pop, name, None)
    own[name] = value


def unsupported(what: str) -> InputError:
    return InputError(
        f"thinwire does not work with {what}. It takes DDP's place, and needs the whole model "
        "and a torch.optim optimizer on each rank."
    )


def check_ranks(sync: Sync, known: int, remedy: str) -> None:
    """`known` is the number of ranks among which the framework shares out the data."""
    if known != sync.world_size:
        warnings.warn(
            f"thinwire joined {sync.world_size} ranks, but the framework knows of {known}, so it "
            f"gives every rank the same data and the same checkpoint to write. {remedy}",
            stacklevel=2,
        )


def check_accelerator(accelerator: Any) -> None:
    """Refuse a set-up of Accelerate's that is not plain data parallelism."""
    kind = accelerator.distributed_type.value
    if kind != "NO" and not kind.startswith("MULTI_"):
        raise unsupported(kind)
    layout = getattr(accelerator, "parallelism_config", None)
    if layout is not None and layout.total_size != layout.dp_replicate_size:
        raise unsupported("tensor, context or sharded parallelism")


def without_ddp(undo: ExitStack, accelerator: Any) -> None:
    """Have Accelerate place, autocast and compile a model as usual, but not wrap it.

    DDP's constructor sends the weights in the clear, and its buckets take as much memory again.
    """
    usual = accelerator.prepare_model

    def prepare_model(model: Any, device_placement: Any = None, evaluation_mode: Any = None) -> Any:
        # With this mark left on, a later training without thinwire would get no DDP either.
        undo.callback(vars(model).pop, "_is_accelerate_prepared", None)
        return usual(model, device_placement, evaluation_mode=True)

    override(undo, accelerator, "prepare_model", prepare_model)


def check_loader(sync: Sync, loader: object) -> None:
    if sync.world_size > 1 and type(loader).__name__ == "DataLoaderDispatcher":
        warnings.warn(
            "rank 0 will read every batch and send it, unencrypted, to the other ranks. "
            "Set dispatch_batches=False to have each rank read its own.",
            stacklevel=2,
        )
