"""Adds up the ranks' tokens for each step while the forward pass runs.

The Trainer would wait for its process group before each pass: a round trip that nothing hides, and
a hang if a rank has fallen silent.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from thinwire.net.collective import Group
from thinwire.net.message import Key, Kind

_CHANNEL = 3
_COUNT = struct.Struct("<d")


class Tokens:
    def __init__(self, group: Group, weights: Sequence[float]) -> None:
        self._group, self._steps = group, 0
        # The Trainer multiplies the loss by the number of ranks to undo DDP's mean. Ours is
        # weighted, which this factor undoes too.
        self._scale = weights[group.node] * len(weights) / sum(weights)
        self._wait: Callable[[], object] = lambda: None

    def total(self, count: torch.Tensor) -> torch.Tensor:
        """What the loss is to be divided by, given this rank's count. Its first use waits."""
        self._wait()  # If the last was never used, its messages are still to be taken.
        self._steps += 1
        mesh, own, step = self._group.mesh, float(count), self._steps
        others = [rank for rank in range(self._group.size) if rank != mesh.node]
        for rank in others:
            mesh.send(rank, Key(Kind.CONTROL, mesh.node, step, _CHANNEL), _COUNT.pack(own))

        @cache
        def wait() -> torch.Tensor:
            messages = mesh.mailbox.take([Key(Kind.CONTROL, r, step, _CHANNEL) for r in others])
            tokens = own + sum(_COUNT.unpack(message.payload)[0] for message in messages)
            return torch.tensor(tokens * self._scale, device=count.device)

        pending = torch.full((), torch.nan, device=count.device).as_subclass(Pending)
        pending.wait = self._wait = wait
        return pending


class Pending(torch.Tensor):
    """Stands in for the tensor that `wait` returns."""

    wait: Callable[[], torch.Tensor]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        named = {name: _arrived(value) for name, value in (kwargs or {}).items()}
        return func(*map(_arrived, args), **named)

    # These two are no operations, so PyTorch does not pass them on.

    def tolist(self) -> Any:
        return self.wait().tolist()

    def __format__(self, form: str) -> str:
        return format(self.wait(), form)


def _arrived(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_arrived, value))
    return value.wait() if isinstance(value, Pending) else value
