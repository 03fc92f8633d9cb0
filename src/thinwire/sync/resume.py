"""Chooses among the files that ranks saved, wherever they lie, and deals them to today's ranks."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from thinwire.errors import InputError
from thinwire.sync import archive, serialization
from thinwire.sync.base import Sync

FORMAT = 2
"""Of checkpoints and of the frameworks' rank files. Every earlier one is read too."""
KEPT = 3  # Ranks are at most one checkpoint apart, so all of them have one of these.

type Contents = dict[str, Any]


class Mark(NamedTuple):
    """Names a checkpoint: the files that the ranks of one run saved at one step."""

    steps: int
    run: str
    world_size: int


class File(NamedTuple):
    """One rank's part of a checkpoint. `remote` opens it, if `path` is not on this machine."""

    mark: Mark
    rank: int
    path: str
    remote: AbstractContextManager[IO[bytes]] | None = None


class Choice(NamedTuple):
    """The checkpoint that all ranks go on from."""

    mark: Mark
    takers: list[list[int]]
    """For each rank, the saved ranks whose files it has read."""
    files: list[Contents]
    """Those that this rank has read. Its own comes first."""


class NoneReadable(InputError):
    """There are files, and all are damaged."""


def choose(
    files: Sequence[File], rank: int, gather: Callable[[Any], list[Any]], reader: archive.Reader
) -> Choice | None:
    """Read the newest whole checkpoint, given the files on this rank's disk. All ranks call it."""
    sound = {(file.mark, file.rank): file for file in files}
    damaged: set[str] = set()
    while any(listed := gather(list(sound))):
        disks = [{(Mark(*mark), saved) for mark, saved in disk} for disk in listed]
        mark = _newest(set().union(*disks))
        takers = _deal(mark, disks)
        read, faults = [], []
        for saved in takers[rank]:
            try:
                read.append(_read(sound[mark, saved], reader))
            except archive.Damaged as error:
                faults.append(f"{sound.pop((mark, saved)).path} is damaged: {error}")
        if not (all_faults := {fault for each in gather(faults) for fault in each}):
            for fault in sorted(damaged):
                warnings.warn(f"{fault}. It is passed over.", stacklevel=3)
            return Choice(mark, takers, read)
        damaged |= all_faults
    if damaged:
        raise NoneReadable(f"no checkpoint can be read: {min(damaged)}")
    return None


def warn_of_lost_ranks(choice: Choice, folder: object) -> None:
    size = choice.mark.world_size
    if lost := sorted(set(range(size)).difference(*choice.takers)):
        warnings.warn(
            f"{folder} has no file of rank {', '.join(map(str, lost))} of {size}. Training goes on "
            "without the updates that were waiting to be sent from there.",
            stacklevel=3,
        )


def complete(
    sync: Sync,
    choice: Choice,
    reader: archive.Reader,
    common: Callable[[Contents], Contents] = lambda _: {},
) -> tuple[Contents, Any]:
    """The contents to go on from, and what to give to `sync.load_state_dict`.

    A rank that has no file is sent the shared weights, and the `common` part of another's file.
    """
    files, takers = choice.files, choice.takers
    if not all(takers):
        assert sync.group is not None
        chain = [next(rank for rank, taken in enumerate(takers) if taken)]
        chain += [rank for rank, taken in enumerate(takers) if not taken]
        given = None
        if sync.rank == chain[0]:
            given = common(files[0]) | {"sync": _without_residuals(files[0]["sync"])}
        held = [] if files else sync.model.state_dict().values()
        dense = (t for t in held if isinstance(t, torch.Tensor) and t.layout == torch.strided)
        received = serialization.pass_along(sync.group, chain, given, dense, reader)
        if not files:
            return received, received["sync"]
    return files[0], [file["sync"] for file in files]


def gather_of(sync: Sync) -> Callable[[Any], list[Any]]:
    return (lambda value: [value]) if sync.group is None else sync.group.gather


def _read(file: File, reader: archive.Reader) -> Contents:
    opened: Any = file.remote or nullcontext(Path(file.path))
    try:
        with opened as source:
            archive.check(source)
            contents = reader.read(source)
        found = contents["format"]
    except MemoryError, archive.Damaged:
        raise
    except Exception as error:  # A damaged archive fails in many ways.
        raise archive.Damaged(f"{type(error).__name__}: {error}".splitlines()[0]) from None
    if found not in range(1, FORMAT + 1):
        raise InputError(
            f"{file.path} has format {found}, and this release reads up to {FORMAT}: "
            "upgrade thinwire"
        )
    return contents


def _without_residuals(state: Contents) -> Contents:
    """A state that is no rank's own."""
    tensors = {
        name: {key: value for key, value in entry.items() if key not in ("residual", "lead")}
        for name, entry in state["tensors"].items()
    }
    return state | {"rank": -1, "tensors": tensors, "merges": []}


def _newest(files: set[tuple[Mark, int]]) -> Mark:
    """Of the recent checkpoints, the newest among those that lack the least.

    An older one is a leftover on a machine that was away, and would set the run far back.
    """
    present: dict[Mark, int] = {}
    for mark, _ in files:
        present[mark] = present.get(mark, 0) + 1
    recent = sorted({mark.steps for mark in present})[-KEPT:]
    candidates = (mark for mark in present if mark.steps in recent)
    return max(candidates, key=lambda mark: (present[mark] - mark.world_size, mark))


def _deal(mark: Mark, disks: Sequence[set[tuple[Mark, int]]]) -> list[list[int]]:
    """For each rank, the saved ranks whose files it loads: its own if it can, and a fair share."""
    takers = [[rank] if (mark, rank) in disk else [] for rank, disk in enumerate(disks)]
    for saved in range(mark.world_size):
        able = [rank for rank, disk in enumerate(disks) if (mark, saved) in disk]
        if able and saved not in able:
            takers[min(able, key=lambda rank: len(takers[rank]))].append(saved)
    return takers
