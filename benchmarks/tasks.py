"""What the accuracy benchmarks train. A task makes each rank's model, optimizer and steps.

Images go through the model in bfloat16 autocast. Weights, gradients and updates are float32.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from thinwire.lab.data import load_dataset
from thinwire.lab.models import Transformer
from thinwire.lab.recipe import Recipe, warm_cosine
from thinwire.lab.settings import Settings

TEXT = "tinyshakespeare.txt"
_seeding = threading.Lock()
_images = cache(load_dataset)


class Images(Recipe):
    """`thinwire train`'s recipe. Its score is the test accuracy."""

    def __init__(self, task: Task, data: Path, seed: int, rank: int) -> None:
        settings = replace(task.settings, seed=seed)
        super().__init__(settings, _images(settings.dataset, data), rank, task.workers)

    def step(self, number: int, forward: Callable | None = None) -> Tensor:
        return super().step(number, torch.autocast("cpu")(forward or self.model.__call__))

    def score(self) -> float:
        with torch.autocast("cpu"):
            return super().score()


class Skewed(Images):
    """Four fifths of the images are dealt to the ranks by label, and the rest at random."""

    def __init__(self, task: Task, data: Path, seed: int, rank: int) -> None:
        super().__init__(task, data, seed, rank)
        labels = self._data.train.labels.numpy()
        order = np.random.default_rng(seed).permutation(len(labels))
        mixed, rest = np.split(order, [len(order) // 5])
        parts = mixed, rest[np.argsort(labels[rest], kind="stable")]
        shard = np.concatenate([np.array_split(part, task.workers)[rank] for part in parts])
        batch, random = task.settings.batch, np.random.default_rng((seed, rank))
        epochs = task.settings.steps * batch // len(shard) + 1
        self._order = np.concatenate([random.permutation(shard) for _ in range(epochs)])
        self._scoring = False

    def indices(self, number: int) -> list[int]:
        if self._scoring:  # BatchNorm's statistics must be of all labels.
            return super().indices(number)
        return self._order[number * self._settings.batch :][: self._settings.batch].tolist()

    def score(self) -> float:
        self._scoring = True
        return super().score()


class Constant(Images):
    """The learning rate never changes."""

    def rate(self, number: int) -> float:
        return self._lr


class Language:
    """A transformer with tied weights learns letters under AdamW. Its score is a held-out loss."""

    CONTEXT = 32

    def __init__(self, task: Task, data: Path, seed: int, rank: int) -> None:
        letters, text = _text(data / TEXT)
        self._seen, self._unseen = text.tensor_split([len(text) * 9 // 10])
        self._task, self._random = task, torch.Generator().manual_seed(1000 * seed + rank)
        with _seeding:
            torch.manual_seed(seed)
            self.model = Transformer(len(letters), 64, 2, 4, self.CONTEXT)
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def _loss(self, forward: Callable, text: Tensor, batch: int, random: torch.Generator) -> Tensor:
        starts = torch.randint(len(text) - self.CONTEXT, (batch, 1), generator=random)
        rows = text[starts + torch.arange(self.CONTEXT + 1)]
        return functional.cross_entropy(forward(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())

    def step(self, number: int, forward: Callable | None = None) -> Tensor:
        settings = self._task.settings
        self.optimizer.param_groups[0]["lr"] = settings.lr * warm_cosine(number, settings.steps)
        self.optimizer.zero_grad()
        loss = self._loss(forward or self.model, self._seen, settings.batch, self._random)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    @torch.no_grad()
    def score(self) -> float:
        return self._loss(self.model, self._unseen, 1024, torch.Generator().manual_seed(0)).item()


@cache
def _text(path: Path) -> tuple[Tensor, Tensor]:
    return torch.tensor(list(path.read_bytes())).unique(return_inverse=True)


@dataclass(frozen=True)
class Task:
    kind: type
    settings: Settings
    workers: int = 4
    scored_at: range | tuple = ()
    """Steps after which the shared weights are scored, besides the last."""

    def learner(self, data: Path, seed: int, rank: int) -> Images | Language:
        return self.kind(self, data, seed, rank)


def _paper(model: str, dataset: str, steps: int) -> Task:
    scored_at = (*range(steps // 5, steps, steps // 5), steps - 100, steps - 50)
    return Task(Constant, Settings(model, dataset, steps=steps, batch=64, lr=0.005), 2, scored_at)


_SHORT = Settings(dataset="cifar10")
_LONG = replace(_SHORT, steps=5000, augment=True)
TASKS = {
    "short": Task(Images, _SHORT, scored_at=range(600, 1200, 100)),
    "skewed": Task(Skewed, _SHORT),
    "sixteen": Task(Images, replace(_SHORT, steps=300, batch=16), 16),
    "long": Task(Images, _LONG),
    "long-adamw": Task(Images, replace(_LONG, optimizer="adamw")),
    "language": Task(Language, Settings(steps=600, batch=8, lr=3e-3), 4, range(100, 600, 100)),
    "alexnet-mnist": _paper("alexnet", "mnist", 2000),
    "resnet20-mnist": _paper("resnet20", "mnist", 4500),
    "alexnet-cifar10": _paper("alexnet", "cifar10", 7000),
    "resnet20-cifar10": _paper("resnet20", "cifar10", 9000),
}
