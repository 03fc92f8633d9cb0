"""Checked downloads into the user's cache folder."""

import hashlib
import http.client
import os
import sys
import tempfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from thinwire.errors import InputError

TIMEOUT = 30.0  # Seconds of silence from the server.


@dataclass(frozen=True)
class Download:
    """A published file, with its length in bytes."""

    url: str
    size: int
    sha256: str


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "thinwire"


def fetch(download: Download, folder: Path) -> None:
    """Put the file in `folder`, unless it is there. It appears whole and checked, or not at all."""
    path = folder / download.url.rpartition("/")[2]
    if path.exists():
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Ranks on one machine share its slow link: one downloads, and the others wait for it.
        with FileLock(folder / ".lock"), tempfile.TemporaryDirectory(dir=folder) as scratch:
            if not path.exists():
                partial = Path(scratch, path.name)
                _receive(download, partial)
                partial.replace(path)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"cannot download {download.url} to {folder}: {error}. "
            "Fetch the data yourself, and give its folder with --data"
        ) from error


def _receive(download: Download, path: Path) -> None:
    print(f"Downloading {download.url} ({download.size / 1e6:.1f} MB)", file=sys.stderr)
    digest = hashlib.sha256()
    with urllib.request.urlopen(download.url, timeout=TIMEOUT) as response, path.open("wb") as file:
        while file.tell() <= download.size and (block := response.read(1 << 16)):
            digest.update(block)
            file.write(block)
    if digest.hexdigest() != download.sha256:
        raise OSError("what arrived does not match the file's checksum")
