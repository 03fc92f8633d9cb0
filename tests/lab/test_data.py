import gzip
import hashlib
import io
import struct
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from thinwire.errors import InputError
from thinwire.lab import data, download
from thinwire.lab.data import load_dataset
from thinwire.lab.download import Download

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(256, size=(6, 28, 28), dtype=np.uint8)
PHOTOS = RANDOM.integers(256, size=(6, 3, 32, 32), dtype=np.uint8)
LABELS = bytes([3, 1, 4, 1, 5, 9])
MNIST = {
    "train-images-idx3-ubyte": struct.pack(">4I", 2051, 4, 28, 28) + IMAGES[:4].tobytes(),
    "train-labels-idx1-ubyte": struct.pack(">2I", 2049, 4) + LABELS[:4],
    "t10k-images-idx3-ubyte": struct.pack(">4I", 2051, 2, 28, 28) + IMAGES[4:].tobytes(),
    "t10k-labels-idx1-ubyte": struct.pack(">2I", 2049, 2) + LABELS[4:],
}
BATCHES = [*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"]
CIFAR = {name: LABELS[n : n + 1] + PHOTOS[n].tobytes() for n, name in enumerate(BATCHES)}
FILES = {"mnist": MNIST, "cifar10": CIFAR}


def zipped(files):
    return {f"{name}.gz": gzip.compress(content) for name, content in files.items()}


def archived(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in sorted(files.items(), reverse=True):
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return {"cifar-10-binary.tar.gz": buffer.getvalue()}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def assert_intact(name, dataset):
    images = torch.cat([dataset.train.images, dataset.test.images])
    labels = torch.cat([dataset.train.labels, dataset.test.labels])
    assert (images.dtype, labels.dtype) == (torch.uint8, torch.int64)
    assert np.array_equal(images, IMAGES[:, None] if name == "mnist" else PHOTOS)
    assert labels.tolist() == list(LABELS)
    assert len(dataset.test) == (2 if name == "mnist" else 1)


@pytest.mark.parametrize(
    ("name", "place", "pack"),
    [
        ("mnist", "", dict),
        ("mnist", "raw", zipped),
        ("mnist", "MNIST/raw", zipped),
        ("cifar10", "", zipped),
        ("cifar10", "cifar-10-batches-bin", dict),
        ("cifar10", "", archived),
    ],
)
def test_official_layouts(tmp_path, name, place, pack):
    write(tmp_path / place, pack(FILES[name]))
    assert_intact(name, load_dataset(name, tmp_path))


@pytest.mark.parametrize(
    ("name", "file", "content", "reason"),
    [
        ("mnist", "train-images-idx3-ubyte", b"", "no data"),
        ("mnist", "train-images-idx3-ubyte", b"<html>Not found, sorry</html>", "header"),
        ("mnist", "t10k-images-idx3-ubyte", MNIST["t10k-images-idx3-ubyte"][:-1], "promises"),
        ("mnist", "t10k-images-idx3-ubyte", gzip.compress(bytes(99))[:-9], "unpacked"),
        ("mnist", "t10k-labels-idx1-ubyte", MNIST["train-labels-idx1-ubyte"], "4 labels for 2"),
        ("mnist", "t10k-labels-idx1-ubyte", struct.pack(">2I2B", 2049, 2, 0, 10), "label 10"),
        ("cifar10", "data_batch_3.bin", bytes(3000), "records"),
        ("cifar10", "test_batch.bin", b"\xff" * 3073, "label 255"),
    ],
    ids=range(8),
)
def test_damage_is_named(tmp_path, name, file, content, reason):
    write(tmp_path, FILES[name] | {file: content})
    with pytest.raises(InputError, match=f"{file} is damaged.*{reason}"):
        load_dataset(name, tmp_path)


def test_missing_files_are_named(tmp_path):
    with pytest.raises(InputError, match=r"train-images-idx3-ubyte.*not a folder"):
        load_dataset("mnist", tmp_path / "absent")
    some = {name: CIFAR[name] for name in BATCHES[:-1]}
    for place, files in (("plain", some), ("tar", archived(some))):
        write(tmp_path / place, files)
        with pytest.raises(InputError, match=r"test_batch\.bin"):
            load_dataset("cifar10", tmp_path / place)
    with pytest.raises(InputError, match=r"'imagenet'.*mnist"):
        load_dataset("imagenet", tmp_path)


def test_pickles_are_refused(tmp_path):
    write(tmp_path / "cifar-10-batches-py", {"data_batch_1": b"unread"})
    for folder in (tmp_path, tmp_path / "cifar-10-batches-py"):
        with pytest.raises(InputError, match=r"pickles.*cifar-10-binary"):
            load_dataset("cifar10", folder)


def test_a_file_that_unpacks_too_large_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "LARGEST_FILE", 1000)
    write(tmp_path, zipped(MNIST))
    with pytest.raises(InputError, match="more than 1,000 bytes"):
        load_dataset("mnist", tmp_path)


def test_digits_are_split_the_same_way_and_normalised():
    first, second = load_dataset("digits", None), load_dataset("digits", None)
    assert first.train.images.shape == (1438, 1, 8, 8)
    assert set(first.test.labels.tolist()) == set(range(10))
    assert torch.equal(first.test.images, second.test.images)
    values = first.normalise(first.train.images)
    assert values.dtype == torch.float32
    assert [values.mean(), values.std()] == pytest.approx([0, 1], abs=0.01)


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    """Serves both data sets on loopback. A file set to None is never answered."""
    published = {"mnist": zipped(MNIST), "cifar10": archived(CIFAR)}
    files, requests, ended = published["mnist"] | published["cifar10"], [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(name := self.path[1:])
            if name not in files:
                self.send_error(404)
            elif files[name] is None:
                ended.wait()
            else:
                self.send_response(200)
                self.end_headers()
                self.wfile.write(files[name])

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        downloads = {
            name: [
                Download(f"{url}/{file}", len(content), hashlib.sha256(content).hexdigest())
                for file, content in contents.items()
            ]
            for name, contents in published.items()
        }
        monkeypatch.setattr(data, "DOWNLOADS", downloads)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield SimpleNamespace(files=files, requests=requests)
        ended.set()
        server.shutdown()


@pytest.mark.parametrize("name", FILES)
def test_ranks_share_one_download(publisher, name):
    with ThreadPoolExecutor(4) as ranks:
        for dataset in ranks.map(load_dataset, [name] * 4, [None] * 4):
            assert_intact(name, dataset)
    assert len(publisher.requests) == len(data.DOWNLOADS[name])


def test_a_folder_is_never_downloaded_into(publisher, tmp_path):
    with pytest.raises(InputError, match="cannot find"):
        load_dataset("mnist", tmp_path)
    assert not publisher.requests


@pytest.mark.parametrize("reason", ["checksum", "404", "timed out"])
def test_a_failed_download_leaves_nothing(publisher, tmp_path, monkeypatch, reason):
    file = "cifar-10-binary.tar.gz"
    good = publisher.files.pop(file)
    with monkeypatch.context() as patch:
        if reason == "checksum":
            publisher.files[file] = good[:-1]
        elif reason == "timed out":
            publisher.files[file] = None
            patch.setattr(download, "TIMEOUT", 0.1)
        with pytest.raises(InputError, match=f"{file}.*{reason}"):
            load_dataset("cifar10", None)
    assert not list(tmp_path.rglob("*.gz"))
    publisher.files[file] = good
    assert_intact("cifar10", load_dataset("cifar10", None))
