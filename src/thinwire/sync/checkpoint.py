"""Atomic checkpoints, a file for each rank, that resume on any number of ranks and disks."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch

from thinwire.errors import InputError, ThinwireError
from thinwire.sync import serialization
from thinwire.sync.base import Sync

FORMAT = 1
KEPT = 3  # Ranks are at most one checkpoint apart, so all of them have one of these.
_NAME = re.compile(r"step-(\d+)-run-([0-9a-f]{8})-rank-(\d+)-of-(\d+)\.pt")


class _Mark(NamedTuple):
    """Names a checkpoint: the files that the ranks of one run saved at one step."""

    steps: int
    run: str
    world_size: int

    def file(self, folder: Path, rank: int) -> Path:
        return folder / f"step-{self.steps:09}-run-{self.run}-rank-{rank}-of-{self.world_size}.pt"


def save_checkpoint(folder: str | PathLike[str], sync: Sync, **parts: Any) -> Path:
    """Save the model, the sync's state, the random generator's, and each of `parts`.

    A part is anything with a `state_dict`, such as an optimizer, or else plain data. Every rank
    calls this after the same step. The file appears whole or not at all, and this rank's last
    three are kept.
    """
    folder, state = Path(folder), sync.state_dict()
    contents = {
        "format": FORMAT,
        "model": sync.model.state_dict(),
        "sync": state,
        "random": torch.get_rng_state(),
        "cuda_random": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "parts": {
            name: serialization.checked(
                part.state_dict() if hasattr(part, "state_dict") else part, name
            )
            for name, part in parts.items()
        },
    }
    mark = _Mark(state["steps"], sync.run, sync.world_size)
    path = mark.file(folder, sync.rank)
    save_atomically(contents, path, folder / f"rank-{sync.rank}.partial")
    found = [(m, rank) for m, rank in _files(folder) if m.steps <= mark.steps]
    recent = sorted({m.steps for m, _ in found})[-KEPT:]
    for old, rank in found:
        if old.steps < recent[0] and rank % sync.world_size == sync.rank:
            old.file(folder, rank).unlink(missing_ok=True)
    return path


def save_atomically(contents: Any, path: Path, partial: Path) -> None:
    """`torch.save`, through the file `partial`, so that no power cut can leave half a file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # The latter is how torch's writer fails.
        with suppress(OSError):
            partial.unlink()
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise ThinwireError(f"cannot save {path}: {cause}. Earlier files are intact.") from None


def load_checkpoint(folder: str | PathLike[str], sync: Sync, **parts: Any) -> dict[str, Any] | None:
    """Resume from the newest checkpoint that all ranks saved; None if there is none.

    Every rank calls this, after `attach`. Each of `parts` is given its saved state, and the
    other saved parts are returned, with `"steps"`. The residuals of all saved ranks are kept,
    and a rank that has no file gets the rest from one that has.
    """
    folder = Path(folder)
    unreadable: list[str] = []
    files = _files(folder)
    while True:
        disks = [{(_Mark(*m), rank) for m, rank in disk} for disk in _gather(sync, files)]
        if not any(disks):
            if any(damaged := _gather(sync, unreadable)):
                raise InputError(f"no checkpoint can be read: {next(filter(None, damaged))[0]}")
            return None
        mark = _choose(set().union(*disks))
        takers = _deal(mark, disks)
        loaded = []
        for rank in takers[sync.rank]:
            try:
                loaded.append(_read(mark.file(folder, rank)))
            except _Unreadable as error:
                unreadable.append(str(error))
                files.remove((mark, rank))
        if all(_gather(sync, len(loaded) == len(takers[sync.rank]))):
            break

    own = loaded[0] if loaded else None
    if not all(takers):
        assert sync.group is not None
        chain = [next(r for r, taken in enumerate(takers) if taken)]
        chain += [rank for rank, taken in enumerate(takers) if not taken]
        common = own and {
            "model": serialization.checked(own["model"], "the model")
            if sync.rank == chain[0]
            else None,
            "sync": own["sync"] | {"tensors": {}, "merges": []},
            "parts": own["parts"],
        }
        received = serialization.pass_along(sync.group, chain, common)
        own = own or received
    assert own is not None
    if absent := [name for name in parts if name not in own["parts"]]:
        raise InputError(f"the checkpoint in {folder} has no part named {absent[0]!r}")
    try:
        sync.model.load_state_dict(own["model"])
    except RuntimeError as error:
        raise InputError(f"the checkpoint in {folder} is of another model: {error}") from None
    sync.load_state_dict([each["sync"] for each in loaded or [own]])
    for name, part in parts.items():
        part.load_state_dict(own["parts"][name])
    if loaded:
        torch.set_rng_state(own["random"])
        if own["cuda_random"] is not None and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(own["cuda_random"])
    return {name: v for name, v in own["parts"].items() if name not in parts} | {
        "steps": mark.steps
    }


class _Unreadable(Exception):
    pass


def _read(path: Path) -> dict[str, Any]:
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
        found = contents["format"]
    except Exception as error:  # A damaged archive fails in many ways.
        raise _Unreadable(f"{path} is damaged ({type(error).__name__})") from None
    if found != FORMAT:
        raise InputError(f"{path} has format {found}, and this release reads {FORMAT}")
    return contents


def _files(folder: Path) -> list[tuple[_Mark, int]]:
    matches = filter(None, (_NAME.fullmatch(path.name) for path in folder.glob("step-*.pt")))
    return [(_Mark(int(m[1]), m[2], int(m[4])), int(m[3])) for m in matches]


def _gather(sync: Sync, value: Any) -> list[Any]:
    return [value] if sync.group is None else sync.group.gather(value)


def _choose(files: set[tuple[_Mark, int]]) -> _Mark:
    """The newest checkpoint, unless the one before it has the files of ranks that it lacks."""
    ranks: dict[_Mark, set[int]] = {}
    for mark, rank in files:
        ranks.setdefault(mark, set()).add(rank)
    marks = sorted(ranks, key=lambda m: (m.steps, len(ranks[m]) / m.world_size, m), reverse=True)
    newest = marks[0]
    if len(ranks[newest]) < newest.world_size:
        for before in marks[1:2]:
            if len(ranks[before]) == before.world_size or ranks[before] > ranks[newest]:
                return before
    return newest


def _deal(mark: _Mark, disks: Sequence[set[tuple[_Mark, int]]]) -> list[list[int]]:
    """For each rank, the saved ranks whose files it loads: its own if it can, and a fair share."""
    takers = [[rank] if (mark, rank) in disk else [] for rank, disk in enumerate(disks)]
    for saved in range(mark.world_size):
        able = [rank for rank, disk in enumerate(disks) if (mark, saved) in disk]
        if able and saved not in able:
            takers[min(able, key=lambda rank: len(takers[rank]))].append(saved)
    return takers
