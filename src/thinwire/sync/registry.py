"""Which parameters are being trained, by which optimizer, and under what names."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from thinwire.errors import InputError


@dataclass
class Seen:
    """One optimizer's parameters, sorted out."""

    counts: list[int]
    rows: list[np.ndarray]  # For each group, the numbers of those that rounds carry.
    idle: list[nn.Parameter]  # The others, which are frozen or were added later.
    known: int


class Trainees:
    """Rounds carry `parameters`, which only grow. `is_free` says that no other Sync has one."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Iterable[Optimizer],
        is_free: Callable[[torch.Tensor], bool],
    ) -> None:
        self._model, self._is_free = model, is_free
        self.optimizers = list(optimizers)
        self.parameters: list[nn.Parameter] = []
        self.number: dict[int, int] = {}  # By id.
        self._seen: WeakKeyDictionary[Optimizer, Seen | None] = WeakKeyDictionary()

    def named(self) -> dict[str, nn.Parameter]:
        """The model's parameters, and then any others that the optimizers have."""
        names = {id(p): (name, p) for name, p in self._model.named_parameters()}
        for i, optimizer in enumerate(self.optimizers):
            for j, parameter in enumerate(_held(optimizer)):
                names.setdefault(id(parameter), (f"<optimizer {i}, parameter {j}>", parameter))
        return dict(names.values())

    def at_start(self) -> dict[str, nn.Parameter]:
        """Those that the optimizers can train now."""
        held = {id(p) for optimizer in self.optimizers for p in _held(optimizer)}
        named = self.named()
        if lazy := [name for name, p in named.items() if nn.parameter.is_lazy(p) or p.is_meta]:
            raise InputError(f"{lazy[0]} has no values yet: run the model once before attach()")
        if not held & {id(p) for p in self._model.parameters()}:
            raise InputError("the optimizer has none of the model's parameters")
        found = {name: p for name, p in named.items() if id(p) in held and p.requires_grad}
        if not any(p.numel() for p in found.values()):
            raise InputError("there is nothing to train: all the optimizer's parameters are frozen")
        return found

    def add(self, parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            self.number[id(parameter)] = len(self.parameters)
            self.parameters.append(parameter)

    def follows(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer trains this model. One that was never attached is taken on."""
        if optimizer not in self._seen:
            ours = {id(p) for p in self._model.parameters() if self._is_free(p)} | set(self.number)
            if optimizer in self.optimizers or any(id(p) in ours for p in _held(optimizer)):
                self.seen(optimizer)
            else:
                self._seen[optimizer] = None
        return self._seen[optimizer] is not None

    def seen(self, optimizer: Optimizer) -> Seen:
        groups = [group["params"] for group in optimizer.param_groups]
        counts, seen = list(map(len, groups)), self._seen.get(optimizer)
        if seen is None or seen.counts != counts or seen.known != len(self.parameters):
            rows = [[self.number[id(p)] for p in g if id(p) in self.number] for g in groups]
            idle = [p for p in _held(optimizer) if id(p) not in self.number]
            seen = Seen(counts, [np.array(r, np.int64) for r in rows], idle, len(self.parameters))
            self._seen[optimizer] = seen
        return seen

    def awakened(self, optimizer: Optimizer) -> dict[str, nn.Parameter]:
        """Parameters that this step will train, and that rounds do not carry yet."""
        idle = self.seen(optimizer).idle
        awake = {id(p) for p in idle if p.grad is not None and self._is_free(p)}
        return {name: p for name, p in self.named().items() if id(p) in awake} if awake else {}


def _held(optimizer: Optimizer) -> Iterator[nn.Parameter]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])
