"""Recorded results: a file for each benchmark, with a line of JSON for each measurement."""

import json
from pathlib import Path

FOLDER = Path(__file__).with_name("recorded")


def read(name: str, folder: Path = FOLDER) -> list[dict]:
    path = folder / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def append(name: str, row: dict, folder: Path = FOLDER) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{name}.jsonl").open("a") as file:
        file.write(json.dumps(row, separators=(",", ":")) + "\n")
