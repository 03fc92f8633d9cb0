"""Holds back the first use of a weight, wherever it is, until the weight's update is in.

Module hooks miss too much: `out_proj` in attention, a weight read in the loss, a clamp. So for
as long as its update is under way, a parameter belongs to a subclass of `Parameter` that
PyTorch tells about every operation. The first one waits, and turns it back into a plain
`Parameter`. The user's code thus sees what it would if `optimizer.step()` had waited.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo import callback_handler
from torch.nn import Parameter

_plain = torch._C.DisableTorchFunctionSubclass
_GRAD: Any = torch.Tensor.grad
_BLIND = {  # What does not look at a weight's values, and so need not wait for them.
    *("shape", "dtype", "device", "layout", "ndim", "is_cuda", "is_cpu", "is_meta", "is_sparse"),
    *("requires_grad", "requires_grad_", "is_leaf", "grad_fn", "_grad", "is_nested", "itemsize"),
    *("size", "dim", "numel", "nelement", "element_size", "stride", "is_contiguous", "__len__"),
    *("is_floating_point", "is_complex", "register_hook", "register_post_accumulate_grad_hook"),
}

_held: dict[int, tuple[Gate, int]] = {}  # By the parameter's id.


class Awaited(Parameter):
    """A parameter whose update has not been applied yet."""

    @property
    def grad(self) -> torch.Tensor | None:  # Four times quicker for `zero_grad`.
        with _plain():
            return _GRAD.__get__(self)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        with _plain():
            _GRAD.__set__(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "")
        if name not in _BLIND and _use(_awaited_in([*args, *kwargs.values()])):
            return func(*args, **kwargs)
        with _plain():
            return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _use([self])
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _use([self])
        return self.__deepcopy__(memo)


def _awaited_in(values: Iterable[Any]) -> Iterator[Parameter]:
    for value in values:
        if type(value) is Awaited:
            yield value
        elif isinstance(value, list | tuple):
            yield from _awaited_in(value)


@torch.compiler.disable
def _use(parameters: Iterable[Parameter]) -> bool:
    used = False
    for parameter in parameters:
        used = True
        if id(parameter) in _held:
            gate, t = _held[id(parameter)]
            gate.on_use(t)
        _release(parameter)
    return used


def _release(parameter: torch.Tensor) -> None:
    if type(parameter) is Awaited:
        parameter.__class__ = Parameter  # type: ignore[assignment]
        _held.pop(id(parameter), None)


def _before_compiling(*_: Any) -> None:
    """Compiled code reads weights unseen. It is compiled anew if it meets an `Awaited`."""
    for gate in {gate for gate, _ in list(_held.values())}:
        gate.unproved |= gate.closed
        _use([gate.parameters[t] for t in sorted(gate.closed)])


# A forked child, such as a data loader's, has no thread that could bring the update.
os.register_at_fork(after_in_child=_held.clear)


class Gate:
    """`on_use(t)` is called before the first use of closed parameter t, and opens it."""

    def __init__(self, on_use: Callable[[int], None]) -> None:
        self.on_use = on_use
        self.parameters: list[Parameter] = []
        self.closed: set[int] = set()
        self.unproved: set[int] = set()
        """Parameters that may be read without our seeing it. They cannot be closed."""

    def extend(self, parameters: Iterable[Parameter], unseen: set[int]) -> None:
        """Watch more parameters. Those whose id is in `unseen` are known to be read unseen."""
        for parameter in parameters:
            if type(parameter) is not Parameter or id(parameter) in unseen:
                self.unproved.add(len(self.parameters))
            self.parameters.append(parameter)

    def close(self, tensors: Iterable[int]) -> None:
        if _before_compiling not in callback_handler.start_callbacks:  # A reset drops it.
            callback_handler.register_start_callback(_before_compiling)
        for t in tensors:
            if t not in self.unproved:
                self.parameters[t].__class__ = Awaited
                _held[id(self.parameters[t])] = self, t
                self.closed.add(t)

    def open(self, tensors: Iterable[int]) -> None:
        for t in self.closed.intersection(tensors):
            _release(self.parameters[t])
            self.closed.remove(t)

    def audit(self) -> None:
        """After a backward pass: a closed parameter with a gradient was read behind our back."""
        self.unproved |= {t for t in self.closed if self.parameters[t].grad is not None}
