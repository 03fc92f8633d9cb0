"""Recorded results: a file for each benchmark, with a line of JSON for each measurement."""

import json
import re
from operator import itemgetter
from pathlib import Path

FOLDER = Path(__file__).with_name("recorded")

# The paper's four settings, with the ratio that it reports for each.
PAPER = {
    "alexnet-mnist": 29.3,
    "resnet20-mnist": 37.2,
    "alexnet-cifar10": 29.3,
    "resnet20-cifar10": 37.2,
}
PAPER_METHODS = "ddp", "register:gamma=0.004", "attach:ratio=1000"

NAMES = {
    "attach": "thinwire",
    "ddp": "DDP",
    "fp16": "fp16",
    "powersgd": "PowerSGD",
    "local": "Local SGD",
    "dgc": "DGC",
    "diloco": "DiLoCo",
    "sparseloco": "SparseLoCo",
}
FAMILIES = list(NAMES)
MODELS = {
    "resnet8": "ResNet-8",
    "resnet18": "ResNet-18",
    "resnet20": "ResNet-20",
    "alexnet": "AlexNet",
    "letters": "Small transformer",
    "transformer": "Transformer",
}


def read(name: str, folder: Path = FOLDER) -> list[dict]:
    path = folder / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def append(name: str, row: dict, folder: Path = FOLDER) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{name}.jsonl").open("a") as file:
        file.write(json.dumps(row, separators=(",", ":")) + "\n")


def latest(name: str, *keys: str) -> dict:
    """The last row for each value of these keys."""
    return {itemgetter(*keys)(row): row for row in read(name)}


def runs_of(task: str) -> dict[str, list[dict]]:
    """The accuracy runs of a task, by method and then by seed."""
    found: dict[str, list[dict]] = {}
    for run in sorted(read("accuracy"), key=itemgetter("seed")):
        if run["task"] == task:
            found.setdefault(run["method"], []).append(run)
    return found


def family(method: str) -> str:
    return method.split(":")[0]


def order(method: str) -> tuple:
    """DDP, then ours, and then the other peers, each by its numbers."""
    kinds = ["ddp", "attach", "register", *FAMILIES[2:]]
    words = re.sub(r"[\d.]", "", method)
    return kinds.index(family(method)), words, [*map(float, re.findall(r"\d[\d.]*", method))]


def label(method: str) -> str:
    kind, *words = method.split(":")
    if kind in ("attach", "register"):
        return f"{kind}({', '.join(words)})"
    return " ".join([NAMES.get(kind, kind), ", ".join(words)]).strip()


def setting(task: str) -> str:
    """The title of one of the paper's settings."""
    model, dataset = task.split("-")
    return f"{MODELS[model]}, {dataset.upper().replace('10', '-10')}"
