"""All that the members of a run must agree on."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from thinwire.compress.budget import budget_bytes, dense_bytes, is_lossless
from thinwire.rounds.notes import NOTHING, Notes
from thinwire.rounds.routes import Routes
from thinwire.rounds.transfers import Chunk, TransferPlan, cut_chunks, merge_plan, multicast_plan

type Groups = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, kw_only=True)
class Config:
    """In force from `first_round`. Each change is a new one, which `after` works out from a
    round's notes. All members read the same notes, and so change alike at the same round."""

    epoch: int = 0
    first_round: int = 0
    members: tuple[int, ...]
    """The ranks that are still training. The others only relay and apply."""
    shares: tuple[float, ...]
    """Each node's part in the mean. They sum to 1."""
    tensors: tuple[tuple[str, int], ...] = ()
    """The name and size of each."""
    routes: Routes
    ratio: float
    reason: str
    sync_every: int = 1
    late: bool = False
    groups: Groups = ()
    """The tensors, in the order in which they are needed, a group for each multicast."""
    chunks: tuple[Chunk, ...] = ()

    @property
    def leader(self) -> int:
        """Whose proposals count."""
        return min(self.members, default=0)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.array([size for _, size in self.tensors], np.int64)

    @cached_property
    def dense_bytes(self) -> int:
        return dense_bytes(int(self.sizes.sum()))

    @property
    def round_ratio(self) -> float:
        """The dense size over the size of one round's message."""
        return max(self.ratio / self.sync_every, 1.0)

    @cached_property
    def message_bytes(self) -> float:
        return budget_bytes(int(self.sizes.sum()), self.round_ratio)

    @property
    def lossless(self) -> bool:
        return is_lossless(self.round_ratio)

    @property
    def pattern(self) -> str:
        return "merge" if self.lossless and self.routes.merge else self.routes.pattern

    @cached_property
    def plan(self) -> TransferPlan:
        if self.pattern == "multicast":
            return multicast_plan(self.sizes, self.groups)
        turn = np.argsort([t for group in self.groups for t in group])
        ends = np.cumsum(self.sizes)

        def soonest(chunk: Chunk) -> int:
            first, last = np.searchsorted(ends, [chunk[1], chunk[2] - 1], "right")
            return int(turn[first : last + 1].min())

        return merge_plan(self.sizes.tolist(), sorted(self.chunks, key=soonest))

    def extended(self, tensors: list[tuple[str, int]]) -> Config:
        """With more tensors, as a last group."""
        known, end = len(self.tensors), int(self.sizes.sum())
        more = cut_chunks(self.routes, end, end + sum(size for _, size in tensors))
        return copy.replace(
            self,
            tensors=(*self.tensors, *tensors),
            groups=(*self.groups, tuple(range(known, known + len(tensors)))),
            chunks=(*self.chunks, *more),
        )

    def after(self, number: int, notes: Notes) -> Config:
        """The config that follows round `number`, which had these notes."""
        proposal = notes.get(self.leader, NOTHING)
        changes: dict[str, Any] = {}
        if proposal.ratio is not None:
            changes["ratio"], changes["reason"] = proposal.ratio
        if proposal.late is not None:
            changes["late"] = proposal.late
        if proposal.order is not None:
            changes["groups"] = tuple(
                tuple(t for ends in group for t in range(*ends)) for group in proposal.order
            )
        if done := {rank for rank, note in notes.items() if note.done}:
            changes["members"] = tuple(rank for rank in self.members if rank not in done)
        new = {name: size for note in notes.values() for name, size, _ in note.new or ()}
        if not changes and not new:
            return self
        config = copy.replace(self, epoch=self.epoch + 1, first_round=number + 1, **changes)
        return config.extended(sorted(new.items())) if new else config

    def changes_from(self, old: Config) -> list[str]:
        """In words, for the log."""
        changes = [f"rank {rank} has finished" for rank in old.members if rank not in self.members]
        if self.members and self.leader != old.leader:
            changes.append(f"rank {self.leader} leads")
        if new := self.tensors[len(old.tensors) :]:
            changes.append(f"{len(new)} more tensors are trained, from {new[0][0]} on")
        if (self.ratio, self.reason) != (old.ratio, old.reason):
            changes.append(f"the ratio is {self.ratio:g}: {self.reason}")
        if self.late != old.late:
            how = (
                "a step late, as a forward pass cannot"
                if self.late
                else "on time, as a forward pass can"
            )
            changes.append(f"rounds are applied {how} hide them")
        if self.groups[: len(old.groups)] != old.groups:
            changes.append(f"a round has {len(self.plan.transfers)} transfers, in the order of use")
        return changes
