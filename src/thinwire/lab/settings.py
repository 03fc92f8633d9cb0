"""What one `thinwire train` run does, and the folder in which it keeps its record."""

import hashlib
import itertools
import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from thinwire.errors import InputError
from thinwire.route.topology import Topology

METHODS = ("thinwire", "hook", "ddp")
OPTIMIZERS = {"sgd": 0.05, "adamw": 0.002}  # With each one's usual learning rate.
FORMAT = 1

# The settings that decide the result; the others may change when a run resumes. The name of a
# default folder follows from this order.
_EXPERIMENT = (
    *("model", "dataset", "method", "steps", "batch", "optimizer", "lr", "augment", "seed"),
    *("ratio", "rule", "pattern", "sync_every", "late"),
)


@dataclass(frozen=True)
class Exchange:
    """How the ranks keep in step. docs/commands.md describes each setting."""

    method: str = "thinwire"
    ratio: float | str = "auto"
    rule: str = "entropy"
    pattern: str = "auto"
    topology: str | None = None
    server: bool = False
    sync_every: int = 1
    late: bool = False
    timeout: float = 60.0
    insecure: bool = False

    def __post_init__(self) -> None:
        _check_choice("method", self.method, METHODS)
        if self.method != "thinwire" and (self.late or self.sync_every != 1):
            raise InputError("--late and --sync-every need --method thinwire")
        if self.server and self.topology:
            raise InputError("give --server or --topology, not both: a file can name a server")

    def keywords(self, workers: int) -> dict[str, Any]:
        """The options of `attach`."""
        names = "ratio", "rule", "pattern", "topology", "sync_every", "timeout", "insecure"
        keywords = {name: getattr(self, name) for name in names} | {"late": self.late or "auto"}
        if self.server:  # All links are alike, so their rate decides nothing.
            devices = [f"rank{rank}" for rank in range(workers)]
            keywords["topology"] = Topology.star(devices, "server", 10e6)
        return keywords


@dataclass(frozen=True)
class Settings:
    """What is trained, and how. docs/commands.md describes each setting."""

    model: str = "resnet8"
    dataset: str = "digits"
    data: str | None = None
    steps: int = 1200
    batch: int = 32
    optimizer: str = "sgd"
    lr: float | None = None
    augment: bool = False
    seed: int = 0
    device: str = "cpu"
    checkpoint_every: int = 500
    exchange: Exchange = field(default_factory=Exchange)

    def __post_init__(self) -> None:
        _check_choice("optimizer", self.optimizer, OPTIMIZERS)
        for name, least in (("steps", 1), ("batch", 2), ("seed", 0), ("checkpoint_every", 0)):
            if not least <= getattr(self, name) < 2**31:
                raise InputError(f"--{name.replace('_', '-')} must be from {least} to 2^31 - 1")
        if self.lr is not None and not 0 < self.lr < float("inf"):
            raise InputError(f"--lr must be above 0, not {self.lr}")

    @classmethod
    def of(cls, flat: Mapping[str, Any]) -> Settings:
        """From one value for each option of the command."""
        own = dict(flat)
        exchange = {f.name: own.pop(f.name) for f in fields(Exchange) if f.name in own}
        return cls(**own, exchange=Exchange(**exchange))

    @property
    def flat(self) -> dict[str, Any]:
        """One value for each option of the command, as a run's record has them."""
        own = asdict(self)
        exchange = own.pop("exchange")
        return own | exchange

    @property
    def experiment(self) -> dict[str, Any]:
        """The settings that decide the result."""
        return {name: self.flat[name] for name in _EXPERIMENT}


def _check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")


class RunFolder:
    """Rank 0 writes the record. Every rank keeps its checkpoints here, on its own machine."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record, self.metrics = path / "run.json", path / "metrics.jsonl"
        self.weights, self.checkpoints = path / "weights.pt", path / "checkpoints"
        self.timeline, self.finished = path / "timeline.json", path / "finished"
        self.details = path / "details.json"

    @classmethod
    def open(cls, settings: Settings, path: Path | None) -> RunFolder:
        """A folder that is new, or holds an unfinished run with these settings.

        The default name follows from the settings, so that the same command resumes.
        """
        if path is None:
            digest = hashlib.sha256(json.dumps(settings.experiment).encode()).hexdigest()[:6]
            name = f"{settings.model}-{settings.dataset}-{settings.exchange.method}-{digest}"
            paths = (Path("runs", name + f"-{n}" * (n > 1)) for n in itertools.count(1))
            path = next(path for path in paths if not cls(path).finished.exists())
        folder = cls(path)
        if folder.finished.exists():
            raise InputError(f"{path} holds a finished run: choose another --out")
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder {path}: {error.strerror}") from None
        if not folder.record.exists() and (folder.weights.exists() or folder.metrics.exists()):
            raise InputError(f"{path} holds files that are not of a run: choose another --out")
        return folder

    def begin(self, settings: Settings, workers: int, steps: int) -> None:
        """Start the record, or cut it back to the step that the run resumes from."""
        self.write(settings, workers, None)
        lines = self.metrics.read_text("utf-8").splitlines(True) if self.metrics.exists() else []
        kept = [line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= steps]
        self.metrics.write_text("".join(kept), "utf-8")

    def log(self, row: dict[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def write(self, settings: Settings, workers: int, result: dict[str, Any] | None) -> None:
        record = {"format": FORMAT, "workers": workers, "settings": settings.flat}
        self.record.write_text(json.dumps(record | {"result": result}, indent=2) + "\n", "utf-8")
