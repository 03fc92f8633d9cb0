"""Finds this process's place in a run from torchrun's variables, or from its process group."""

import itertools
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from thinwire.errors import InputError, ThinwireError
from thinwire.net.addresses import is_loopback
from thinwire.net.transport import Endpoint, Transport
from thinwire.net.trust import read_key, require_key
from thinwire.net.zeromq import ZeroMQTransport

MAX_NODES = 256  # Every node connects to every other, and knows every link.
ARRIVAL = 5  # Ranks may be this many timeouts late to the start, as they load their data.

_BOOT, _NETWORK = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/net")
_meetings = itertools.count()
_hosted: dict[int, Any] = {}  # Stores that this process serves, by port, kept for later meetings.


@dataclass(frozen=True)
class Rendezvous:
    """All that a node needs in order to meet the others. A relay has no `rank`."""

    store: Any  # A torch.distributed.Store.
    rank: int | None
    workers: int
    name: str = ""
    key: bytes | None = None
    machine: str = ""
    host: str = "127.0.0.1"  # Our address on the way to the master.
    master: str = "127.0.0.1"
    listen: Callable[[Endpoint], Transport] = ZeroMQTransport


def place() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    workers = _number("WORLD_SIZE", "1")
    rank = _number("RANK") if workers > 1 else 0
    if rank >= workers:
        raise InputError(f"RANK={rank} must be below WORLD_SIZE={workers}")
    return rank, workers


def check_size(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise InputError(
            f"a run can have at most {MAX_NODES} ranks and relays, not {nodes}. "
            "For more devices, use thinwire.integrations.flower."
        )


def find_rendezvous(timeout: float, insecure: bool, relay: bool = False) -> Rendezvous:
    """Connect to the run's store, or serve it if that falls to this process."""
    if not dist.is_available():
        raise ThinwireError(
            "this build of PyTorch has no torch.distributed, through which ranks meet. "
            "thinwire.integrations.flower works without it."
        )
    rank, workers = (None, 0) if relay else place()
    check_size(workers)
    key, store = read_key(), None
    if dist.is_initialized():
        assert dist.group.WORLD is not None
        store = dist.group.WORLD.get_group_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
    name = getattr(store, "host", None) or os.environ.get("MASTER_ADDR", "")
    if not name and store is None:
        raise InputError("MASTER_ADDR is not set: start each rank with torchrun")
    master, host = _route_to(name or socket.gethostname())
    if not is_loopback(master) and _number("LOCAL_WORLD_SIZE", "0") != workers:
        require_key(key, insecure)
    if store is None:
        serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        store = _open_store(master, _number("MASTER_PORT"), serves, ARRIVAL * timeout)
    store = dist.PrefixStore(f"thinwire/{next(_meetings)}", store)
    node = os.environ.get("THINWIRE_NODE", "")
    return Rendezvous(store, rank, workers, node, key, _machine(host, master), host, master)


def _number(variable: str, default: str = "") -> int:
    text = os.environ.get(variable, default).strip()
    if not text.isdecimal():
        raise InputError(f"{variable} must be a number, not {text!r}: torchrun sets it")
    return int(text)


def _route_to(name: str) -> tuple[str, str]:
    """The master's address, and that of the interface which reaches it. Nothing is sent."""
    try:
        found = socket.getaddrinfo(name, 9, type=socket.SOCK_DGRAM)
        family, *_, address = min(found, key=lambda info: info[0] != socket.AF_INET)
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            return str(address[0]), probe.getsockname()[0]
    except OSError as error:
        raise InputError(
            f"cannot find the master {name!r} ({error.strerror}): set MASTER_ADDR, or torchrun's "
            "--master-addr, to an IP address of rank 0's machine"
        ) from None


def _open_store(master: str, port: int, serves: bool, seconds: float) -> Any:
    limit = timedelta(seconds=min(seconds, 1e6))
    if not serves:
        _await_master(master, port, seconds)
    try:
        if not serves:
            return dist.TCPStore(master, port, timeout=limit)
        if port not in _hosted:
            # As a tenant, it shares the port with a process group that the script makes later.
            _hosted[port] = dist.TCPStore(
                master, port, None, True, limit, wait_for_workers=False, multi_tenant=True
            )
        return _hosted[port]
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise ThinwireError(f"cannot open the store at {master}, port {port}: {cause}") from None


def _await_master(master: str, port: int, seconds: float) -> None:
    """PyTorch would retry too, but after long pauses and with pages of warnings."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return socket.create_connection((master, port), timeout=min(seconds, 5)).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise ThinwireError(
                    f"rank 0 did not answer at {master}, port {port}, within {seconds:g} s "
                    f"({error}). MASTER_ADDR must be an address of its machine that this one "
                    "can reach."
                ) from None
            time.sleep(0.05)


def _machine(host: str, master: str) -> str:
    """Equal for two processes only if they share a loopback interface."""
    if _BOOT.exists() and _NETWORK.exists():
        return f"{_BOOT.read_text().strip()} {_NETWORK.stat().st_ino}"
    # Two laptops can have one name, but they do not also reach the master by the same addresses.
    return f"{socket.gethostname()} {host} {master}"
