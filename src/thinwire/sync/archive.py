"""Files of tensors that are written whole or not at all, checked, and read in little memory."""

import ctypes
import mmap
import os
import re
import sys
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.serialization import config

from thinwire.errors import ThinwireError
from thinwire.weights.pieces import pieces

_IN_PLACE = re.compile(r".*[^_]_|__setitem__")


class Damaged(Exception):
    """The file is not what was saved."""


def save(contents: Any, file: IO[bytes]) -> None:
    """`torch.save`, with the checksums that a program may have turned off."""
    with config.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
        torch.save(contents, file)


def save_atomically(contents: Any, path: Path, partial: Path) -> None:
    """`save`, through the file `partial`, so that no power cut can leave half a file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # The latter is how torch's writer fails.
        with suppress(OSError):
            partial.unlink()
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise ThinwireError(f"cannot save {path}: {cause}. Earlier files are intact.") from None


def check(file: Path | IO[bytes]) -> None:
    """Raise unless every record matches its checksum, which `torch.load` does not look at."""
    with zipfile.ZipFile(file) as archive:
        saved_with_checksums = any(record.CRC for record in archive.infolist())
        if saved_with_checksums and (record := archive.testzip()):
            raise Damaged(f"{record} fails its checksum")


class Reader(TorchFunctionMode):
    """Maps files into memory. Within `with reader:`, what has been read of them is let go again.

    So any `load_state_dict` that copies from the files' tensors holds only a piece at a time.
    """

    def __init__(self) -> None:
        super().__init__()
        # For each file, its range of addresses, and the storages that keep it mapped.
        self._files: list[tuple[range, list[torch.UntypedStorage]]] = []

    def read(self, file: Path | IO[bytes]) -> Any:
        """What was saved. An open file cannot be mapped, and is read whole."""
        if not isinstance(file, Path):
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        storages: list[torch.UntypedStorage] = []

        def stay(storage: Any, _device: str) -> Any:
            storages.append(storage)
            return storage

        contents = torch.load(file, map_location=stay, weights_only=True, mmap=True)
        self._track([storage for storage in storages if storage.nbytes()])
        return contents

    def read_bytes(self, file: IO[bytes]) -> torch.Tensor:
        """All of a file that is not empty."""
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        data = torch.frombuffer(mapping, dtype=torch.uint8)
        self._track([data.untyped_storage()])
        return data

    def _track(self, storages: list[torch.UntypedStorage]) -> None:
        if storages:
            start = min(storage.data_ptr() for storage in storages)
            end = max(storage.data_ptr() + storage.nbytes() for storage in storages)
            self._files.append((range(start - start % mmap.PAGESIZE, end), storages))

    def _span_of(self, value: Any) -> range | None:
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return None
        return next((span for span, _ in self._files if value.data_ptr() in span), None)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        written = args[0] if args and _IN_PLACE.fullmatch(func.__name__) else kwargs.get("out")
        if span := self._span_of(written):  # Letting go of its pages would undo the write.
            self._files = [file for file in self._files if file[0] != span]
        spans = set(filter(None, map(self._span_of, args)))
        if spans and func is torch.Tensor.copy_ and _can_be_cut(*args[:2]):
            for target, source in pieces(args[0].detach(), args[1].detach()):
                target.copy_(source)
                _let_go(spans)
            return args[0]
        result = func(*args, **kwargs)
        _let_go(spans)
        return result


def _can_be_cut(target: torch.Tensor, source: torch.Tensor) -> bool:
    plain = type(target.detach()) is torch.Tensor and target.layout == torch.strided
    return plain and not target.is_quantized and target.shape == source.shape


def _let_go(spans: set[range]) -> None:
    """Drop mapped pages from this process. The next read of one fetches it from the file."""
    if sys.platform != "win32":
        for span in spans:
            _madvise(ctypes.c_void_p(span.start), ctypes.c_size_t(len(span)), mmap.MADV_DONTNEED)


if sys.platform != "win32":
    _madvise = ctypes.CDLL(None).madvise
