"""Works out which optimizers follow one backward pass together."""

import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.optim import Optimizer

from thinwire.hooks.backward import version


def parameters_of(optimizer: Optimizer) -> Iterator[torch.nn.Parameter]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


class Company:
    """`optimizers()` are those known to train the model."""

    def __init__(self, optimizers: Callable[[], Sequence[Optimizer]]) -> None:
        self.optimizers = optimizers
        self._marks: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}  # By the parameter's id.
        self._last: dict[int, set[int]] = {}  # For each optimizer, all of its last pass. By id.

    def spend(self, optimizer: Optimizer) -> None:
        """Its gradients, as they are now, belong to a pass that has been dealt with."""
        for parameter in parameters_of(optimizer):
            if (grad := parameter.grad) is not None:
                self._marks[id(parameter)] = weakref.ref(grad), version(grad)

    def is_fresh(self, optimizer: Optimizer) -> bool:
        """Whether it has any other gradient."""
        for parameter in parameters_of(optimizer):
            if (grad := parameter.grad) is not None:
                reference, count = self._marks.get(id(parameter), (lambda: None, 0))
                if reference() is not grad or version(grad) != count:
                    return True
        return False

    def expects_more(self, done: Sequence[Optimizer]) -> bool:
        """Whether another is likely to step: it did beside these, or is new and has gradients."""
        ids = set(map(id, done))
        return any(
            self._last[id(each)] & ids if ids and id(each) in self._last else self.is_fresh(each)
            for each in self.optimizers()
            if id(each) not in ids
        )

    def ended(self, done: Sequence[Optimizer]) -> None:
        """A pass has had these optimizers."""
        if len(optimizers := self.optimizers()) > 1:
            ids = set(map(id, done))
            self._last = {
                key: ids if key in ids else self._last[key]
                for key in map(id, optimizers)
                if key in ids or key in self._last
            }
            for each in optimizers:
                if id(each) not in ids:
                    self.spend(each)
