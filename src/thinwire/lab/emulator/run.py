"""Start a run on an emulated network."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache

from thinwire.errors import ThinwireError
from thinwire.lab.emulator.kernel import TOOLS, tool
from thinwire.lab.emulator.layout import Layout, address, lay_out, switched
from thinwire.lab.launch import GRACE, RELAY, Job, check_command, run_environment, supervise
from thinwire.route.topology import Topology

MASTER_PORT = 29500  # Always free, in a new namespace.


def emulate(
    topology: Topology, command: Sequence[str], env: Mapping[str, str] | None = None
) -> int:
    """Run `command` on each worker of the network, and return the first failure's exit code.

    Each relay and server runs `thinwire relay`. All get this process's environment, `env` on top
    of it, and the variables that torchrun sets for one rank on each machine.
    """
    _require_linux()
    layout = lay_out(topology)
    shared = run_environment(env, len(topology.workers), address(0), MASTER_PORT)
    shared["THINWIRE_KEY"] = shared.get("THINWIRE_KEY") or secrets.token_hex(32)
    shared |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "eth0"}
    shared.pop("RANK", None)
    check_command(command, shared)
    jobs = []
    for rank, name in enumerate(topology.hosts):
        own = shared | {"THINWIRE_NODE": name}
        if name in topology.workers:
            words = [str(word) for word in command]
            jobs.append(
                Job(f"rank {rank}", words, own | {"RANK": str(rank), "GROUP_RANK": str(rank)})
            )
        else:
            jobs.append(Job(f"relay {name!r}", RELAY, own, service=True))
    return _run_hub(layout, jobs)


@cache
def unavailable() -> str | None:
    """Why this system cannot emulate links, or None if it can. It builds a small network to see."""
    try:
        _require_linux()
        code = _run_hub(lay_out(switched(2, 1e6, 1e6)), [])
    except ThinwireError as error:
        return str(error)
    return f"cannot emulate links: a trial ended with exit code {code}" if code else None


def _require_linux() -> None:
    if sys.platform != "linux":
        raise ThinwireError("cannot emulate links: that needs Linux, for its network namespaces")


def _run_hub(layout: Layout, jobs: list[Job]) -> int:
    try:
        unshare = _unshare()
    except ThinwireError as error:
        raise ThinwireError(f"cannot emulate links: {error}") from error
    # The file has no name, so the key in it cannot be read by others or be left behind.
    with tempfile.TemporaryFile("w+") as file:
        json.dump({"layout": asdict(layout), "jobs": [asdict(job) for job in jobs]}, file)
        file.seek(0)  # This flushes, too.
        command = [*unshare, sys.executable, "-m", "thinwire.lab.emulator.hub", str(file.fileno())]
        hub = Job("the emulator", command, os.environ, pass_fds=[file.fileno()])
        code = supervise([hub], grace=2 * GRACE)  # The hub needs its own grace first.
        file.seek(0)
        if reason := json.load(file).get("error"):
            raise ThinwireError(f"cannot emulate links: {reason}")
    return code


def _unshare() -> list[str]:
    """Words that run the command after them as root of new namespaces."""
    for name in TOOLS:
        tool(name)
    words = [tool("unshare"), "--user", "--map-root-user", "--net", "--mount"]
    trial = subprocess.run([*words, "/bin/sh", "-c", ":"], capture_output=True, text=True)
    if trial.returncode:
        raise ThinwireError(
            f"this system forbids user namespaces ({trial.stderr.strip()}). Containers do by "
            "default, and so does Ubuntu's kernel.apparmor_restrict_unprivileged_userns=1"
        )
    return words
