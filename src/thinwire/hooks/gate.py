"""Hears of the first use of a tensor, wherever it is, so that its update can be waited for.

Module hooks miss too much: `out_proj` in attention, a weight read in the loss, a clamp. So for
as long as its gate is closed, a tensor belongs to a subclass that PyTorch tells about every
operation. The user's code thus sees what it would if `optimizer.step()` had waited.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from threading import get_ident
from typing import Any

import torch
from torch._dynamo import callback_handler
from torch.nn import Parameter

_GRAD: Any = torch.Tensor.grad
_BLIND = {  # What does not look at a tensor's values, and so need not wait for them.
    *("shape", "dtype", "device", "layout", "ndim", "is_cuda", "is_cpu", "is_meta", "is_sparse"),
    *("requires_grad", "requires_grad_", "is_leaf", "grad_fn", "_grad", "is_nested", "itemsize"),
    *("size", "dim", "numel", "nelement", "element_size", "stride", "is_contiguous", "__len__"),
    *("is_floating_point", "is_complex", "register_hook", "register_post_accumulate_grad_hook"),
    *("__hash__", "grad_dtype"),
}
_DETACHING = "detach", "data"

_closed: dict[int, tuple[Gate, int]] = {}  # By the tensor's id.


def unseen(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function on tensors as if no gate were closed."""
    return torch._C._disabled_torch_function_impl(function, (), args, kwargs)


class _Gated:
    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "")
        if name not in _BLIND:
            values = [*args, *kwargs.values()]
            _use(list(_gated_in(values)), torch.is_grad_enabled() and name not in _DETACHING)
            if not any(True for _ in _gated_in(values)):  # Other subclasses may have their say.
                return func(*args, **kwargs)
        return torch._C._disabled_torch_function_impl(func, (), tuple(args), kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _as_plain(self, "__reduce_ex__", protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _as_plain(self, "__deepcopy__", memo)


class Awaited(_Gated, Parameter):
    """A parameter behind a closed gate."""

    @property
    def grad(self) -> torch.Tensor | None:  # Four times quicker for `zero_grad`.
        return torch._C._disabled_torch_function_impl(_GRAD.__get__, (), (self,), {})

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        torch._C._disabled_torch_function_impl(_GRAD.__set__, (), (self, value), {})

    @grad.deleter
    def grad(self) -> None:
        self.grad = None


class AwaitedTensor(_Gated, torch.Tensor):
    """Any other tensor behind one."""


_GATED: dict[type, Any] = {Parameter: Awaited, torch.Tensor: AwaitedTensor}
_PLAIN: dict[type, Any] = {gated: plain for plain, gated in _GATED.items()}


def can_gate(tensor: torch.Tensor) -> bool:
    return type(tensor) in _GATED or type(tensor) in _PLAIN


def _gated_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if type(value) in _PLAIN:
            yield value
        elif isinstance(value, list | tuple):
            yield from _gated_in(value)


@torch.compiler.disable
def _use(tensors: Iterable[torch.Tensor], recorded: bool) -> None:
    for tensor in tensors:
        if closed := _closed.get(id(tensor)):
            gate, key = closed
            if not gate.is_aside():
                gate.on_use(tensor, key, recorded)
        else:
            tensor.__class__ = _PLAIN.get(type(tensor), type(tensor))


def _as_plain(tensor: Any, method: str, argument: Any) -> Any:
    """A copy is of the plain class, even where the gate is to stay closed."""
    _use([tensor], recorded=False)
    kind = type(tensor)
    tensor.__class__ = _PLAIN.get(kind, kind)
    try:
        return getattr(tensor, method)(argument)
    finally:
        tensor.__class__ = kind


def _before_compiling(*_: Any) -> None:
    """Compiled code reads tensors unseen. It is compiled anew if it meets a closed gate."""
    for gate in {gate for gate, _ in list(_closed.values())}:
        gate.unproved.update(_closed[i][1] for i in gate.closed if i in _closed)
        _use(list(gate.closed.values()), recorded=True)
        gate.open_all()


if hasattr(os, "register_at_fork"):  # A forked child has no thread that could bring an update.
    os.register_at_fork(after_in_child=_closed.clear)


class Gate:
    """`on_use(tensor, key, recorded)` is called before each use of a closed tensor, and may open
    it. `recorded` says that autograd may record the use, as in a training pass."""

    def __init__(self, on_use: Callable[[torch.Tensor, int, bool], None]) -> None:
        self.on_use = on_use
        self.closed: dict[int, torch.Tensor] = {}  # By id.
        self.unproved: set[int] = set()
        """The keys of tensors that may be read without our seeing it. They are never closed."""
        self._aside: int | None = None  # The thread that is working beside the loop's.
        self._opening: dict[int, torch.Tensor] = {}

    def is_aside(self) -> bool:
        return self._aside is not None and self._aside == get_ident()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """This thread passes all gates. What it opens stays closed to the loop until it is done."""
        self._aside = get_ident()
        try:
            yield
        finally:
            self._aside, opening, self._opening = None, self._opening, {}
            self.open(opening.values())

    def close(self, tensors: Iterable[tuple[int, torch.Tensor]]) -> None:
        """Each comes after its key."""
        if _before_compiling not in callback_handler.start_callbacks:  # A reset drops it.
            callback_handler.register_start_callback(_before_compiling)
        for key, tensor in tensors:
            if key in self.unproved:
                continue
            if gated := _GATED.get(type(tensor)):
                self.closed[id(tensor)], _closed[id(tensor)] = tensor, (self, key)
                tensor.__class__ = gated
            else:
                self._opening.pop(id(tensor), None)

    def open(self, tensors: Iterable[torch.Tensor]) -> None:
        if self.is_aside():
            return self._opening.update((id(tensor), tensor) for tensor in tensors)
        for tensor in tensors:
            if id(tensor) in self.closed:
                _closed.pop(id(tensor), None)
                tensor.__class__ = _PLAIN.get(type(tensor), type(tensor))
                del self.closed[id(tensor)]

    def open_all(self) -> None:
        self.open(list(self.closed.values()))
