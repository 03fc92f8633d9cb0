"""Stand-ins for accelerators, for tests and benchmarks on a machine that has none."""

import threading
from collections import Counter
from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from thinwire.weights import backends
from thinwire.weights.backends.staging import Staging

aten = torch.ops.aten
_COPIES = aten.copy_.default, aten._foreach_copy_.default, aten._to_copy.default
_INDEXING = aten.index.Tensor, aten.index_put_.default  # These take their indices from the host.
_READS = aten.nonzero.default, aten._local_scalar_dense.default, aten.equal.default


@cache
def pretend_device():
    """Registers it for good, as this process's accelerator. So use it in a process of its own."""
    _setup_privateuseone_for_python_backend("pretend")
    return torch.device("pretend", 0)


class Remote(torch.Tensor):
    """A tensor that says it is on the pretend device. The host cannot see its memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, data):
        if data.dtype == torch.float64:
            raise TypeError("the pretend device has no float64, as Apple's has none")
        layout = {"strides": data.stride(), "storage_offset": data.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, data.shape, dtype=data.dtype, device=pretend_device(), **layout
        )
        tensor.held = data
        return tensor

    def data_ptr(self):
        return self.held.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Counting().__torch_dispatch__(func, types, args, kwargs)


class Counting(TorchDispatchMode):
    """Plays the pretend device on this thread, and counts its `operations` and the host's `waits`.

    With `everywhere`, the CPU's operations count too.
    """

    def __init__(self, everywhere=False):
        super().__init__()
        self.counts, self._everywhere = Counter(), everywhere

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        there = any(isinstance(t, Remote) for t in tensors)
        here = any(not isinstance(t, Remote) and t.dim() for t in tensors)
        stays = kwargs["device"].type == "pretend" if kwargs.get("device") else there
        works = not func.is_view and "empty" not in func.__name__
        self.counts["operations"] += works and (there or stays or self._everywhere)
        if not there and not stays:
            return func(*args, **kwargs)
        if here and func not in (*_COPIES, *_INDEXING):
            raise RuntimeError(f"{func} has tensors on two devices")
        self.counts["waits"] += here or not stays or func in _READS
        if kwargs.get("device"):
            kwargs["device"] = torch.device("cpu")
        given = {id(t.held if isinstance(t, Remote) else t): t for t in tensors}
        args, kwargs = tree_map_only(Remote, lambda t: t.held, (args, kwargs))

        def result(data):
            if id(data) in given and not func.is_view:  # It was changed in place.
                return given[id(data)]
            return Remote(data) if stays else data

        return tree_map_only(torch.Tensor, result, func(*args, **kwargs))


@contextmanager
def interpreted():
    """Triton's kernels run on CPU tensors, on one thread at a time. Yields counts of their work."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    counts, lock, download = Counter(), threading.Lock(), Staging.download
    twin = cache(InterpretedFunction)

    def run(kernel, *args, **kwargs):
        counts["kernels"] += 1
        with lock, np.errstate(all="ignore"), _disable_current_modes():
            twin(kernel.fn).run(*args, **kwargs)

    def call(function, *args, **kwargs):
        # A proper call patches the whole language anew, which is slow and which ours do not need.
        ours = function.fn.__module__.startswith("thinwire")
        return (twin(function.fn).rewrite() if ours else twin(function.fn))(*args, **kwargs)

    def counted(*args):
        counts["waits"] += 1
        return download(*args)

    with (
        mock.patch.object(JITFunction, "run", run),
        mock.patch.object(JITFunction, "__call__", call),
        mock.patch.object(Staging, "download", counted),
    ):
        yield counts


@contextmanager
def chosen_by_thread():
    """Yields a function with which each thread may name the back end that its passes will have."""
    choice, usual = threading.local(), backends._group_of

    def group_of(weight):
        kind = getattr(choice, "kind", None)
        return usual(weight) if kind is None else (kind, (weight.device, weight.dtype))

    with mock.patch.object(backends, "_group_of", group_of):
        yield lambda kind: setattr(choice, "kind", kind)
