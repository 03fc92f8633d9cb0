"""What stands in a Flower message in place of the model: one checked `ConfigRecord`."""

import zlib
from dataclasses import dataclass, field
from typing import Any, get_args, get_origin, get_type_hints

from flwr.app import ConfigRecord, Error, Message, RecordDict
from flwr.common.constant import ErrorCode

from thinwire.errors import FrameError

KEY = "thinwire"
FORMAT = 1
_RESEND = "thinwire needs the whole model: "


@dataclass(frozen=True)
class Download:
    """From the server. With `whole`, the model itself travels beside it, under `key`."""

    session: int  # Changes when the server starts from a model that it did not publish.
    ticket: int  # Rises with each message.
    accepted: int  # The ticket of this node's last update that went into the model, or 0.
    key: str  # Where the app expects the model.
    ratio: float  # The server's, for clients that set none.
    version: int
    digest: bytes
    whole: bool = False
    exact_names: list[str] = field(default_factory=list)  # Only with `whole`.
    steps: list[bytes] = field(default_factory=list)  # Coded updates; the last gives `version`.
    exact: bytes = b""


@dataclass(frozen=True)
class Upload:
    """From a client, which now holds the version that `ticket` brought. No `key`, no update."""

    session: int
    ticket: int
    key: str = ""
    step: bytes = b""
    exact: bytes = b""


def seal(content: RecordDict, envelope: Download | Upload, without: str) -> RecordDict:
    """A copy of `content` with the envelope, and not the record `without`."""
    fields = vars(envelope)
    # Flower's `count_bytes`, which its own size mods call, fails on an empty list.
    present = {name: value for name, value in fields.items() if value != []}
    record = ConfigRecord({"format": FORMAT, "crc": _crc(list(fields.values())), **present})
    return RecordDict({**{k: v for k, v in content.items() if k != without}, KEY: record})


def unseal[Envelope: (Download, Upload)](
    content: RecordDict, kind: type[Envelope]
) -> tuple[Envelope, RecordDict]:
    """The envelope, and a copy of the rest of `content`."""
    if KEY not in content.config_records:
        raise FrameError("the message has no thinwire record: is ThinwireMod among the app's mods?")
    record = content.config_records[KEY]
    if (found := record.get("format")) != FORMAT:
        raise FrameError(f"the thinwire record has format {found!r}; this release reads {FORMAT}")
    fields: dict[str, Any] = {}
    for name, expected in get_type_hints(kind).items():
        fields[name] = record.get(name, [])
        if not _has_type(fields[name], expected):
            raise FrameError(f"the thinwire record is damaged: {name!r} is missing or mistyped")
    if record.get("crc") != _crc(list(fields.values())):
        raise FrameError("the thinwire record is damaged: its checksum is wrong")
    return kind(**fields), RecordDict({k: v for k, v in content.items() if k != KEY})


def refusal(reason: str) -> Error:
    """The error that stands for a message which could not be used."""
    return Error(ErrorCode.MOD_FAILED_PRECONDITION, reason)


def resend_request(cause: FrameError) -> Error:
    """A client's answer when it cannot rebuild the model from what it was sent."""
    return refusal(f"{_RESEND}{cause}")


def is_resend_request(reply: Message) -> bool:
    return reply.has_error() and (reply.error.reason or "").startswith(_RESEND)


def _has_type(value: object, expected: Any) -> bool:
    if get_origin(expected) is list:
        return isinstance(value, list) and all(_has_type(v, *get_args(expected)) for v in value)
    return type(value) is expected


def _crc(value: object, crc: int = 0) -> int:
    if isinstance(value, list):
        for item in value:
            crc = _crc(item, crc)
        return crc
    return zlib.crc32(value if isinstance(value, bytes) else f"{value},".encode(), crc)
