"""The shared key, and the CURVE keys of one run that follow from it."""

import hmac
import os
import re

from zmq import curve_public
from zmq.utils import z85

from thinwire.errors import InputError

MAKE_KEY = "export THINWIRE_KEY=$(python -c 'import secrets; print(secrets.token_hex(32))')"


def read_key() -> bytes | None:
    """THINWIRE_KEY, if it is set."""
    text = os.environ.get("THINWIRE_KEY", "").strip()
    if not text:
        return None
    if not re.fullmatch("[0-9a-fA-F]{64}", text):
        raise InputError(f"THINWIRE_KEY must be 64 hex digits. To make one: {MAKE_KEY}")
    return bytes.fromhex(text)


def require_key(key: bytes | None, insecure: bool) -> None:
    """Refuse to let updates leave this machine in the clear, unless that was asked for."""
    if key is None and not insecure:
        raise InputError(
            "the ranks meet over a network, so they need a shared key. Make one, and give every "
            f"machine the same value:\n    {MAKE_KEY}\n"
            "On a network that you trust, insecure=True does without."
        )


def derive(key: bytes, purpose: bytes) -> bytes:
    """32 bytes that reveal nothing of the key, nor of what it gives for another purpose."""
    return hmac.digest(key, b"thinwire " + purpose, "sha256")


def curve_pair(key: bytes, run: bytes, role: str) -> tuple[bytes, bytes]:
    """The public and the secret key, in Z85, of one role in one run."""
    secret = z85.encode(derive(key, run + role.encode()))
    return curve_public(secret), secret
