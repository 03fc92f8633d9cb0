"""Keeps compiled kernels on disk. The cache only ever saves time: no fault of it stops a run."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock
from numba.core.caching import FunctionCache, IndexDataCacheFile

PATIENCE = 10.0  # Seconds to wait for another process's compiler, which may be suspended.


@cache
def _digest(folder: Path) -> bytes:
    sources = (path.read_bytes() for path in sorted(folder.glob("*.py")))
    return hashlib.sha256(b"\0".join(sources)).digest()


class KernelCache(FunctionCache):
    """Numba's cache, which follows a kernel's own file alone, made to follow all that it calls.

    That is the kernel's package and this one. Each variant has files of its own, named by that
    code, so processes that save at the same time cannot mix theirs up.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._name = function.__name__
        self._code = _digest(Path(function.__code__.co_filename).parent)
        self._code += _digest(Path(__file__).parent)
        self._lock: FileLock | None = None

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """On a miss, one process compiles, and the others wait a while to load what it saves."""
        key = self._index_key(sig, target_context.codegen())
        whole = repr((key, self._impl.filename_base, os.environ.get("NUMBA_BOUNDSCHECK"))).encode()
        name = f"{self._name}-{hashlib.sha256(self._code + whole).hexdigest()[:24]}"
        self._cache_file = IndexDataCacheFile(self.cache_path, name, self._code)
        if (found := self._load(sig, target_context)) is None:
            # Made only now, as a lock that a forked process inherits cannot be used.
            self._lock = FileLock(Path(self.cache_path, f"{self._name}.lock"))
            with suppress(OSError, NotImplementedError):  # A timeout, or a disk with no locks.
                self._lock.acquire(PATIENCE)
            if (found := self._load(sig, target_context)) is not None:
                self._lock.release(force=True)
        return found

    def _load(self, sig: Any, target_context: Any) -> Any:
        with suppress(Exception):  # A power cut can leave anything in a file.
            return super().load_overload(sig, target_context)
        with suppress(OSError):
            self.flush()
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)
        if self._lock is not None:
            self._lock.release(force=True)


def cached(dispatcher: Any) -> Any:
    """Give a Numba function the cache, if there is a folder that can be written."""
    with suppress(RuntimeError):
        dispatcher._cache = KernelCache(dispatcher.py_func)
    return dispatcher
