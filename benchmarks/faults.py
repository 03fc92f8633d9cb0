"""Seeded faults against real processes on three emulated hosts.

    python benchmarks/faults.py [COUNT] [FIRST_SEED]

Each seed strikes one rank at one step: a kill, a kill while saving, or a pause or a cut link that
is brief (half the timeout) or long. If the run stops, it is started again from its checkpoints.
It must never hang, name the right rank, keep its files readable, and end on all ranks with the
very weights of a run with no fault.
"""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from harness import on_ranks, run

import thinwire
from thinwire.compress.warm import warm_up
from thinwire.lab.emulator import switched
from thinwire.weights.pieces import checksum

WORKERS, STEPS, SAVE_EVERY, TIMEOUT, PATIENCE = 3, 12, 3, 3.0, 60.0
KINDS = ("kill", "kill while saving", "brief pause", "long pause", "brief cut", "long cut")


def fault_of(seed: int) -> tuple[str, int, int, str]:
    chance, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    step = chance.randrange(1, 4) * SAVE_EVERY if "saving" in kind else chance.randrange(1, STEPS)
    return kind, chance.randrange(WORKERS), step, chance.choice(("multicast", "merge"))


def strike(kind: str) -> None:
    pause = TIMEOUT / 2 if "brief" in kind else TIMEOUT + 1
    if "pause" in kind:
        subprocess.Popen(["sh", "-c", f"sleep {pause}; kill -CONT {os.getpid()}"])
        os.kill(os.getpid(), signal.SIGSTOP)
    elif "cut" in kind:
        subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
        subprocess.Popen(["sh", "-c", f"sleep {pause}; ip link set eth0 up"])
    elif kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)


def save_half(contents, file, save=torch.save) -> None:
    save(contents, file)
    file.truncate(file.tell() // 2)
    os.kill(os.getpid(), signal.SIGKILL)


def train(rank: int, folder: Path, pattern: str, fault, report) -> None:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 200), torch.nn.Tanh(), torch.nn.Linear(200, 64))
    optimizer = torch.optim.AdamW(model.parameters())
    sync = thinwire.attach(model, optimizer, ratio=10, pattern=pattern, timeout=TIMEOUT)
    first = (thinwire.load_checkpoint(folder, sync, optimizer=optimizer) or {"steps": 0})["steps"]
    if not first:
        thinwire.save_checkpoint(folder, sync, optimizer=optimizer)
    try:
        for step in range(first + 1, STEPS + 1):
            x = torch.randn(8, 64, generator=torch.Generator().manual_seed(WORKERS * step + rank))
            optimizer.zero_grad()
            (model(x) - x).square().mean().backward()
            optimizer.step()
            if fault and fault[1:3] == (rank, step):
                Path(f"{folder}.struck").write_text(str(time.time()))
                strike(fault[0])
                if "saving" in fault[0]:
                    mock.patch("torch.save", save_half).start()
            if step % SAVE_EVERY == 0:
                thinwire.save_checkpoint(folder, sync, optimizer=optimizer)
        sync.finish()
        report.send({"weights": checksum(model.parameters())})
    except thinwire.PeerLost as error:
        whole = all(tensor.isfinite().all() for tensor in model.state_dict().values())
        report.send(
            {"lost": error.rank, "at": time.time(), "whole": whole and bool(sync.state_dict())}
        )


def host(rank: int, root: str, seeds: list[int]) -> list[dict]:
    """Forks a process for each attempt, and meets the other hosts through files between them."""
    warm_up()
    thinwire.attach, thinwire.save_checkpoint  # noqa: B018 - Imported once, before the forks.
    context, attempts = multiprocessing.get_context("fork"), 0

    def attempt(name: str, pattern: str, fault=None) -> dict:
        nonlocal attempts
        attempts += 1
        while "UP" not in subprocess.getoutput("ip link show eth0"):
            time.sleep(0.05)
        Path(root, f"ready-{attempts}-{rank}").touch()
        while not all(Path(root, f"ready-{attempts}-{r}").exists() for r in range(WORKERS)):
            time.sleep(0.02)
        os.environ["MASTER_PORT"] = str(20000 + attempts)
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=train, args=(rank, Path(root, name), pattern, fault, theirs))
        child.start()
        child.join(PATIENCE)
        hung = child.is_alive()
        child.kill()
        return {"hung": hung} | (ours.recv() if ours.poll() else {})

    expected = {pattern: attempt(pattern, pattern)["weights"] for pattern in ("multicast", "merge")}
    rows = []
    for seed in seeds:
        fault = fault_of(seed)
        first = last = attempt(str(seed), fault[3], fault)
        if "brief" not in fault[0]:
            last = attempt(str(seed), fault[3])
        rows.append(first | {"hung": first["hung"] or last["hung"]})
        rows[-1]["same"] = last.get("weights") == expected[fault[3]]
    return rows


def main() -> None:
    count, first = [*map(int, sys.argv[1:]), *[100, 0][len(sys.argv) - 1 :]]
    seeds, problems, delays = list(range(first, first + count)), Counter(), []
    with tempfile.TemporaryDirectory() as root:
        ranks = on_ranks(switched(WORKERS, 20e6, 20e6), host, root, seeds)
        for seed, rows in zip(seeds, zip(*ranks, strict=True), strict=True):
            kind, victim, *_ = fault_of(seed)
            struck = float(Path(root, f"{seed}.struck").read_text())
            survivors = [row for r, row in enumerate(rows) if r != victim and "brief" not in kind]
            delays += [row["at"] - struck for row in survivors if "at" in row]
            found = {
                "hangs": any(row["hung"] for row in rows),
                "other weights": not all(row["same"] for row in rows),
                "wrong rank named": any(row.get("lost") != victim for row in survivors),
                "broken state": not all(row.get("whole", True) for row in rows),
                "unreadable": not all(map(readable, Path(root, str(seed)).glob("*.pt"))),
            }
            problems.update(found)
            if any(found.values()):
                print(f"seed {seed}, {fault_of(seed)}: {rows}")
    print(f"{count} faults: {dict(problems)}")
    print(f"with timeout={TIMEOUT:g}, the slowest survivor raised after {max(delays):.2f} s")
    sys.exit(any(problems.values()))


def readable(path: Path) -> bool:
    try:
        return "sync" in torch.load(path)
    except Exception:
        return False


if __name__ == "__main__":
    run(main)
