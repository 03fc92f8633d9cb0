"""Writes that all ranks are likely to have made alike, such as a load.

Sent as updates, they would take thousands of rounds to arrive. So each rank takes them as its
shared weights at once, and says so. If the others have not done the same, it takes them back.
"""

from collections.abc import Collection

import numpy as np

from thinwire.errors import ThinwireError
from thinwire.rounds.config import Config
from thinwire.rounds.notes import NOTHING, Note, Notes
from thinwire.rounds.round import Rounds
from thinwire.weights.pieces import checksum
from thinwire.weights.replica import Clears

_HABIT = 20  # Steps. Claims that come this often are part of training, and keep the residual.
_SAMPLE, _FAR = 32, 0.5  # Loaded weights that differ by this share of their norm are unrelated.


class Claims:
    """Sorts the loop's writes, and settles those that were claimed."""

    def __init__(self, rounds: Rounds) -> None:
        self._rounds, self._loaded = rounds, False
        self.last_step = -_HABIT - 1

    def absorb(self, loaded: Collection[int]) -> bool:
        """Before a step: take in what the loop has written, and say if there was any."""
        rounds, replica = self._rounds, self._rounds.replica
        written, claimed = replica.written(), set()
        if not written:
            replica.absorb((), {})
            return False
        if rounds.pending is None:
            if any(t in loaded and not replica.edits[t] for t in written):
                claimed, self._loaded = set(loaded), True
            if not rounds.config.lossless:  # Else a write arrives whole with this very step.
                showing = replica.showing
                claimed |= {
                    t
                    for t in written
                    if showing[t] or (not replica.edits[t] and replica.compare(t).is_overwritten())
                }
        keep = rounds.metrics.steps - self.last_step <= _HABIT and not rounds.config.lossless
        if claimed:
            self.last_step = rounds.metrics.steps
        if len(claimed.intersection(loaded)) == len(replica.names) and not keep:
            rounds.exchange.merger.residuals.clear()
        clears = {t: Clears.ALL if t in loaded else Clears.WRITTEN for t in claimed}
        replica.absorb(
            sorted(claimed.union(written)),
            dict.fromkeys(claimed, Clears.NOTHING) if keep else clears,
        )
        return True

    def note(self) -> Note:
        replica = self._rounds.replica
        if not replica.claims:
            return NOTHING
        sample = replica.sample(range(len(replica.names)), _SAMPLE) if self._loaded else None
        return Note(
            claims=[(t, checksum([replica.shared(t)])) for t in sorted(replica.claims)],
            loaded=None if sample is None else [float(f"{value:.3g}") for value in sample],
        )

    def hear(self, config: Config, notes: Notes) -> None:
        replica = self._rounds.replica
        if not replica.claims and not any(note.claims for note in notes.values()):
            return
        ranks = [
            dict(notes.get(rank, NOTHING).claims or ()) for rank in range(self._rounds.mesh.workers)
        ]
        agreed = {t for t, mark in ranks[0].items() if all(own.get(t) == mark for own in ranks)}
        if any(own.keys() != agreed for own in ranks):
            _check_loads(config, notes)
        replica.settle(agreed)
        self._loaded = False


def _check_loads(config: Config, notes: Notes) -> None:
    """Ranks' own averages of a run may be mixed, but not a checkpoint with fresh weights."""
    samples = {rank: np.array(note.loaded) for rank, note in notes.items() if note.loaded}
    if not samples:
        return
    first = min(samples)
    for rank in config.members:
        note = notes.get(rank, NOTHING)
        far = rank in samples and np.linalg.norm(
            samples[rank] - samples[first]
        ) > _FAR * np.linalg.norm(samples[first])
        if far or not (note.claims or note.done):
            raise ThinwireError(
                f"rank {first} has loaded weights that rank {rank} has not. "
                "If you load a checkpoint, load the same on every rank."
            )
