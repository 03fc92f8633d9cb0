"""Peak memory over the plain loop, in bytes a weight, in each phase of a run of two ranks. Linux.

    python benchmarks/memory.py [MILLIONS_OF_WEIGHTS] [RATIO]

A tiny run comes first, so that the phases leave out thinwire's code and Numba's compiler. What
those take is the same for any model, and has a column of its own.
"""

import ctypes
import gc
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import harness
import torch
from torch import nn

import thinwire

M_MMAP_THRESHOLD = -3


def status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak(work: Callable[[], object]) -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    work()
    return status("VmHWM")


def phases(rank: int, size: int, tensors: int, dtype: str, ratio: float, folder: str) -> dict:
    torch.manual_seed(0)
    shape, kind = (size // tensors // 1000, 1000), getattr(torch, dtype)
    model = nn.ParameterList(
        torch.empty(shape, dtype=kind).normal_(0, 0.02) for _ in range(tensors)
    )
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    torch.manual_seed(1 + rank)
    for weight in model:
        weight.grad = torch.zeros_like(weight)

    def steps(count: int = 4) -> None:
        for _ in range(count):
            for weight in model:
                weight.grad.normal_()
            optimizer.step()

    # All ranks must begin with the same weights, as they would with one seed.
    optimizer.step()
    plain, syncs = peak(optimizer.step), []
    work = {
        "attach": lambda: syncs.append(thinwire.attach(model, optimizer, ratio=ratio)),
        "steps": steps,
        "save": lambda: thinwire.save_checkpoint(folder, syncs[0], optimizer=optimizer),
        "load": lambda: thinwire.load_checkpoint(folder, syncs[0], optimizer=optimizer),
        "finish": lambda: (steps(2), syncs[0].finish()),
    }
    return {name: (peak(phase) - plain) / size for name, phase in work.items()}


def measure(rank: int, size: int, tensors: int, dtype: str, ratio: float, folder: str) -> dict:
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 17)  # So that what is freed stops counting.
    torch.optim.SGD([torch.zeros(1)]).step()  # PyTorch imports much of itself only now.
    before = peak(lambda: None)
    phases(rank, 4000, 2, dtype, ratio, f"{folder}/tiny")
    code = (peak(lambda: None) - before) / 1e6
    return phases(rank, size, tensors, dtype, ratio, f"{folder}/large") | {"code, MB": code}


def main() -> None:
    millions, ratio = map(float, [*sys.argv[1:], *[40, 1000][len(sys.argv) - 1 :]])
    for dtype in ("float32", "bfloat16"):
        for tensors in (40, 1):
            with tempfile.TemporaryDirectory() as folder:
                job = int(millions * 1e6), tensors, dtype, ratio, folder
                ranks = harness.on_ranks(2, measure, *job)
            cells = (f"{name} {max(rank[name] for rank in ranks):.1f}" for name in ranks[0])
            print(f"{dtype:8} {tensors:2} tensors:", "; ".join(cells), flush=True)


if __name__ == "__main__":
    harness.run(main)
