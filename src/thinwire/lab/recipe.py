"""How the lab trains and scores a classifier, whatever keeps the ranks in step."""

import math
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.swa_utils import update_bn

from thinwire.lab.data import Dataset, load_dataset
from thinwire.lab.models import build_model
from thinwire.lab.settings import OPTIMIZERS, Settings

_WARM_UP, _SHIFT, _STATISTICS_BATCHES = 50, 4, 30
_seeding = threading.Lock()  # Simulated ranks share the global generator.


def load_data(settings: Settings) -> Dataset:
    return load_dataset(settings.dataset, Path(settings.data) if settings.data else None)


def warm_cosine(number: int, steps: int) -> float:
    """The share of the peak learning rate that step `number` of `steps` takes."""
    warm_up = min(_WARM_UP, steps // 10 + 1)
    decay = (1 + math.cos(math.pi * max(number - warm_up, 0) / max(steps - warm_up, 1))) / 2
    return min((number + 1) / warm_up, decay)


class Recipe:
    """One rank's model, optimizer and batches. All of a step follows from its number."""

    def __init__(self, settings: Settings, data: Dataset, rank: int, workers: int) -> None:
        self._settings, self._data, self._rank, self._workers = settings, data, rank, workers
        with _seeding:
            torch.manual_seed(settings.seed)
            self.model = build_model(settings.model, *data.train.images.shape[1:3])
        parameters = self.model.to(settings.device).parameters()
        self._lr = settings.lr or OPTIMIZERS[settings.optimizer]
        if settings.lr is None and settings.model == "alexnet":
            self._lr /= 4  # It has no normalisation layers.
        self.optimizer = (
            torch.optim.SGD(parameters, self._lr, momentum=0.9, weight_decay=5e-4)
            if settings.optimizer == "sgd"
            else torch.optim.AdamW(parameters, self._lr)
        )

    def rate(self, number: int) -> float:
        """The learning rate of step `number`."""
        return self._lr * warm_cosine(number, self._settings.steps)

    def indices(self, number: int) -> list[int]:
        """Which training images this rank has in step `number`."""
        settings, count = self._settings, len(self._data.train)
        first = (number * self._workers + self._rank) * settings.batch
        places = [divmod(at, count) for at in range(first, first + settings.batch)]
        return [_shuffled(count, settings.seed, epoch)[at] for epoch, at in places]

    def step(self, number: int, forward: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Take step `number`, through the wrapper `forward` if there is one. Returns the loss."""
        self.optimizer.param_groups[0]["lr"] = self.rate(number)
        images, labels = self._batch(number, self._settings.augment)
        self.optimizer.zero_grad()
        loss = functional.cross_entropy((forward or self.model)(images), labels)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    @torch.no_grad()
    def score(self) -> float:
        """The test accuracy, once BatchNorm's statistics have been taken for the final weights."""
        update_bn((self._batch(n, False) for n in range(_STATISTICS_BATCHES)), self.model)
        return self.accuracy(len(self._data.test))

    @torch.no_grad()
    def accuracy(self, count: int) -> float:
        """On the first `count` test images, with the model as it is."""
        self.model.eval()
        images, labels, right = self._data.test.images[:count], self._data.test.labels[:count], 0
        for batch, truth in zip(images.split(250), labels.split(250), strict=True):
            right += int((self.model(self._inputs(batch)).argmax(1).cpu() == truth).sum())
        self.model.train()
        return right / len(labels)

    def _inputs(self, images: Tensor) -> Tensor:
        # Convolutions are a fifth quicker on a CPU in this layout.
        images = self._data.normalise(images.to(self._settings.device))
        return images.contiguous(memory_format=torch.channels_last)

    def _batch(self, number: int, augment: bool) -> tuple[Tensor, Tensor]:
        settings, train, index = self._settings, self._data.train, self.indices(number)
        images = self._inputs(train.images[index])
        if augment:
            first = (number * self._workers + self._rank) * settings.batch
            images = _augmented(images, (settings.seed, first), flip=settings.dataset == "cifar10")
        return images, train.labels[index].to(settings.device)


@lru_cache(maxsize=4)
def _shuffled(count: int, seed: int, epoch: int) -> list[int]:
    return np.random.default_rng((seed, epoch)).permutation(count).tolist()


def _augmented(images: Tensor, seed: tuple[int, int], flip: bool) -> Tensor:
    rng, size = np.random.default_rng(seed), images.shape[-1]
    shift = max(size * _SHIFT // 32, 1)
    shifted = []
    for image in functional.pad(images, [shift] * 4):
        top, left = rng.integers(2 * shift + 1, size=2)
        crop = image[:, top : top + size, left : left + size]
        shifted.append(crop.flip(-1) if flip and rng.random() < 0.5 else crop)
    return torch.stack(shifted).contiguous(memory_format=torch.channels_last)
