"""Reads a run folder, finished or not, and checks what is in it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError, field_validator

from thinwire.errors import InputError
from thinwire.lab.settings import FORMAT, RunFolder, Settings
from thinwire.route.plan import Plan
from thinwire.route.topology import Topology


class Row(BaseModel):
    step: int
    seconds: float
    ratio: float
    bytes_sent: int
    loss: float | None = None
    accuracy: float | None = None


class Record(BaseModel):
    workers: int
    settings: Settings
    result: Row | None

    @field_validator("settings", mode="before")
    @classmethod
    def _nest(cls, flat: object) -> object:
        """The record has the exchange's settings beside the others."""
        return flat | {"exchange": flat} if isinstance(flat, dict) else flat


class Histogram(BaseModel):
    """`counts` are of even bins from -`reach` to `reach`."""

    reach: float
    counts: list[int]
    within_sigma: float


class Layer(BaseModel):
    size: int
    sigma: float
    entropy: float
    threshold: float
    density: float
    bytes: float
    gradient: Histogram
    residual: Histogram


class Overlap(BaseModel):
    U: float
    L: float
    m: float
    E: float
    transfers: int


class Details(BaseModel):
    reason: str
    layers: dict[str, Layer]
    schedule: list[Overlap]
    network: Topology
    plan: Plan


class Span(BaseModel):
    """An event of the timeline. Times are in microseconds."""

    name: str
    ph: str
    pid: int
    ts: int = 0
    dur: int = 0
    args: dict[str, Any]


@dataclass(frozen=True)
class Run:
    name: str
    record: Record
    rows: list[Row]
    details: Details | None
    spans: list[Span]

    @property
    def last(self) -> Row | None:
        return self.record.result or (self.rows[-1] if self.rows else None)

    @property
    def overlap(self) -> Overlap | None:
        """That of the step with the median efficiency."""
        steps = sorted(self.details.schedule, key=lambda step: step.E) if self.details else []
        return steps[len(steps) // 2] if steps else None


class _Versioned(BaseModel):
    format: int


class _Timeline(BaseModel):
    traceEvents: list[Span]


def read_run(path: Path, name: str) -> Run:
    folder = RunFolder(path)
    if not folder.record.is_file():
        raise InputError(f"{path} is not a run folder: it has no {folder.record.name}")
    if (version := _read(folder.record, _Versioned).format) > FORMAT:
        raise InputError(f"{path} has format {version}, from a newer thinwire: upgrade to read it")
    # A run that is under way may have written half of its last line.
    lines = _bytes(folder.metrics).split(b"\n")[:-1] if folder.metrics.exists() else []
    return Run(
        name,
        _read(folder.record, Record),
        [
            _parse(line, Row, f"{folder.metrics}, line {number}")
            for number, line in enumerate(lines, 1)
            if line.strip()
        ],
        _read(folder.details, Details) if folder.details.exists() else None,
        _read(folder.timeline, _Timeline).traceEvents if folder.timeline.exists() else [],
    )


def _bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _read[T: BaseModel](path: Path, kind: type[T]) -> T:
    return _parse(_bytes(path), kind, str(path))


def _parse[T: BaseModel](data: bytes, kind: type[T], source: str) -> T:
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise InputError(f"{source} is damaged: {cause}") from None
