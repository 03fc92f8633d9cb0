"""Read a topology from TOML, CSV, GraphML or NetJSON."""

from importlib import import_module
from os import PathLike
from pathlib import Path

from thinwire.errors import InputError
from thinwire.route.files.draft import Draft
from thinwire.route.parts import keep_largest_part
from thinwire.route.topology import Topology
from thinwire.route.units import format_size, parse_rate

MOST_BYTES = 16_000_000
SUFFIXES = {  # and the module that reads each, imported on use: two of them need pydantic
    ".toml": "toml",
    ".csv": "table",
    ".tsv": "table",
    ".txt": "table",
    ".graphml": "graphml",
    ".xml": "graphml",
    ".json": "netjson",
    ".netjson": "netjson",
}


def read(
    path: str | PathLike[str],
    *,
    default_rate: float | str | None = None,
    largest_part: bool = False,
) -> Topology:
    """Read a UTF-8 file, whose suffix gives its format.

    `default_rate` is for links that have no capacity. `largest_part` drops the nodes outside the
    connected part that has the most workers.
    """
    file = Path(path)
    draft = Draft(parse_rate(default_rate) if isinstance(default_rate, str) else default_rate)
    try:
        if file.suffix.lower() not in SUFFIXES:
            raise InputError(f"a topology file's name ends in one of {', '.join(SUFFIXES)}")
        import_module(f"{__name__}.{SUFFIXES[file.suffix.lower()]}").parse(_text(file), draft)
        topology = draft.finish()
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    return keep_largest_part(topology) if largest_part else topology


def _text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise InputError(f"the file is over the limit of {format_size(MOST_BYTES)}")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise InputError(error.strerror) from None
    except UnicodeDecodeError as error:
        raise InputError(f"byte {error.start} is not UTF-8: save the file as UTF-8") from None
