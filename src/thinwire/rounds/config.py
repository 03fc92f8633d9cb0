"""What the ranks have agreed for the coming round: the ratio, the order, and so the program."""

from collections.abc import Sequence

import numpy as np

from thinwire.rounds.routes import Routes
from thinwire.rounds.transfers import Chunk, Program, cut_chunks, merge_program, multicast_program

LOSSLESS_BELOW = 1.05  # Lossless is within 5% of any ratio under this.


class Agenda:
    """Changes only through notes that all ranks have read, or at points that all reach."""

    def __init__(self, routes: Routes, ratio: float, reason: str, sync_every: int) -> None:
        self.routes, self.ratio, self.reason, self._sync_every = routes, ratio, reason, sync_every
        self.sizes = np.zeros(0, np.int64)
        self.groups: list[list[int]] = []
        self._chunks: list[Chunk] = []
        self._program: Program | None = None
        self._version = 0

    @property
    def round_ratio(self) -> float:
        """The dense size over the size of one round's message."""
        return max(self.ratio / self._sync_every, 1.0)

    @property
    def lossless(self) -> bool:
        return self.round_ratio < LOSSLESS_BELOW

    @property
    def pattern(self) -> str:
        return "merge" if self.lossless and self.routes.merge else self.routes.pattern

    def extend(self, sizes: np.ndarray) -> None:
        """Take on the tensors that `sizes` has beyond the known ones, as a last group."""
        self._chunks += cut_chunks(self.routes, int(self.sizes.sum()), int(sizes.sum()))
        self.groups.append(list(range(len(self.sizes), len(sizes))))
        self.sizes, self._program = sizes, None

    def reorder(self, groups: Sequence[Sequence[int]]) -> None:
        self.groups, self._program = [list(group) for group in groups], None

    def set_ratio(self, ratio: float, reason: str) -> None:
        self.ratio, self.reason, self._program = ratio, reason, None

    @property
    def program(self) -> Program:
        if self._program is None:
            self._version += 1
            if self.pattern == "multicast":
                self._program = multicast_program(self._version, self.sizes, self.groups)
            else:
                self._program = merge_program(self._version, self.sizes.tolist(), self._in_order())
        return self._program

    def _in_order(self) -> list[Chunk]:
        """The chunks, by how soon each is needed."""
        turn = np.argsort([t for group in self.groups for t in group])
        ends = np.cumsum(self.sizes)

        def soonest(chunk: Chunk) -> int:
            first, last = np.searchsorted(ends, [chunk[1], chunk[2] - 1], "right")
            return int(turn[first : last + 1].min())

        return sorted(self._chunks, key=soonest)
