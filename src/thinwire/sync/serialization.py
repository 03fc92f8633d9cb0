"""Nested plain data with tensors in it, which is safe to store and to send without pickle."""

import hashlib
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from thinwire.errors import InputError
from thinwire.net.collective import Group
from thinwire.rounds.broadcast import copy_along
from thinwire.rounds.progress import shown
from thinwire.sync.archive import Reader
from thinwire.weights.pieces import pieces, raw

_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict, "Counter": Counter}
_ALIGNMENT = 16  # Bytes, enough for any element.
_IN_FLIGHT = 4 << 20  # Bytes that the first rank may send before it waits for the last.


def checked(value: Any, name: str, each: Callable[[torch.Tensor], Any] = lambda t: t) -> Any:
    """`value` in the types that `torch.load` opens by default, with `each` of its tensors."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, torch.Tensor):
        return each(value)
    if type(value) in (type(None), bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        items = {checked(k, name): checked(v, f"{name}[{k!r}]", each) for k, v in value.items()}
        return Counter(items) if isinstance(value, Counter) else items
    if isinstance(value, list | tuple):
        entries = [checked(v, f"{name}[{i}]", each) for i, v in enumerate(value)]
        return entries if isinstance(value, list) else tuple(entries)
    raise InputError(
        f"{name} is a {type(value).__name__}, which a checkpoint cannot hold: "
        "use tensors, numbers, text, lists and dicts"
    )


def copied(value: Any, unwanted: Iterable[Any] = ()) -> Any:
    """A checked value with tensors of its own. Those among `unwanted` are written over for it."""
    free: dict[object, dict[int, torch.Tensor]] = {}
    for each in unwanted:
        if type(each) is torch.Tensor and each.layout == torch.strided and each.ndim:
            free.setdefault((each.dtype, each.shape, each.stride()), {})[each.data_ptr()] = each

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        alike = free.get((tensor.dtype, tensor.shape, tensor.stride()))
        target = alike.pop(next(iter(alike))) if alike else torch.empty_like(tensor)
        return target.copy_(tensor)

    return checked(value, "the saved state", copy)


def pass_along(
    group: Group, chain: Sequence[int], value: Any, held: Iterable[torch.Tensor], reader: Reader
) -> Any:
    """The first rank's checked value, on the ranks of `chain`. All ranks call it.

    Equal tensors travel once, and one that every receiver has among `held` does not travel.
    """
    sends, receives = group.node == chain[0], group.node in chain[1:]
    tensors = {_digest(tensor): tensor for tensor in held} if receives else {}
    present = group.gather(list(tensors))
    outline = _outline(value, tensors) if sends else None
    known = set.intersection(*(set(present[rank]) for rank in chain[1:]))
    wanted = {key: _kind(t) for key, t in tensors.items() if sends and key not in known}
    outline, wanted = group.gather([outline, wanted])[chain[0]]

    # Where there are no values yet, a tensor of one element stands in for each.
    layouts = {
        key: tensors[key] if sends else torch.empty((), dtype=getattr(torch, dtype)).expand(shape)
        for key, (dtype, shape) in wanted.items()
    }
    # The receivers collect them in a file, as together they may be several times the model.
    with tempfile.TemporaryFile() as spool:
        starts, unconfirmed = dict.fromkeys(layouts, 0), 0
        parts = [(key, i, p) for key, t in layouts.items() for i, (p,) in enumerate(pieces(t))]
        for key, i, piece in shown(parts, "sending the checkpoint", group.node):
            data = piece.clone(memory_format=torch.contiguous_format)
            copy_along(group, chain, [data])
            if receives:
                if i == 0:
                    starts[key] = spool.seek(-spool.tell() % _ALIGNMENT, os.SEEK_CUR)
                spool.write(raw(data).data)
            if (unconfirmed := unconfirmed + data.nbytes) >= _IN_FLIGHT:
                group.gather()
                unconfirmed = 0
        if not receives:
            return value
        data = reader.read_bytes(spool) if parts else torch.empty(0, dtype=torch.uint8)
    for key, like in layouts.items():
        tensors[key] = data.narrow(0, starts[key], like.nbytes).view(like.dtype).view(like.shape)
    return _filled(outline, tensors)


def _kind(tensor: torch.Tensor) -> tuple[str, list[int]]:
    return str(tensor.dtype).removeprefix("torch."), list(tensor.shape)


def _digest(tensor: torch.Tensor) -> str:
    total = hashlib.sha256(repr(_kind(tensor)).encode())
    for (piece,) in pieces(tensor.detach()):
        total.update(raw(piece.clone(memory_format=torch.contiguous_format)).data)
    return total.hexdigest()[:24]


def _outline(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """`value` for JSON. Its tensors go into `tensors`, by their digests."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense()
        tensors[key := _digest(dense)] = dense
        return ["tensor", key]
    if isinstance(value, dict | list | tuple):
        entries = value.items() if isinstance(value, dict) else value
        return [type(value).__name__, *(_outline(each, tensors) for each in entries)]
    return value


def _filled(outline: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """The inverse of `_outline`."""
    if not isinstance(outline, list):
        return outline
    kind, *rest = outline
    if kind == "tensor":
        return tensors[rest[0]]
    entries = [_filled(each, tensors) for each in rest]
    return _CONTAINERS[kind](dict(entries) if kind == "Counter" else entries)
