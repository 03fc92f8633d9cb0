"""Accuracy beside real bytes, for thinwire and its peers, and the paper's section 4.

    python benchmarks/accuracy.py --data DIR [TASK | TASK/METHOD | paper ...]

DIR holds CIFAR-10, MNIST and tinyshakespeare.txt. A run takes one core. It is recorded when it
ends and skipped from then on, so the command resumes, and several copies share the work.
"""

import argparse
import hashlib
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import records
from filelock import FileLock, Timeout
from records import PAPER, PAPER_METHODS
from tasks import TASKS
from training import train

# For each task, its methods. "*3" asks for three seeds.
_BOTH = """ddp fp16 attach:ratio=300 attach:ratio=1000 attach:ratio=3000 attach:ratio=1000:late=True
    attach:ratio=200:late=True powersgd:1 powersgd:2 powersgd:4 powersgd:8 local:2 local:4 local:10
    dgc:0.001 dgc:0.01 dgc:0.05 diloco:4:0.6:0.5 diloco:4:1.0:0.5 diloco:10:0.6:0.5
    diloco:10:1.0:0.5 sparseloco:2:0.1:1.0 sparseloco:4:0.03:1.0 sparseloco:4:0.1:1.0
    sparseloco:10:0.03:1.0 sparseloco:10:0.1:1.0"""
PLAN = {
    "short": f"""{_BOTH} attach:ratio=10000 attach:ratio=500:pattern=merge
        attach:ratio=100:sync_every=4 register:ratio=16""",
    "language": f"{_BOTH} attach:ratio=1 diloco:20:0.7:0.9",
    "skewed": """ddp attach:ratio=1000 attach:ratio=3000 powersgd:4 powersgd:8 local:4 dgc:0.01
        diloco:10:0.6:0.5 sparseloco:4:0.03:1.0 sparseloco:4:0.1:1.0 sparseloco:10:0.1:1.0""",
    "sixteen": """ddp attach:ratio=500:pattern=multicast attach:ratio=1000:pattern=multicast
        attach:ratio=100:pattern=merge attach:ratio=200:pattern=merge
        attach:ratio=500:pattern=merge""",
    "long": "ddp*3 attach:ratio=1000*3 attach:ratio=3000 attach:ratio=10000",
    "long-adamw": "ddp*3 attach:ratio=300*3 attach:ratio=1*3",
    **dict.fromkeys(PAPER, " ".join(PAPER_METHODS)),
}


def runs(names: list[str]) -> Iterator[tuple[str, str, int]]:
    for name in names or PLAN:
        for wanted in PAPER if name == "paper" else [name]:
            task, _, given = wanted.partition("/")
            for word in (given or PLAN[task]).split():
                method, _, seeds = word.partition("*")
                yield from ((task, method, seed) for seed in range(int(seeds or 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--records", type=Path, default=records.FOLDER)
    args = parser.parse_args()
    for task, method, seed in runs(args.names):
        row = {"task": task, "method": method, "seed": seed}
        digest = hashlib.sha256(f"{args.records.resolve()} {row}".encode()).hexdigest()[:16]
        with suppress(Timeout), FileLock(Path(tempfile.gettempdir(), f"{digest}.lock"), 0):
            if any(row.items() <= old.items() for old in records.read("accuracy", args.records)):
                continue
            began = time.process_time()
            row |= train(TASKS[task], method, args.data, seed)
            records.append("accuracy", row, args.records)
            print(
                f"{task}/{method}, seed {seed}: {row['score']} for {row['sent'] / 1e6:.2f} MB, "
                f"in {time.process_time() - began:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
