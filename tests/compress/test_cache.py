"""Kernels of a package that each test writes, so that the project's own need no compiling."""

import importlib
import multiprocessing
import os
import sys

import pytest
from filelock import FileLock

from thinwire.compress import cache

KERNEL = """
from thinwire.compress.native import kernel
from trial.helpers import amount

@kernel
def add(x):
    return x + amount()
"""
HELPER = """
from thinwire.compress.native import helper

@helper
def amount():
    return {}
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "trial").mkdir()
    (folder / "kernels.py").write_text(KERNEL)
    (folder / "helpers.py").write_text(HELPER.format(1))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    return folder


def run():
    """The kernel's result, as a new process would get it, and whether it had to be compiled."""
    cache._digest.cache_clear()
    for name in ("trial", "trial.kernels", "trial.helpers"):
        sys.modules.pop(name, None)
    add = importlib.import_module("trial.kernels").add
    return add(10), not add.stats.cache_hits


def test_a_kernel_is_compiled_again_when_a_helper_in_another_file_changes(folder):
    assert [run(), run()] == [(11, True), (11, False)]
    (folder / "helpers.py").write_text(HELPER.format(2))
    assert [run(), run()] == [(12, True), (12, False)]


def test_kernels_run_where_no_folder_can_be_written(folder, monkeypatch):
    (blocked := folder / "__pycache__").touch()  # Unlike permissions, a file stops root too.
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(blocked))
    assert [run(), run()] == [(11, True), (11, True)]


def test_kernels_run_when_the_disk_is_full(folder, monkeypatch):
    def refuse(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(cache.IndexDataCacheFile, "save", refuse)
    assert run() == (11, True)


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_is_replaced(folder, pattern):
    run()
    (path,) = folder.glob(f"__pycache__/{pattern}")
    path.write_bytes(path.read_bytes()[:40])
    assert [run(), run()] == [(11, True), (11, False)]


def test_a_suspended_compiler_delays_only_those_who_must_compile(folder, monkeypatch):
    with FileLock(folder / "__pycache__" / "add.lock"):
        monkeypatch.setattr(cache, "PATIENCE", 0.01)
        assert run() == (11, True)
        monkeypatch.setattr(cache, "PATIENCE", -1)  # For ever.
        assert run() == (11, False)


def test_one_who_waited_loads_what_the_other_compiled(folder, monkeypatch):
    run()
    saved = {path: path.read_bytes() for path in folder.glob("__pycache__/*.nb?")}
    for path in saved:
        path.unlink()
    acquire = FileLock.acquire

    def meanwhile(lock, timeout):
        for path, data in saved.items():
            path.write_bytes(data)
        return acquire(lock, timeout)

    monkeypatch.setattr(FileLock, "acquire", meanwhile)
    assert run() == (11, False)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_process_that_forked_after_the_import_can_compile(folder):
    cache._digest.cache_clear()
    for name in ("trial", "trial.kernels", "trial.helpers"):
        sys.modules.pop(name, None)
    add = importlib.import_module("trial.kernels").add
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(add(10)))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 11
