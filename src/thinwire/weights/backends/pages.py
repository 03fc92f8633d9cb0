"""Lays tensors out in rows, and rows in pages, so that one operation covers many tensors.

Each tensor begins a row, and zeros fill its last. What is the same for a whole tensor is then a
column that broadcasts, and a sum over a tensor is a sum of rows.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from thinwire.compress.entries import Blocks, starts_of


@dataclass
class Page:
    """Some rows. `slots` are where the `pieces` of the model's tensors lie in the scratch page."""

    rows: slice
    scratch: torch.Tensor
    padded: bool
    slots: list[torch.Tensor]
    pieces: list[torch.Tensor]

    def load(self) -> torch.Tensor:
        """The weights of these rows, in the scratch page, which all pages share."""
        if self.padded:
            self.scratch.zero_()
        torch.foreach.copy_(self.slots, self.pieces)
        return self.scratch


class Pages:
    """The layout of tensors of one type on one device, in pages of about `size` elements."""

    def __init__(self, weights: Sequence[torch.Tensor], size: int) -> None:
        self.sizes = sizes = np.array([w.numel() for w in weights], np.int64)
        self.width = 1024
        while self.width > 16 and (-sizes % self.width).sum() > sizes.sum() / 128:
            self.width //= 2
        self.first_rows = starts_of(-(-sizes // self.width))
        self.starts = self.first_rows * self.width
        self.owners = np.repeat(np.arange(len(sizes)), np.diff(self.first_rows))
        """The tensor of each row."""
        self.height = max(min(-(-size // self.width), len(self.owners)), 1)
        self.pages: list[Page] = []
        self._homes: list[list[tuple[Page, int, int, int]]] = [[] for _ in weights]
        scratch = weights[0].new_zeros(self.height, self.width)
        padded = Blocks.whole(np.diff(self.starts)).batches(self.height * self.width)
        for number, (blocks, span) in enumerate(padded):
            rows = slice(number * self.height, min((number + 1) * self.height, len(self.owners)))
            ends = np.minimum(blocks.hi, sizes[blocks.tensor])
            gaps = bool((ends < blocks.hi).any())
            page = Page(rows, scratch[: rows.stop - rows.start], gaps, [], [])
            for t, lo, hi in np.column_stack([blocks.tensor, blocks.lo, ends]).tolist():
                self._homes[t].append((page, len(page.pieces), lo, hi))
                at = self.starts[t] + lo - span.start
                for piece in pieces_of(weights[t], lo, hi):
                    page.pieces.append(piece)
                    page.slots.append(scratch.view(-1)[at : at + piece.numel()].view(piece.shape))
                    at += piece.numel()
            self.pages.append(page)

    def rebind(self, t: int, weight: torch.Tensor) -> None:
        for page, at, lo, hi in self._homes[t]:
            pieces = list(pieces_of(weight, lo, hi))
            page.pieces[at : at + len(pieces)] = pieces

    def holding(self, wanted: np.ndarray) -> list[Page]:
        """The pages with a part of any tensor that the mask selects."""
        return [page for page in self.pages if wanted[self.owners[page.rows]].any()]

    def overlaps(self, blocks: Blocks) -> Iterator[tuple[Page, list[tuple[slice, slice]]]]:
        """The pages that blocks touch, and where each stretch lies there and in a dense message."""
        lo, hi = (self.starts[blocks.tensor] + end for end in (blocks.lo, blocks.hi))
        shift = starts_of(hi - lo)[:-1] - lo
        for page in self.pages:
            first, end = page.rows.start * self.width, page.rows.stop * self.width
            cuts = np.column_stack([lo.clip(first, end), hi.clip(first, end), shift])
            stretches = [
                (slice(a - first, b - first), slice(a + by, b + by))
                for a, b, by in cuts[cuts[:, 0] < cuts[:, 1]].tolist()
            ]
            if stretches:
                yield page, stretches


def pieces_of(tensor: torch.Tensor, lo: int, hi: int) -> Iterator[torch.Tensor]:
    """Views that hold elements `lo` to `hi` in logical order, whatever the strides."""
    if lo == hi:
        return
    if tensor.is_contiguous():
        yield tensor.view(-1)[lo:hi]
        return
    width = math.prod(tensor.shape[1:])
    first, end = -(-lo // width), hi // width
    if first > end:
        yield from pieces_of(tensor[end], lo % width, hi % width)
        return
    if lo % width:
        yield from pieces_of(tensor[first - 1], lo % width, width)
    if first < end:
        yield tensor[first:end]
    if hi % width:
        yield from pieces_of(tensor[end], 0, hi % width)
