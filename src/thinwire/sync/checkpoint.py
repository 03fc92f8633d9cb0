"""Atomic checkpoints, a file for each rank, that resume on any number of ranks and disks."""

import random
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from thinwire.errors import InputError
from thinwire.sync import resume, serialization
from thinwire.sync.archive import Reader, save_atomically
from thinwire.sync.base import Sync
from thinwire.sync.resume import Contents, File, Mark
from thinwire.weights.pieces import pieces

_NAME = re.compile(r"step-(\d+)-run-([0-9a-f]{8})-rank-(\d+)-of-(\d+)\.pt")


def save_checkpoint(folder: str | PathLike[str], sync: Sync, **parts: Any) -> Path:
    """Save the model, the sync's state, the random generators', and each of `parts`.

    A part is anything with a `state_dict`, such as an optimizer, or plain data, or a list or dict
    of parts. Every rank calls this after the same step. The file appears whole or not at all, and
    this rank's last three are kept.
    """
    folder = Path(folder)
    contents = {
        "format": resume.FORMAT,
        "model": sync.model.state_dict(),
        "sync": (state := sync.state_dict(copy=False)),
        **_random_states(sync.model),
        "parts": {name: serialization.checked(_state_of(p), name) for name, p in parts.items()},
    }
    steps, rank, size = state["steps"], sync.rank, sync.world_size
    path = folder / f"step-{steps:09}-run-{sync.run}-rank-{rank}-of-{size}.pt"
    save_atomically(contents, path, folder / f"rank-{rank}.partial")
    found = [file for file in _files(folder) if file.mark.steps <= steps]
    oldest = sorted({file.mark.steps for file in found})[-resume.KEPT :][0]
    for file in found:
        if file.mark.steps < oldest and file.rank % size == rank:
            Path(file.path).unlink(missing_ok=True)
    return path


def load_checkpoint(folder: str | PathLike[str], sync: Sync, **parts: Any) -> dict[str, Any] | None:
    """Resume from the newest checkpoint that is whole; None if there is none.

    Every rank calls this, after `attach`. Each of `parts` is given its saved state, and the
    other saved parts are returned, with `"steps"`. The residuals of all saved ranks are kept,
    and a rank that has no file gets the rest from one that has.
    """
    with Reader() as reader:
        choice = resume.choose(_files(Path(folder)), sync.rank, resume.gather_of(sync), reader)
        if choice is None:
            return None
        resume.warn_of_lost_ranks(choice, folder)
        saved, states = resume.complete(sync, choice, reader, _common)
        takers = list(_pair(parts, saved["parts"], "", f"the checkpoint in {folder}"))
        try:
            sync.model.load_state_dict(saved["model"])
        except RuntimeError as error:
            raise InputError(f"the checkpoint in {folder} is of another model: {error}") from None
        for _, part, state in takers:
            if part is not None:
                load_part(part, state)
        sync.load_state_dict(states)  # Last, as a part may hold trained weights too.
        if choice.files:
            _set_random_states(sync.model, saved)
        # Plain data cannot be given its state, so a part that has any is returned too.
        loaded = parts.keys() - {name for name, part, _ in takers if part is None}
        rest = {name: value for name, value in saved["parts"].items() if name not in loaded}
        return serialization.copied(rest) | {"steps": choice.mark.steps}


def load_part(part: Any, state: Any) -> Any:
    """`part.load_state_dict`, leaving it with no tensor that is mapped from the file."""
    if isinstance(part, nn.Module):
        return part.load_state_dict(state)
    inner = getattr(part, "optimizer", part)  # Accelerate and Lightning wrap theirs.
    old: list[Any] = []
    if isinstance(part, Optimizer) and type(inner).load_state_dict is Optimizer.load_state_dict:
        # It is about to drop its moments, so the new ones can have their memory.
        old = [value for moments in inner.state.values() for value in moments.values()]
    return part.load_state_dict(serialization.copied(state, old))


def _state_of(part: Any) -> Any:
    if hasattr(part, "state_dict"):
        return part.state_dict()
    if isinstance(part, Mapping) and _has_state(part):
        return {key: _state_of(each) for key, each in part.items()}
    if isinstance(part, list | tuple) and _has_state(part):
        return [_state_of(each) for each in part]
    return part


def _has_state(part: Any) -> bool:
    if isinstance(part, Mapping | list | tuple):
        return any(map(_has_state, part.values() if isinstance(part, Mapping) else part))
    return hasattr(part, "state_dict")


def _pair(parts: Any, saved: Any, name: str, source: str) -> Iterator[tuple[str, Any, Any]]:
    """For each object in `parts`: its keyword, itself (None for plain data) and its saved state."""
    if isinstance(parts, list | tuple):
        if not isinstance(saved, list | tuple) or len(saved) != len(parts):
            raise InputError(f"{source} has no list of {len(parts)} under {name!r}")
        parts, saved = dict(enumerate(parts)), dict(enumerate(saved))
    for key, part in parts.items():
        if not isinstance(saved, Mapping) or key not in saved:
            raise InputError(f"{source} has no part named {key!r}" + f" in {name!r}" * bool(name))
        if hasattr(part, "load_state_dict"):
            yield name or key, part, saved[key]
        elif _has_state(part) and isinstance(part, Mapping | list | tuple):
            yield from _pair(part, saved[key], name or key, source)
        else:
            yield name or key, None, saved[key]


def _common(saved: Contents) -> Contents:
    """What a rank with no file needs. A weight that is its shared value rounded is left to that."""
    model, exact = serialization.checked(saved["model"], "the model"), {}
    for name, entry in saved["sync"]["tensors"].items():
        weight, shared = model.get(name), entry.get("shared")
        if weight is None or shared is None or weight.shape != shared.shape:
            continue
        if all(torch.equal(w, x.to(w.dtype)) for w, x in pieces(weight, shared)):
            exact[_place(weight)] = shared  # By place, for the other names of a tied weight.
    model = serialization.checked(model, "the model", lambda t: exact.get(_place(t), t))
    return {"model": model, "parts": saved["parts"]}


def _place(tensor: torch.Tensor) -> Any:
    return tensor.layout == torch.strided and (tensor.data_ptr(), tensor.shape, tensor.stride())


def _files(folder: Path) -> list[File]:
    matches = filter(None, (_NAME.fullmatch(path.name) for path in folder.glob("step-*.pt")))
    return [File(Mark(int(m[1]), m[2], int(m[4])), int(m[3]), str(folder / m[0])) for m in matches]


def _accelerators(model: nn.Module) -> list[torch.device]:
    devices = {tensor.device for tensor in chain(model.parameters(), model.buffers())}
    return sorted((each for each in devices if each.type not in ("cpu", "meta")), key=str)


def _random_states(model: nn.Module) -> Contents:
    numpy: Any = np.random.get_state(legacy=False)
    numpy["state"] = {key: np.asarray(value).tolist() for key, value in numpy["state"].items()}
    return {
        "random": torch.get_rng_state(),
        "device_random": [
            [device.type, torch.get_device_module(device).get_rng_state(device)]
            for device in _accelerators(model)
        ],
        "python_random": random.getstate(),
        "numpy_random": numpy,
    }


def _set_random_states(model: nn.Module, saved: Contents) -> None:
    torch.set_rng_state(saved["random"].clone())
    # By order, not by index: a rank may be given another of its machine's devices.
    states = saved.get("device_random", [["cuda", saved.get("cuda_random")]])
    for device, (kind, state) in zip(_accelerators(model), states, strict=False):
        if device.type == kind and state is not None:
            torch.get_device_module(device).set_rng_state(state.clone(), device)
    if "python_random" in saved:
        random.setstate(saved["python_random"])
        np.random.set_state(saved["numpy_random"])
