"""Read the nodes, links and limits of a topology file."""

from pathlib import Path

from thinwire.errors import InputError
from thinwire.route.files.draft import Draft, Elements
from thinwire.route.units import format_size

# Two of them need pydantic, which takes longer to import than a small network does to plan.
lazy from thinwire.route.files.gml import parse as parse_gml
lazy from thinwire.route.files.graphml import parse as parse_graphml
lazy from thinwire.route.files.netjson import parse as parse_netjson
lazy from thinwire.route.files.table import parse as parse_table
lazy from thinwire.route.files.toml import parse as parse_toml

MOST_BYTES = 16_000_000
SUFFIXES = {  # and what gives the parser of each, without importing the others
    ".toml": lambda: parse_toml,
    **dict.fromkeys([".csv", ".tsv", ".txt"], lambda: parse_table),
    **dict.fromkeys([".graphml", ".xml"], lambda: parse_graphml),
    ".gml": lambda: parse_gml,
    **dict.fromkeys([".json", ".netjson"], lambda: parse_netjson),
}


def read(file: Path, default_rate: float | None) -> Elements:
    if file.suffix.lower() not in SUFFIXES:
        raise InputError(f"a topology file's name ends in one of {', '.join(SUFFIXES)}")
    parse, draft = SUFFIXES[file.suffix.lower()](), Draft(default_rate)
    parse(_text(file), draft)
    return draft.finish()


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
