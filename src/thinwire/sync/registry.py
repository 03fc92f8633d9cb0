"""Which parameters are being trained, by which optimizer, and under what names."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from thinwire.errors import InputError, ThinwireError
from thinwire.hooks.aliases import Aliases
from thinwire.hooks.company import parameters_of
from thinwire.hooks.gate import unseen
from thinwire.weights.pieces import storage_of
from thinwire.weights.replica import Replica


@dataclass
class Seen:
    """One optimizer's parameters, sorted out."""

    counts: list[int]
    rows: list[np.ndarray]  # For each group, the numbers of those that rounds carry.
    idle: list[nn.Parameter]  # The others, which are frozen or were added later.
    number: dict[int, int]  # The numbering that it was sorted by.


class Registry:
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
        self.before: dict[str, torch.Tensor] = {}
        """Parameters that have begun to train, and that rounds do not carry yet, as they were."""
        self.aliases = Aliases()
        self._addresses: list[int] = []
        self._seen: WeakKeyDictionary[Optimizer, Seen | None] = WeakKeyDictionary()

    def named(self) -> dict[str, nn.Parameter]:
        """The model's parameters, and then any others that the optimizers have."""
        names = {id(p): (name, p) for name, p in self._model.named_parameters()}
        for i, optimizer in enumerate(self.optimizers):
            for j, parameter in enumerate(parameters_of(optimizer)):
                names.setdefault(id(parameter), (f"<optimizer {i}, parameter {j}>", parameter))
        return dict(names.values())

    def at_start(self) -> dict[str, nn.Parameter]:
        """Those that the optimizers can train now."""
        held = {id(p) for optimizer in self.optimizers for p in parameters_of(optimizer)}
        named = self.named()
        if lazy := [name for name, p in named.items() if nn.parameter.is_lazy(p) or p.is_meta]:
            raise InputError(f"{lazy[0]} has no values yet: run the model once before attach()")
        if not held & {id(p) for p in self._model.parameters()} and not self.masters():
            raise InputError(
                "the optimizer has none of the model's parameters. If it steps copies of them, "
                "attach those, as a torch.nn.ParameterList."
            )
        found = {name: p for name, p in named.items() if id(p) in held and p.requires_grad}
        if not any(p.numel() for p in found.values()):
            raise InputError("there is nothing to train: all the optimizer's parameters are frozen")
        return found

    def masters(self) -> list[tuple[nn.Parameter, nn.Parameter]]:
        """Each 16-bit parameter with its float32 master, if the optimizers step only those."""
        own = [p for p in self._model.parameters() if p.requires_grad]
        held = [p for optimizer in self.optimizers for p in parameters_of(optimizer)]
        pairs = list(zip(own, held, strict=False))
        copies = all(a.shape == b.shape and a.itemsize < b.itemsize for a, b in pairs)
        return pairs if copies and len(own) == len(held) else []

    def names(self, replica: Replica) -> list[str]:
        """What the parameters are called now. Pruning, for one, renames them."""
        now = {id(p): name for name, p in self.named().items()}
        return [
            now.get(id(p), f"<{old}>")
            for p, old in zip(self.parameters, replica.names, strict=True)
        ]

    def add(self, new: Mapping[str, nn.Parameter], bind: Callable[[], object]) -> None:
        """`bind` has the replica take them on."""
        parameters = [*self.parameters, *new.values()]
        self.aliases.follow(parameters, bind)
        number = {id(p): t for t, p in enumerate(parameters)}
        addresses = [*self._addresses, *_addresses(list(new.values()))]
        before = {name: p for name, p in self.before.items() if name not in new}
        vars(self).update(parameters=parameters, number=number, _addresses=addresses, before=before)

    def follow_storage(self, replica: Replica) -> list[int]:
        """Follow `p.data = other` and the like. Returns the parameters that have moved."""
        if (addresses := _addresses(self.parameters)) == self._addresses:
            return []
        moved = np.flatnonzero(np.not_equal(addresses, self._addresses)).tolist()
        for t in moved:
            if (shape := self._storage(t).shape) != replica.weights[t].shape:
                raise ThinwireError(
                    f"{replica.names[t]} has changed its shape to {tuple(shape)}. Call finish() "
                    "before resizing a parameter, and attach() again after."
                )
        self.aliases.follow(
            self.parameters, lambda: replica.rebind({t: self._storage(t) for t in moved})
        )
        self._addresses = addresses
        return moved

    def _storage(self, t: int) -> torch.Tensor:
        return storage_of(unseen(torch.Tensor.detach, self.parameters[t]))

    def follows(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer trains this model. One that was never attached is taken on."""
        if optimizer not in self._seen:
            ours = {id(p) for p in self._model.parameters() if self._is_free(p)} | set(self.number)
            if optimizer in self.optimizers or any(id(p) in ours for p in parameters_of(optimizer)):
                self.seen(optimizer)
            else:
                self._seen[optimizer] = None
        return self._seen[optimizer] is not None

    def stepping(self) -> list[Optimizer]:
        """All the optimizers that are known to train this model."""
        return [optimizer for optimizer, seen in self._seen.items() if seen is not None]

    def follow_replaced(self, names: Mapping[int, str]) -> dict[str, nn.Parameter]:
        """Follow those of these parameters that a load with `assign=True` has replaced."""
        named, replaced = dict(self._model.named_parameters()), {}
        present = set(map(id, named.values()))
        for t, name in names.items():
            if id(self.parameters[t]) not in present and name in named:
                replaced[name] = self.parameters[t] = named[name]
        if replaced:
            self.number = {id(p): t for t, p in enumerate(self.parameters)}
        return replaced

    def seen(self, optimizer: Optimizer) -> Seen:
        groups = [group["params"] for group in optimizer.param_groups]
        counts, seen = list(map(len, groups)), self._seen.get(optimizer)
        if seen is None or seen.counts != counts or seen.number is not self.number:
            rows = [[self.number[id(p)] for p in g if id(p) in self.number] for g in groups]
            idle = [p for p in parameters_of(optimizer) if id(p) not in self.number]
            seen = Seen(counts, [np.array(r, np.int64) for r in rows], idle, self.number)
            self._seen[optimizer] = seen
        return seen

    def notice_new(self, optimizer: Optimizer) -> None:
        """Keep, in `before`, those that this step will train and that rounds do not carry yet."""
        if awake := {
            id(p) for p in self.seen(optimizer).idle if p.requires_grad and self._is_free(p)
        }:
            for name, parameter in self.named().items():
                if id(parameter) in awake and name not in self.before:
                    self.before[name] = parameter.detach().clone()


def _addresses(parameters: list[nn.Parameter]) -> list[int]:
    return [
        p.data_ptr() if type(p) is nn.Parameter else unseen(torch.Tensor.data_ptr, p)
        for p in parameters
    ]
