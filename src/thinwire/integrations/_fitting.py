"""What the integrations do alike to make room in a framework."""

import json
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from thinwire.errors import InputError
from thinwire.hooks.modules import tensors_of
from thinwire.sync.attach import attach
from thinwire.sync.base import Sync
from thinwire.weights.pieces import checksum

_OF_THE_NETWORK = {"timeout", "stall_timeout", "insecure"}


def override(undo: ExitStack, owner: object, name: str, value: Any) -> None:
    """Set an attribute of this one object, until `undo` closes. For where there is no hook."""
    own = vars(owner)
    if name in own:
        undo.callback(own.__setitem__, name, own[name])
    else:
        undo.callback(own.pop, name, None)
    own[name] = value


def gather(device: torch.device, value: Any) -> list[Any]:
    """Every rank's value, over the framework's process group: for when there is no `Sync`."""
    if not dist.is_initialized():
        return [json.loads(json.dumps(value))]
    text = json.dumps(value).encode()
    dist.all_reduce(longest := torch.tensor(len(text), device=device), dist.ReduceOp.MAX)
    own = torch.tensor(list(text.ljust(int(longest))), dtype=torch.uint8, device=device)
    dist.all_gather(texts := [torch.empty_like(own) for _ in range(dist.get_world_size())], own)
    return [json.loads(bytes(each.tolist())) for each in texts]


def align(model: nn.Module, options: Mapping[str, Any], device: torch.device) -> None:
    """Give rank 0's weights to the ranks that lack them, when there is no `Sync`."""
    if len(set(gather(device, checksum(tensors_of(model).values())))) > 1:
        # `attach` aligns all of a model, and must have something to train.
        token = nn.ParameterList([torch.zeros(1)])
        kept = {key: options[key] for key in options.keys() & _OF_THE_NETWORK}
        attach(nn.ModuleList([model, token]), torch.optim.SGD(token.parameters()), **kept).finish()


@contextmanager
def ending(sync: Sync, options: Mapping[str, Any], device: torch.device) -> Iterator[None]:
    """Around the callbacks for the end of training, so that their order cannot matter.

    They all see the final weights. If every rank's then write to them, as with an average that
    each rank has kept, all end with rank 0's: those that the framework saves.
    """
    sync.finish()
    trained = [p for p in sync.model.parameters() if p.requires_grad]
    before = checksum(trained)
    yield
    layout = [(name, t.shape, t.dtype) for name, t in tensors_of(sync.model).items()]
    wrote = checksum(trained) != before
    ranks = gather(device, [wrote, zlib.crc32(repr(layout).encode())])
    if wrote and ranks.count(ranks[0]) == len(ranks):
        align(sync.model, options, device)


def unsupported(what: str) -> InputError:
    return InputError(
        f"thinwire does not work with {what}. It takes DDP's place, and needs the whole model "
        "and a torch.optim optimizer on each rank."
    )


def check_ranks(sync: Sync, known: int, remedy: str) -> None:
    """`known` is the number of ranks among which the framework shares out the data."""
    if known != sync.world_size:
        sync.finish()
        raise InputError(
            f"thinwire joined {sync.world_size} ranks, but the framework knows of {known}, so it "
            f"would give every rank the same data and the same checkpoint to write. {remedy}"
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
