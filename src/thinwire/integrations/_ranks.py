"""A file for each rank beside a framework's checkpoint, with what only that rank knows.

Frameworks save rank 0's model and optimizer, as under DDP those are everyone's. Here each rank
also has a residual, moments and buffers of its own, and whatever its loop wrote over the weights.

A file's name has two checksums: of the weights that its rank held, and of the shared weights.
The first finds the file of the rank whose weights the framework saved, and the second that
file's fellows. So a file from another save is never loaded.
"""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from fsspec.core import OpenFile, url_to_fs  # PyTorch brings it, and Lightning saves to its URLs.
from fsspec.implementations.local import LocalFileSystem
from torch.optim import Optimizer

from thinwire.errors import InputError, ThinwireError
from thinwire.hooks.modules import tensors_of
from thinwire.sync import archive, resume, serialization
from thinwire.sync.base import Sync
from thinwire.sync.checkpoint import load_part
from thinwire.sync.resume import Contents, File, Mark
from thinwire.weights.pieces import checksum

_NAME = re.compile(r"rank-(\d+)-of-(\d+)-([0-9a-f]{8})(?:-([0-9a-f]{8}))?\.pt")


class RankFiles:
    """The files in one folder, which may be on a shared disk or on each machine's own."""

    def __init__(
        self, folder: str | PathLike[str], sync: Sync, optimizers: Sequence[Optimizer]
    ) -> None:
        self._disk, self._folder = url_to_fs(str(folder))
        self._sync, self._optimizers = sync, optimizers

    def save(self) -> str:
        """Write this rank's file, without waiting for the others. Returns its path."""
        sync, held = self._sync, self._held()
        state = sync.state_dict(copy=False)
        contents = {"format": resume.FORMAT, "sync": state, "moments": [], "buffers": {}}
        if sync.rank:  # The framework has rank 0's.
            contents |= {"moments": self._moments(), "buffers": self._buffers()}
        entries = {name: entry for name, entry in state["tensors"].items() if "shared" in entry}
        contents["written"] = {
            name: tensor.detach()
            for name, tensor in tensors_of(sync.model).items()
            if name in entries and checksum([tensor]) != entries[name]["checksum"]
        }
        # In one type, as the ranks' models may differ in theirs.
        shared = checksum((entry["shared"] for entry in entries.values()), torch.float32)
        path = f"{self._folder}/rank-{sync.rank}-of-{sync.world_size}-{held}-{shared:08x}.pt"
        if isinstance(self._disk, LocalFileSystem):
            partial = Path(self._folder, f"rank-{sync.rank}.partial")
            archive.save_atomically(contents, Path(path), partial)
        else:
            with self._disk.open(path, "wb") as file:
                archive.save(contents, file)
        return path

    def wait_for_all(self) -> None:
        """Until every rank has got here, or one is lost: the rest must then save without it."""
        if self._sync.group is not None and not self._sync.finished:
            with suppress(ThinwireError):
                self._sync.group.gather()

    def remove(self, keep: str | None = None) -> None:
        """Remove this rank's share of the files, but for the one at the path `keep`."""
        for file in _list(self._disk, self._folder):
            if file.rank % self._sync.world_size == self._sync.rank and file.path != keep:
                self._disk.rm(file.path)
        if keep is None:
            with suppress(OSError):  # It goes with the last rank's file.
                self._disk.rmdir(self._folder)

    def load(self) -> None:
        """All ranks call this, once the framework has loaded the model and the optimizers."""
        sync, gather = self._sync, resume.gather_of(self._sync)
        listed = _list(self._disk, self._folder)
        held = self._held()
        fitting = gather([file.mark for file, its in listed.items() if its == held])
        marks = {Mark(*mark) for disk in fitting for mark in disk}
        with archive.Reader() as reader:
            try:
                files = [file for file in listed if file.mark in marks]
                choice = resume.choose(files, sync.rank, gather, reader)
                cause = f"{self._folder} has no file of any rank for these weights"
            except resume.NoneReadable as error:
                choice, cause = None, str(error)
            if choice is None:
                return warnings.warn(
                    f"{cause}. Training goes on without the updates that were waiting to be sent.",
                    stacklevel=2,
                )
            resume.warn_of_lost_ranks(choice, self._folder)
            saved, states = resume.complete(sync, choice, reader)
            tensors = tensors_of(sync.model)
            values = {n: t.detach() for n, t in tensors.items() if n in saved["sync"]["tensors"]}
            if saved["sync"]["rank"] == sync.rank:
                self._load_moments(saved["moments"])
                values |= _own_values(saved)
            # Even what the model holds already is loaded: so it counts as the loop's write, if it
            # is not the shared value.
            names = [n for n in values if n in tensors and tensors[n].shape == values[n].shape]
            sync.model.load_state_dict({name: values[name] for name in names}, strict=False)
            sync.load_state_dict(states)

    def _load_moments(self, saved: Sequence[Any]) -> None:
        for optimizer, moments in zip(self._optimizers, saved, strict=False):
            groups = optimizer.state_dict()["param_groups"]
            load_part(optimizer, {"state": moments, "param_groups": groups})

    def _held(self) -> str:
        """The checksum of the trained weights, as the framework saves and loads them."""
        self._sync.model.state_dict()  # From here on, the model holds what that gives.
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return f"{checksum([p for group in groups for p in group['params']]):08x}"

    def _moments(self) -> list[Any]:
        states = [optimizer.state_dict()["state"] for optimizer in self._optimizers]
        try:
            return serialization.checked(states, "the optimizer's state")
        except InputError as error:
            warnings.warn(f"{error}. Every rank will resume from rank 0's.", stacklevel=2)
            return []

    def _buffers(self) -> dict[str, torch.Tensor]:
        tensors = tensors_of(self._sync.model)
        return {name: t for name, t in tensors.items() if not isinstance(t, torch.nn.Parameter)}


def choose_step(
    folders: Mapping[int, Path], rank: int, gather: Callable[[Any], list[Any]]
) -> int | None:
    """Given the rank files' folder for each saved step, the newest step at which they are whole."""
    files = [
        file._replace(mark=file.mark._replace(steps=step))
        for step, folder in folders.items()
        for file in _list(LocalFileSystem(), str(folder))
    ]
    with suppress(resume.NoneReadable):
        if choice := resume.choose(files, rank, gather, archive.Reader()):
            return choice.mark.steps
    return None


def _own_values(saved: Contents) -> dict[str, torch.Tensor]:
    """What the rank's model held, where the framework's copy may be another rank's."""
    entries = saved["sync"]["tensors"].items()
    shared = {name: entry["shared"] for name, entry in entries if "shared" in entry}
    return saved["buffers"] | shared | saved.get("written", {})


def _list(disk: Any, folder: str) -> dict[File, str]:
    """The files in a folder, each with the checksum of the weights that its rank held."""
    try:
        paths = sorted(disk.ls(folder, detail=False))
    except FileNotFoundError:
        return {}
    files = {}
    for m in filter(None, (_NAME.fullmatch(path.rpartition("/")[2]) for path in paths)):
        path = f"{folder}/{m[0]}"
        remote = None if isinstance(disk, LocalFileSystem) else OpenFile(disk, path)
        files[File(Mark(0, m[4] or m[3], int(m[2])), int(m[1]), path, remote)] = m[3]
    return files
