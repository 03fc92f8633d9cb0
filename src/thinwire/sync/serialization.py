"""Nested plain data with tensors in it, which is safe to store and to send without pickle."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from thinwire.errors import InputError
from thinwire.net.collective import Group
from thinwire.rounds.broadcast import copy_along

_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict, "Counter": Counter}


def checked(value: Any, name: str) -> Any:
    """`value` in the types that `torch.load` opens by default."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, torch.Tensor) or type(value) in (type(None), bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        items = {checked(k, name): checked(v, f"{name}[{k!r}]") for k, v in value.items()}
        return Counter(items) if isinstance(value, Counter) else items
    if isinstance(value, list | tuple):
        entries = [checked(each, name) for each in value]
        return entries if isinstance(value, list) else tuple(entries)
    raise InputError(
        f"{name} is a {type(value).__name__}, which a checkpoint cannot hold: "
        "use tensors, numbers, text, lists and dicts"
    )


def pass_along(group: Group, chain: Sequence[int], value: Any) -> Any:
    """The first rank's checked value, on the ranks of `chain`. All ranks call it."""
    tensors: list[torch.Tensor] = []
    outline = group.gather(_outline(value, tensors) if group.node == chain[0] else None)[chain[0]]
    if group.node != chain[0]:
        value = _blank(outline, tensors)
    copy_along(group, chain, tensors)
    return value


def _outline(value: Any, tensors: list[torch.Tensor]) -> Any:
    """`value` for JSON. Its tensors go into `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value.to_dense())
        return ["tensor", str(value.dtype).removeprefix("torch."), list(value.shape)]
    if isinstance(value, dict | list | tuple):
        entries = value.items() if isinstance(value, dict) else value
        return [type(value).__name__, *(_outline(each, tensors) for each in entries)]
    return value


def _blank(outline: Any, tensors: list[torch.Tensor]) -> Any:
    """The inverse of `_outline`, with tensors that are yet to be filled."""
    if not isinstance(outline, list):
        return outline
    kind, *rest = outline
    if kind == "tensor":
        tensors.append(torch.empty(rest[1], dtype=getattr(torch, rest[0])))
        return tensors[-1]
    entries = [_blank(each, tensors) for each in rest]
    return _CONTAINERS[kind](dict(entries) if kind == "Counter" else entries)
