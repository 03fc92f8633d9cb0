"""The handle that `attach` and `register` return. By itself, it is that of a lone process."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import Any

import torch
from torch import nn

from thinwire.net.collective import Group
from thinwire.rounds.metrics import Metrics
from thinwire.sync import state as saved
from thinwire.weights.replica import storage_of


class Sync:
    """Keeps one model in step with the other ranks' copies of it."""

    rank: int = 0
    world_size: int = 1
    finished: bool = False
    group: Group | None = None

    def __init__(self, model: nn.Module, metrics: Metrics) -> None:
        self.model, self._metrics = model, metrics
        self.run = secrets.token_hex(4)
        """The same on all ranks, and new with each start."""

    def finish(self) -> None:
        """Deliver what is left, make all ranks bit-identical, and remove the hooks.

        Every rank calls it. One that gets here early goes on relaying until all have.
        """
        self.finished = True

    def skip(self) -> None:
        """Say that this rank takes no optimizer step this time, while others may."""
        self._metrics.steps += 1

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Inside, the model holds the weights that all ranks share. One rank may do this alone."""
        yield

    def stats(self, detail: bool = True) -> dict[str, Any]:
        """What this rank has measured. Without `detail`, only the totals, which is quicker."""
        totals = self._metrics.summary() | {"bytes_sent": 0, "bytes_received": 0}
        return totals | ({"layers": {}, "schedule": []} if detail else {})

    def state_dict(self) -> saved.State:
        """This rank's part of a checkpoint, beside the model's and the optimizer's."""
        return saved.empty(self.rank, self.world_size, 1.0, self._metrics.steps)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on from a saved state, after loading the model's.

        Residuals are taken only from this rank's own state, so that every rank can load rank
        0's file. To take on those of ranks that are gone, pass a list: all of them are kept.
        """
        first, adopted = saved.sort_out(state, self.rank)
        parameters = {name: storage_of(p) for name, p in self.model.named_parameters()}
        for each in adopted:
            saved.check_fits(each, parameters)
        for each in adopted:  # Alone, there is no reason to hold anything back.
            for name, owed in saved.owed(each).items():
                if name in parameters:
                    parameters[name] += owed.to(parameters[name])
        self._metrics.steps = first["steps"]

    def _abandon(self, error: BaseException) -> None:
        """Tell the other ranks that this one has stopped, and remove the hooks."""
        self.finish()

    def __enter__(self) -> Sync:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.finish()
        else:
            self._abandon(error)


def tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and the persistent buffers, each once, by name."""
    found: dict[str, torch.Tensor] = dict(model.named_parameters())
    for name, buffer in model.named_buffers():
        owner, _, own_name = name.rpartition(".")
        passing = getattr(model.get_submodule(owner), "_non_persistent_buffers_set", ())
        if own_name not in passing and buffer.layout == torch.strided:
            found[name] = buffer
    return found
