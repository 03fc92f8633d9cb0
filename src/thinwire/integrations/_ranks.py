"""A file for each rank beside a framework's checkpoint, with what only that rank knows.

Frameworks save rank 0's model and optimizer, as under DDP those are everyone's. Here each rank
also has a residual, moments and buffers of its own, which stay on its own disk. A file's name
has the checksum of the weights that it goes with, so one from another save is never loaded.
"""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from fsspec.core import url_to_fs  # PyTorch brings it, and Lightning saves to its URLs.
from fsspec.implementations.local import LocalFileSystem
from torch.optim import Optimizer

from thinwire.errors import InputError
from thinwire.rounds.broadcast import checksum
from thinwire.sync import serialization
from thinwire.sync.base import Sync, tensors_of
from thinwire.sync.checkpoint import save_atomically

FORMAT = 1
_NAME = re.compile(r"rank-(\d+)-of-(\d+)-([0-9a-f]{8})\.pt")


class RankFiles:
    """The files in one folder, which may be on a shared disk or on each machine's own."""

    def __init__(
        self, folder: str | PathLike[str], sync: Sync, optimizers: Sequence[Optimizer]
    ) -> None:
        self._disk, self._folder = url_to_fs(str(folder))
        self._sync, self._optimizers = sync, optimizers

    def save(self) -> str:
        """Write this rank's file, without waiting for the others. Returns the weights' mark."""
        sync, mark = self._sync, self._mark()
        contents = {"format": FORMAT, "sync": sync.state_dict(), "moments": [], "buffers": {}}
        if sync.rank:  # The framework has rank 0's.
            contents |= {"moments": self._moments(), "buffers": self._buffers()}
        path = self._path(sync.rank, sync.world_size, mark)
        if isinstance(self._disk, LocalFileSystem):
            save_atomically(contents, Path(path), Path(self._folder, f"rank-{sync.rank}.partial"))
        else:
            with self._disk.open(path, "wb") as file:
                torch.save(contents, file)
        return mark

    def remove(self, keep: str | None = None) -> None:
        """Remove this rank's share of the files, but for the one saved with the mark `keep`."""
        sync = self._sync
        for rank, size, mark in self._list():
            if rank % sync.world_size == sync.rank and (size, mark) != (sync.world_size, keep):
                self._disk.rm(self._path(rank, size, mark))
        if keep is None:
            with suppress(OSError):  # It goes with the last rank's file.
                self._disk.rmdir(self._folder)

    def load(self) -> None:
        """All ranks call this, once the framework has loaded the model and the optimizers."""
        sync, mark = self._sync, self._mark()
        listed = self._gather([[rank, size] for rank, size, m in self._list() if m == mark])
        size = next((size for disk in listed for _, size in disk), 0)
        disks = [{rank for rank, of in disk if of == size} for disk in listed]
        if not size:
            return self._warn_of_loss("any rank")
        if lost := sorted(set(range(size)).difference(*disks)):
            self._warn_of_loss(f"rank {', '.join(map(str, lost))} of {size}")

        files = [self._read(self._path(rank, size, mark)) for rank in _deal(disks)[sync.rank]]
        states = [file["sync"] for file in files]
        # A rank with no file must still count its steps and set its rate as the others do.
        common = self._gather(states[0] | {"tensors": {}, "merges": []} if states else None)
        sync.load_state_dict(states or [next(filter(None, common))])
        if states and states[0]["rank"] == sync.rank:
            for optimizer, moments in zip(self._optimizers, files[0]["moments"], strict=False):
                optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
            buffers = self._buffers()
            for name, value in files[0]["buffers"].items():
                if name in buffers and buffers[name].shape == value.shape:
                    buffers[name].data.copy_(value)

    def _mark(self) -> str:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        with self._sync.shared():
            return f"{checksum(p for group in groups for p in group['params']):08x}"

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

    def _path(self, rank: int, size: int, mark: str) -> str:
        return f"{self._folder}/rank-{rank}-of-{size}-{mark}.pt"

    def _list(self) -> list[tuple[int, int, str]]:
        try:
            paths = self._disk.ls(self._folder, detail=False)
        except FileNotFoundError:
            return []
        matches = filter(None, (_NAME.fullmatch(path.rpartition("/")[2]) for path in paths))
        return sorted((int(m[1]), int(m[2]), m[3]) for m in matches)

    def _read(self, path: str) -> dict[str, Any]:
        try:
            with self._disk.open(path, "rb") as file:
                contents = torch.load(file, map_location="cpu", weights_only=True)
            found = contents["format"]
        except Exception as error:  # A damaged archive fails in many ways.
            raise InputError(
                f"{path} is damaged ({type(error).__name__}). Delete it to resume without the "
                "updates that this rank had not sent."
            ) from None
        if found != FORMAT:
            raise InputError(f"{path} has format {found}, and this release reads {FORMAT}")
        return contents

    def _gather(self, value: Any) -> list[Any]:
        return [value] if self._sync.group is None else self._sync.group.gather(value)

    def _warn_of_loss(self, whose: str) -> None:
        warnings.warn(
            f"{self._folder} has no file of {whose} for these weights. Training goes on without "
            "the updates that were waiting to be sent from there.",
            stacklevel=3,
        )


def _deal(disks: Sequence[set[int]]) -> list[list[int]]:
    """For each rank, the saved ranks that it takes on: first its own, and each of them once."""
    takers = [[rank] if rank in disk else [] for rank, disk in enumerate(disks)]
    for saved in sorted(set().union(*disks)):
        able = [rank for rank, disk in enumerate(disks) if saved in disk]
        if saved not in able:
            takers[min(able, key=lambda rank: len(takers[rank]))].append(saved)
    return takers
