"""Takes on tensors that some rank has begun to train."""

from functools import partial

import torch

from thinwire.errors import ThinwireError
from thinwire.rounds.broadcast import broadcast
from thinwire.rounds.config import Config
from thinwire.rounds.notes import NOTHING, Note, Notes
from thinwire.sync.member import Member
from thinwire.sync.registry import Registry
from thinwire.weights.pieces import checksum, storage_of


def announcement(registry: Registry) -> Note:
    new = [(name, storage_of(old).numel(), _mark(old)) for name, old in registry.before.items()]
    return Note(new=new) if new else NOTHING


def all_announced(config: Config, notes: Notes) -> bool:
    """If so, all that train are waiting inside this step, where a collective cannot deadlock."""
    return all(notes.get(rank, NOTHING).new for rank in config.members)


@torch.inference_mode(False)
def grow(member: Member, registry: Registry, config: Config, notes: Notes) -> None:
    """Add the tensors that `config` has beyond the known ones. Every rank calls it."""
    replica, rank, named = member.rounds.replica, member.group.node, registry.named()
    known = len(registry.parameters)
    names = [name for name, _ in config.tensors[known:]]
    if absent := [name for name in names if name not in named]:
        raise ThinwireError(f"another rank trains {absent[0]}, which rank {rank} lacks")
    new, before = {name: named[name] for name in names}, registry.before
    marks = {(name, mark) for note in notes.values() for name, _, mark in note.new or ()}
    together = all_announced(config, notes)
    for name, mark in marks if not together else ():
        if _mark(before.get(name, new[name])) != mark:
            raise ThinwireError(
                f"another rank has begun to train {name}, and rank {rank} has other values for it. "
                "Give it the same values on all ranks, or begin to train it on all at one step."
            )
    member.own(new)
    registry.add(new, lambda: replica.extend(new, before) if len(replica.names) == known else None)
    if together and (len(marks) > len(names) or len(config.members) < member.group.size):
        replica.align(range(known, len(replica.names)), partial(broadcast, member.group))
    member.rounds.check_at = 0


def _mark(tensor: torch.Tensor) -> int:
    """The same for equal values in any type, as x is."""
    real = storage_of(tensor)
    return checksum([real], torch.promote_types(real.dtype, torch.float32))
