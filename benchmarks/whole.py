"""One whole run with default settings, to check that steps times a step's time is a run's time.

    python benchmarks/whole.py --data DIR

`thinwire train` runs the short yardstick on 4 emulated hosts at 1 Mbit/s, in float32.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import records
from harness import STEADY

from thinwire.lab.emulator import emulate, switched


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "thinwire", "train", "--dataset", "cifar10", "--quiet"]
        command += ["--data", data, "--out", out, "--checkpoint-every", "0"]
        if code := emulate(switched(4, 1e6, 1e6), command, STEADY):
            sys.exit(code)
        *rows, last = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
    seconds = {row["step"]: round(row["seconds"], 1) for row in rows}
    result = {
        "cell": "resnet8:4:1mbit",
        "accuracy": last["accuracy"],
        "ratio": round(last["ratio"]),
    }
    result |= {"early": seconds[200], "steps": seconds[1200], "whole": round(last["seconds"], 1)}
    print(result)
    records.append("whole", result)


if __name__ == "__main__":
    main()
