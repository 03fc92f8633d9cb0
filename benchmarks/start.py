"""What it costs to begin, with warm caches: a first `attach`, and each command's shortest use.

python benchmarks/start.py
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import Job, on_ranks, run, seconds

import thinwire
from thinwire.lab.launch import run_local

THINWIRE = [sys.executable, "-m", "thinwire"]
COMMANDS = [
    "--help",
    "plan net.toml --bytes 10000",
    "emulate --workers 2 --link 10mbit -- true",
    "train --workers 2 --steps 1 --quiet --out run",
    "report run --out report.html",
]


def first_attach(rank: int) -> float:
    """With its imports and the loading of its kernels, and a probe of the loopback."""
    job = Job("resnet8", 32, rank)
    return seconds(lambda: thinwire.attach(job.model, job.optimizer))


def main() -> None:
    print(f"{max(on_ranks(2, first_attach)):.2f} s: the first attach")
    with tempfile.TemporaryDirectory() as folder:
        probe = [*THINWIRE, "probe", "--out", str(Path(folder, "net.toml"))]
        print(f"{seconds(lambda: run_local(probe, 2, {})):.2f} s: probe")
        call = partial(subprocess.run, cwd=folder, check=True, capture_output=True)
        for command in COMMANDS:
            print(f"{seconds(partial(call, [*THINWIRE, *command.split()])):.2f} s: {command}")


if __name__ == "__main__":
    run(main)
