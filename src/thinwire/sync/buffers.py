"""Keeps buffers that change, such as a codebook or a mask, equal to the leader's, as DDP does.

A mean of them would mean nothing. The statistics of normalisation layers are no part of this: they
stay each rank's own until the run ends.
"""

import base64
import math
from collections.abc import Iterator, Mapping
from compression import zstd
from typing import Any

import torch
from torch import nn

from thinwire.hooks.backward import version
from thinwire.hooks.gate import unseen
from thinwire.hooks.modules import buffer_tables, buffers_of
from thinwire.weights.pieces import checksum, from_raw, raw

_SHARE = 1 / 4  # Of a round's bytes, at most.
_LOAN_ROUNDS, _LEAST_LOAN = 256, 16_384  # A buffer is sent before it is paid for, up to this size.
_SMALL = 65_536  # Bytes. A write through `.data` shows only in a checksum, and this one is cheap.
_EVERY = 64  # Steps between looks at all buffers.


class Buffers:
    """Every rank watches its own, so that any of them can take over as the leader."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._looks = model, 0
        self._marks: dict[str, tuple[int, int, int]] = {}  # Its id, version and checksum.
        self._learned: set[str] = set()
        self._changed: dict[str, None] = {}  # Since it was last sent, the oldest first.
        self._credit = 0.0  # Bytes.
        self._find()
        self._mark_all()

    def _find(self) -> None:
        self._places, self._tables = (
            buffers_of(self._model, statistics=False),
            buffer_tables(self._model),
        )
        self._count = sum(map(len, self._tables))

    def _mark_all(self) -> None:
        self._marks = {name: _mark(buffer) for name, buffer in self._present()}

    def _present(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, (table, key) in self._places.items():
            if (buffer := table.get(key)) is not None:
                yield name, buffer

    def learned(self) -> list[torch.Tensor]:
        """Those that the next round may overwrite."""
        return [buffer for name, buffer in self._present() if name in self._learned]

    def look(self) -> None:
        """Notice the changes of the last step."""
        self._looks += 1
        thorough = self._looks % _EVERY == 0 or self._looks.bit_count() == 1
        if thorough or self._count != sum(map(len, self._tables)):
            self._find()
        for name, buffer in self._present():
            old, data = self._marks.get(name, (0, 0, -1)), unseen(torch.Tensor.detach, buffer)
            cheap = data.is_cpu and data.nbytes <= _SMALL
            if thorough or cheap or name in self._learned or old[:2] != (id(buffer), version(data)):
                self._marks[name] = mark = _mark(buffer)
                if mark[2] != old[2]:
                    self._learned.add(name)
                    self._changed[name] = None

    def offer(self, budget: float, ratio: float) -> tuple[dict[str, str] | None, float]:
        """The leader's buffers for a round of `budget` bytes, and how much of that they take."""
        if not self._changed and self._credit >= 0:
            return None, 0.0
        buffers = {
            name: unseen(torch.Tensor.detach, b)
            for name, b in self._present()
            if name in self._changed
        }
        wanted = sum(buffer.nbytes for buffer in buffers.values())
        allowance = max(_SHARE * budget, wanted / ratio) if math.isfinite(budget) else math.inf
        paid = min(allowance, max(wanted - self._credit, 0.0))
        self._credit += paid
        loan = max(_LOAN_ROUNDS * allowance, _LEAST_LOAN) if self._credit >= 0 else -math.inf
        sent = {}
        for name in list(self._changed):
            if name in buffers and buffers[name].nbytes > self._credit + loan:
                break
            if name in buffers:
                sent[name] = _encode(buffers[name])
                self._credit -= len(sent[name]) + len(name)
            del self._changed[name]
        return sent or None, min(paid, _SHARE * budget)

    def take(self, sent: Mapping[str, str]) -> None:
        """Overwrite with the leader's. One that this rank lacks, or sizes otherwise, is its own."""
        if not sent.keys() <= self._places.keys():
            self._find()
        for name, buffer in self._present():
            if name in sent:
                kind, _, text = sent[name].partition(" ")
                dtype, target = getattr(torch, kind), unseen(torch.Tensor.detach, buffer).data
                data = zstd.decompress(base64.b64decode(text))
                if len(data) == target.numel() * dtype.itemsize:
                    target.copy_(from_raw(data, target.shape, dtype))
                    self._marks[name] = _mark(buffer)

    def state_dict(self) -> dict[str, Any]:
        return {
            "learned": sorted(self._learned),
            "changed": list(self._changed),
            "credit": self._credit,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._find()
        self._mark_all()
        self._learned, self._changed = (
            set(state.get("learned", ())),
            dict.fromkeys(state.get("changed", ())),
        )
        self._credit = state.get("credit", 0.0)


def _mark(buffer: torch.Tensor) -> tuple[int, int, int]:
    data = unseen(torch.Tensor.detach, buffer)
    return id(buffer), version(data), checksum([data])


def _encode(buffer: torch.Tensor) -> str:
    packed = base64.b64encode(zstd.compress(raw(buffer).data, level=1)).decode()
    return f"{str(buffer.dtype).removeprefix('torch.')} {packed}"
