"""Memory and threads over 20,000 steps, and what encryption costs. Two emulated hosts.

python benchmarks/soak.py [flat] [encryption]
"""

import os
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import torch
from harness import Job, on_ranks, run

import thinwire
from thinwire.lab.emulator import switched


def flat(rank: int) -> list:
    torch.manual_seed(rank)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 64))
    optimizer, rows = torch.optim.AdamW(model.parameters()), []
    with thinwire.attach(model, optimizer, ratio=100):
        for step in range(1, 20_001):
            x = torch.randn(8, 64)
            optimizer.zero_grad()
            (model(x) - x).square().mean().backward()
            optimizer.step()
            if step in (2000, 10_000, 20_000):
                status = dict(
                    r.split(":", 1) for r in Path("/proc/self/status").read_text().splitlines()
                )
                rows.append(
                    f"step {step}: {status['VmRSS'].strip()}, {status['Threads'].strip()} threads"
                )
    return rows


def encryption(rank: int) -> dict:
    """Steps alternate. ZeroMQ encrypts on a thread of its own, whose time is also added up."""
    jobs, syncs = {name: Job("resnet8", 32, rank) for name in ("key", "no key")}, []
    for name, job in jobs.items():
        with mock.patch.dict(os.environ, {} if name == "key" else {"THINWIRE_KEY": ""}):
            syncs.append(thinwire.attach(job.model, job.optimizer, ratio=100, insecure=True))
    times: dict = {name: [] for name in jobs}
    for _ in range(150):
        for name, job in jobs.items():
            began, others = time.perf_counter(), time.process_time() - time.thread_time()
            job.step()
            job.model.state_dict()
            others = time.process_time() - time.thread_time() - others
            times[name].append((time.perf_counter() - began, others))
    for sync in syncs:
        sync.finish()
    return {
        name: list(map(statistics.median, zip(*rows, strict=True))) for name, rows in times.items()
    }


def main() -> None:
    names, network = sys.argv[1:] or ["flat", "encryption"], switched(2, 100e6, 100e6)
    if "flat" in names:
        print(*on_ranks(network, flat)[0], sep="\n")
    if "encryption" in names:
        for name, (step, others) in on_ranks(network, encryption)[0].items():
            print(f"{name:7} step {1000 * step:.1f} ms, network threads {1000 * others:.2f} ms")


if __name__ == "__main__":
    run(main)
