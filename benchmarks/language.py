"""A small transformer with tied weights learns text under AdamW, on 4 ranks at 10 Mbit/s.

    python benchmarks/language.py TEXT_FILE

Bytes are read from each rank's interface, with the start and `finish` included.
"""

import math
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from harness import on_ranks, run
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import thinwire
from thinwire.lab.emulator import switched
from thinwire.lab.models import Transformer
from thinwire.lab.train import interface_bytes

STEPS, BATCH, CONTEXT = 300, 8, 32


def loss_of(model: torch.nn.Module, text: torch.Tensor, batch: int, seed: int) -> torch.Tensor:
    random = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(text) - CONTEXT, (batch, 1), generator=random)
    rows = text[starts + torch.arange(CONTEXT + 1)]
    return functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


def train(rank: int, path: str) -> dict:
    letters, text = torch.tensor(list(Path(path).read_bytes())).unique(return_inverse=True)
    seen, unseen = text.tensor_split([len(text) * 9 // 10])
    dist.init_process_group("gloo")
    results = {}
    for ratio in (100, 300, None):
        torch.manual_seed(0)
        model = Transformer(len(letters), 64, 2, 4, CONTEXT)
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / 20, (1 + math.cos(math.pi * step / STEPS)) / 2)
        )
        dist.barrier()
        sent, began = interface_bytes(), time.perf_counter()
        sync = ratio and thinwire.attach(model, optimizer, ratio=ratio)
        forward = model if sync else DistributedDataParallel(model, init_sync=False)
        for step in range(STEPS):
            optimizer.zero_grad()
            loss_of(forward, seen, BATCH, 4 * step + rank).backward()
            optimizer.step()
            schedule.step()
        if sync:
            sync.finish()
        took, sent = time.perf_counter() - began, interface_bytes() - sent
        with torch.no_grad():
            loss = loss_of(model, unseen, 512, 0).item()
        results[f"ratio={ratio}" if ratio else "DDP"] = loss, sent, took
    return results


def main() -> None:
    ranks = on_ranks(switched(4, 10e6, 10e6), train, sys.argv[1])
    dense = sum(rank["DDP"][1] for rank in ranks)
    for name, (loss, _, took) in ranks[0].items():
        sent = sum(rank[name][1] for rank in ranks)
        print(
            f"{name:10} loss {loss:.3f}, {took:.1f} s, "
            f"{sent / 4e6:.1f} MB a rank ({dense / sent:.1f}x fewer)"
        )


if __name__ == "__main__":
    run(main)
