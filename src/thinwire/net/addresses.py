"""Hosts and ports, in IPv4 and IPv6, and the variables that set them."""

import os
import socket

from thinwire.errors import InputError

ports_in_use: set[int] = set()
"""Those on which this process listens."""


def is_loopback(host: str) -> bool:
    """Whether a numeric address stays on this machine."""
    return host.startswith(("127.", "::ffff:127.")) or host == "::1"


def joined(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def needs_ipv6(host: str, own: str) -> bool:
    """Whether to dial a host over IPv6. One that has both kinds of address gets that of `own`."""
    try:
        found = {info[0] == socket.AF_INET6 for info in socket.getaddrinfo(host, None)}
    except OSError:
        found = set()
    return found.pop() if len(found) == 1 else ":" in own


def public_address() -> tuple[str, int]:
    """The host and the port in THINWIRE_ADDRESS: "" and 0 for what it leaves out."""
    text = os.environ.get("THINWIRE_ADDRESS", "").strip()
    if text.count(":") != 1 and "]:" not in text:
        return text.strip("[]"), 0
    host, _, port = text.rpartition(":")
    return host.strip("[]"), _port(port, "the port in THINWIRE_ADDRESS")


def chosen_port() -> int:
    """THINWIRE_PORT, counted up for further ranks of one machine and further models of one rank."""
    text = os.environ.get("THINWIRE_PORT", "").strip()
    if not text:
        return 0
    port = _port(text, "THINWIRE_PORT") + int(os.environ.get("LOCAL_RANK", 0))
    while port in ports_in_use:
        port += int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return port


def _port(text: str, what: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 65536:
        raise InputError(f"{what} must be a port from 1 to 65535, not {text!r}")
    return int(text)
