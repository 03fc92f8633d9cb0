"""Image data sets, read from the publishers' own file layouts."""

import gzip
import math
import struct
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor
lazy from sklearn.datasets import load_digits

from thinwire.errors import InputError, require_extra
from thinwire.lab.download import Download, cache_folder, fetch

CLASSES = 10
LARGEST_FILE = 256 << 20  # Bytes after decompression; the largest official file has 47 MB.

_MNIST = "https://storage.googleapis.com/cvdf-datasets/mnist"
_CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"
_CIFAR_BATCHES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
_CIFAR_RECORD = 1 + 3 * 32 * 32

DOWNLOADS = {
    "mnist": [
        Download(
            f"{_MNIST}/train-images-idx3-ubyte.gz",
            9_912_422,
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        ),
        Download(
            f"{_MNIST}/train-labels-idx1-ubyte.gz",
            28_881,
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        ),
        Download(
            f"{_MNIST}/t10k-images-idx3-ubyte.gz",
            1_648_877,
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        ),
        Download(
            f"{_MNIST}/t10k-labels-idx1-ubyte.gz",
            4_542,
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
    ],
    "cifar10": [
        Download(
            f"https://www.cs.toronto.edu/~kriz/{_CIFAR_ARCHIVE}",
            170_052_171,
            "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        )
    ],
}


@dataclass(frozen=True)
class Split:
    """uint8 `images` of shape (count, channels, size, size), and their int64 `labels`."""

    images: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Dataset:
    """Two splits, and each channel's mean and deviation on a scale from 0 to 1."""

    train: Split
    test: Split
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def normalise(self, images: Tensor) -> Tensor:
        """uint8 images as float32, with zero mean and unit variance over the training split."""
        mean = torch.tensor(self.mean, device=images.device).view(-1, 1, 1)
        deviation = torch.tensor(self.deviation, device=images.device).view(-1, 1, 1)
        return (images.float() / 255 - mean) / deviation


def load_dataset(name: str, folder: Path | None = None) -> Dataset:
    """Read a data set from `folder`. With no folder, download it to the user's cache first."""
    if name not in DATASETS:
        raise InputError(f"unknown data set {name!r}; choose from {', '.join(DATASETS)}")
    if folder is None:
        folder = cache_folder() / name
        for download in DOWNLOADS.get(name, []):
            fetch(download, folder)
    return DATASETS[name](Path(folder))


def _digits(_folder: Path) -> Dataset:
    require_extra("lab", "sklearn")
    digits = load_digits()
    images = torch.from_numpy(digits.images * (255 / 16)).round().byte()[:, None]
    labels = torch.from_numpy(digits.target).long()
    # NumPy promises that this legacy generator's stream never changes.
    order = torch.from_numpy(np.random.RandomState(0).permutation(len(labels)))
    parts = order.tensor_split([len(labels) // 5])
    test, train = (Split(images[part], labels[part]) for part in parts)
    return Dataset(train, test, mean=(0.305,), deviation=(0.376,))


def _mnist(folder: Path) -> Dataset:
    places = [folder / place for place in ("", "raw", "MNIST/raw", "MNIST", "mnist")]
    splits = []
    for part in ("train", "t10k"):
        image_file = _find(places, f"{part}-images-idx3-ubyte")
        label_file = _find(places, f"{part}-labels-idx1-ubyte")
        images, labels = _read_idx(image_file, (28, 28)), _read_idx(label_file, ())
        if len(images) != len(labels):
            raise _damaged(
                label_file, f"it has {len(labels)} labels for {len(images)} images in {image_file}"
            )
        _check_labels(labels, label_file)
        splits.append(_split(images[:, None], labels))
    return Dataset(splits[0], splits[1], mean=(0.1307,), deviation=(0.3081,))


def _read_idx(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """The items of an IDX file of bytes, each of which must have this shape."""
    data = _read(path)
    header = struct.Struct(f">{2 + len(shape)}I")
    if len(data) <= header.size:
        raise _damaged(path, "it holds no data")
    magic, count, *found = header.unpack_from(data)
    if magic != 0x801 + len(shape) or tuple(found) != shape:
        raise _damaged(path, "its header is not MNIST's")
    expected = header.size + count * math.prod(shape)
    if len(data) != expected:
        raise _damaged(path, f"it has {len(data):,} bytes, and its header promises {expected:,}")
    return np.frombuffer(data, np.uint8, offset=header.size).reshape(count, *shape)


def _cifar10(folder: Path) -> Dataset:
    batches = {}
    for path, data in _cifar_files(folder):
        if not data or len(data) % _CIFAR_RECORD:
            raise _damaged(path, f"{len(data):,} bytes do not make records of {_CIFAR_RECORD:,}")
        records = np.frombuffer(data, np.uint8).reshape(-1, _CIFAR_RECORD)
        _check_labels(records[:, 0], path)
        batches[path.name.removesuffix(".gz")] = records
    *first, last = (batches[name] for name in _CIFAR_BATCHES)
    train, test = (
        _split(records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0])
        for records in (np.concatenate(first), last)
    )
    return Dataset(train, test, mean=(0.4914, 0.4822, 0.4465), deviation=(0.2470, 0.2435, 0.2616))


def _cifar_files(folder: Path) -> Iterator[tuple[Path, bytes]]:
    places = [folder, folder / "cifar-10-batches-bin"]
    if not any(any(place.glob("*_batch*.bin*")) for place in places):
        if (folder / _CIFAR_ARCHIVE).exists():
            yield from _read_archive(folder / _CIFAR_ARCHIVE, _CIFAR_BATCHES)
            return
        pickles = ("data_batch_1", "cifar-10-batches-py", "cifar-10-python.tar.gz")
        if any((folder / name).exists() for name in pickles):
            raise InputError(
                f"{folder} has only CIFAR-10's Python batches. They are pickles, which can run "
                f"code, so thinwire does not open them: use {DOWNLOADS['cifar10'][0].url}"
            )
    for name in _CIFAR_BATCHES:
        path = _find(places, name)
        yield path, _read(path)


def _read_archive(path: Path, names: Sequence[str]) -> Iterator[tuple[Path, bytes]]:
    """The named members of a tar file. Nothing is written to disk."""
    missing = set(names)
    with _reading(path), tarfile.open(path) as archive:
        for member in archive:
            name = Path(member.name).name
            if name in missing and member.isfile() and (file := archive.extractfile(member)):
                missing.remove(name)
                yield path / name, _contents(file, path / name)
    if missing:
        raise _damaged(path, f"it lacks {min(missing)}")


def _find(places: Sequence[Path], name: str) -> Path:
    for place in places:
        for path in (place / name, place / f"{name}.gz"):
            with _reading(path):
                if path.is_file():
                    return path
    problem = "" if places[0].is_dir() else ", which is not a folder"
    raise InputError(f"cannot find {name} or {name}.gz in {places[0]}{problem}")


def _read(path: Path) -> bytes:
    with _reading(path), path.open("rb") as file:
        # Browsers unpack a download and keep its name, so the content decides.
        zipped = file.peek(2).startswith(b"\x1f\x8b")
        return _contents(gzip.GzipFile(fileobj=file) if zipped else file, path)


def _contents(file: IO[bytes] | gzip.GzipFile, path: Path) -> bytes:
    data = file.read(LARGEST_FILE + 1)
    if len(data) > LARGEST_FILE:
        raise _damaged(path, f"it holds more than {LARGEST_FILE:,} bytes")
    return data


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, tarfile.TarError) as error:
        raise _damaged(path, "it cannot be unpacked") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _check_labels(labels: np.ndarray, path: Path) -> None:
    if labels.max() >= CLASSES:
        raise _damaged(path, f"it has the label {labels.max()}, and there are {CLASSES} classes")


def _split(images: np.ndarray, labels: np.ndarray) -> Split:
    return Split(torch.from_numpy(images.copy()), torch.from_numpy(labels.astype(np.int64)))


def _damaged(path: Path, reason: str) -> InputError:
    return InputError(f"{path} is damaged: {reason}. Delete it and fetch it again")


DATASETS: dict[str, Callable[[Path], Dataset]] = {
    "mnist": _mnist,
    "cifar10": _cifar10,
    "digits": _digits,
}
