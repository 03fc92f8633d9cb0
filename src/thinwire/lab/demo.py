"""Trains one network twice on the same slow links: with dense DDP, and with thinwire."""

import json
import sys
from pathlib import Path
from typing import Any

from thinwire.errors import ThinwireError
from thinwire.lab.emulator import emulate, switched
from thinwire.lab.launch import run_local
from thinwire.lab.settings import RunFolder

WORKERS, RATE, STEPS, RATIO = 4, 20e6, 50, 100


def run_method(method: str, folder: Path, shaped: bool) -> dict[str, Any]:
    """The result of `thinwire train` with one method."""
    command = [sys.executable, "-m", "thinwire", "train", "--quiet", "--out", str(folder)]
    command += ["--method", method, "--steps", str(STEPS), "--ratio", str(RATIO)]
    if shaped:
        code = emulate(switched(WORKERS, RATE, RATE), command)
    else:
        code = run_local(command, WORKERS)
    if code:
        raise ThinwireError(f"training with {method} failed, with exit code {code}")
    return json.loads(RunFolder(folder).record.read_text("utf-8"))["result"]
