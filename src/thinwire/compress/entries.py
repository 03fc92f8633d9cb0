"""The two ways to name some of a model's weights: by range, and one by one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from thinwire.errors import InputError

MAX_TENSOR_SIZE = 2**31 - 1  # Positions are 32-bit.


@dataclass(frozen=True)
class Blocks:
    """Coding blocks: block b is elements `lo[b]` to `hi[b]` of `tensor[b]`, in logical order."""

    tensor: np.ndarray
    lo: np.ndarray
    hi: np.ndarray

    @classmethod
    def whole(cls, sizes: Sequence[int] | np.ndarray) -> Blocks:
        """One block for each tensor."""
        hi = np.array(sizes, np.int64)
        if hi.max(initial=0) > MAX_TENSOR_SIZE:
            raise InputError(
                f"a tensor has {hi.max():,} elements; the limit is {MAX_TENSOR_SIZE:,}"
            )
        return cls(np.arange(len(hi)), np.zeros_like(hi), hi)

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, which: np.ndarray) -> Blocks:
        return Blocks(self.tensor[which], self.lo[which], self.hi[which])

    def batches(self, most: int) -> Iterator[tuple[Blocks, slice]]:
        """These blocks, cut after every `most` elements, and where each batch lies among all."""
        starts = starts_of(self.hi - self.lo)
        for at in range(0, self.size, most):
            lo, hi = (
                np.clip(self.lo + end - starts[:-1], self.lo, self.hi) for end in (at, at + most)
            )
            yield Blocks(self.tensor, lo, hi)[lo < hi], slice(at, at + most)

    @cached_property
    def size(self) -> int:
        """The number of elements in all blocks."""
        return int((self.hi - self.lo).sum())


@dataclass(frozen=True)
class Entries:
    """Chosen elements, in runs.

    Run r lies in `tensor[r]` and is `index[start[r]:start[r + 1]]`, ascending, with `value`
    beside it. Runs come in tensor order, and those of one tensor share no element.
    """

    tensor: np.ndarray  # int64
    start: np.ndarray  # int64
    index: np.ndarray  # int32
    value: np.ndarray  # float32

    @property
    def counts(self) -> np.ndarray:
        """The length of each run."""
        return np.diff(self.start)

    def __getitem__(self, runs: np.ndarray) -> Entries:
        """The runs that a mask selects."""
        kept = np.repeat(runs, self.counts)
        start = starts_of(self.counts[runs])
        return Entries(self.tensor[runs], start, self.index[kept], self.value[kept])

    def positions(self, starts: np.ndarray) -> np.ndarray:
        """Indices into a flat array in which tensor t begins at `starts[t]`."""
        return np.repeat(starts[self.tensor], self.counts) + self.index


Update = Entries | np.ndarray
"""What a message decodes to: some entries, or every element of its blocks."""


def starts_of(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    """Where each of several runs begins when they lie end to end, and then where the last ends."""
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)
