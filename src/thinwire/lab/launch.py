"""Start the ranks of a run on this machine, and see that none of them outlives it."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from thinwire.errors import InputError

MAX_WORKERS = 64
GRACE = 3.0  # Seconds for a process to report an error of its own, or to obey a signal.
RELAY = (sys.executable, "-m", "thinwire", "relay", "--standby")
_POLL = 0.02

# This shell reads a process group's number, and ends that group if the pipe closes: which it does
# when the supervisor dies, even by SIGKILL.
_GUARD = 'read group || exit; read _; kill -TERM "-$group" && sleep "$1" && kill -KILL "-$group"'


@dataclass(frozen=True)
class Job:
    """A process to run. A `service` is not waited for: it is ended once the others have."""

    name: str
    command: Sequence[str]
    env: Mapping[str, str]
    service: bool = False
    pass_fds: Sequence[int] = ()


def run_local(
    command: Sequence[str],
    workers: int,
    env: Mapping[str, str] | None = None,
    relays: Sequence[str] = (),
) -> int:
    """Run `command` once for each rank, on loopback, and return the first failure's exit code.

    The ranks get this process's environment, `env` on top of it, and torchrun's variables.
    Each of `relays` is a node of the topology that runs `thinwire relay` beside them.
    """
    check_workers(workers)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = run_environment(env, workers, "127.0.0.1", port) | {"LOCAL_WORLD_SIZE": str(workers)}
    if sys.platform != "win32":  # There, an interface's name depends on the system's language.
        shared["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    check_command(command, shared)
    return supervise(
        [
            Job(f"rank {rank}", command, shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
            for rank in range(workers)
        ]
        + [Job(name, RELAY, shared | {"THINWIRE_NODE": name}, service=True) for name in relays]
    )


def check_workers(workers: int) -> None:
    if not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"one machine runs from 1 to {MAX_WORKERS} workers, not {workers}")


def check_command(command: Sequence[str], env: Mapping[str, str]) -> None:
    if isinstance(command, str) or not command:
        raise InputError("give a command to run as separate words, such as: python train.py")
    if shutil.which(command[0], path=env.get("PATH")) is None:
        raise InputError(f"cannot run {command[0]!r}: it is not found, or is not executable")


def run_environment(
    env: Mapping[str, str] | None, workers: int, address: str, port: int
) -> dict[str, str]:
    """The variables that all processes of a run share."""
    cores = os.process_cpu_count() or 1
    return {
        "OMP_NUM_THREADS": str(max(1, cores // workers)),
        **os.environ,
        **(env or {}),
        "WORLD_SIZE": str(workers),
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
    }


def supervise(jobs: Sequence[Job], grace: float = GRACE) -> int:
    """Run the jobs until all have finished or one fails, and return its code as a shell would.

    Ctrl-C, SIGTERM and SIGHUP are passed on. Once the jobs have gone, they raise
    `KeyboardInterrupt` or `SystemExit` here, so that the caller does not start another run.
    """
    with _held_signals() as signals, ExitStack() as stack:
        processes = [stack.enter_context(_started(job, grace)) for job in jobs]
        workers = [p for p, job in zip(processes, jobs, strict=True) if not job.service]
        while True:
            finished = all(worker.poll() is not None for worker in workers)
            failed = next((process for process in processes if process.poll()), None)
            if finished or failed or signals:
                break
            time.sleep(_POLL)
        if failed and failed.returncode < 0 and not signals:
            # Nothing else would tell the user why, for example, an out-of-memory run stopped.
            name, cause = jobs[processes.index(failed)].name, signal.strsignal(-failed.returncode)
            print(f"thinwire: {name} was ended by a signal: {cause}", file=sys.stderr)
        if failed:
            _wait(workers, grace, signals)
        for process in processes:
            if process.poll() is None:
                _signal_group(process, signals[0] if signals else signal.SIGTERM)
        _wait(processes, grace)
    if failed is None:
        return 0
    return failed.returncode if failed.returncode > 0 else 128 - failed.returncode


@contextmanager
def _started(job: Job, grace: float) -> Iterator[subprocess.Popen[bytes]]:
    """The job, which is ended on the way out. So are its children, where there are groups."""
    with ExitStack() as stack:
        group = {} if sys.platform == "win32" else _guarded_group(stack, grace)
        try:
            process = subprocess.Popen(job.command, env=job.env, pass_fds=job.pass_fds, **group)
        except OSError as error:
            raise InputError(f"cannot run {job.command[0]!r}: {error.strerror}") from error
        stack.callback(process.wait)
        stack.callback(_signal_group, process)
        yield process


def _guarded_group(stack: ExitStack, grace: float) -> dict[str, Any]:
    """Popen's keywords for a new process group, which cannot outlive this process."""
    guard = subprocess.Popen(
        ["/bin/sh", "-c", _GUARD, "thinwire-guard", str(grace)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    stack.enter_context(guard)
    stack.callback(guard.kill)
    assert guard.stdin is not None
    pipe = guard.stdin.fileno()
    # The child reports itself, since this process could be killed before it did.
    return {"start_new_session": True, "preexec_fn": lambda: os.write(pipe, b"%d\n" % os.getpid())}


def _signal_group(process: subprocess.Popen[bytes], number: int | None = None) -> None:
    """Pass the signal on, or with no `number`, kill. Windows can only kill."""
    if sys.platform == "win32":
        process.kill()
        return
    with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies.
        os.killpg(process.pid, number or signal.SIGKILL)


def _wait(
    processes: Sequence[subprocess.Popen[bytes]], seconds: float, signals: Sequence[int] = ()
) -> None:
    deadline = time.monotonic() + seconds
    while any(p.poll() is None for p in processes) and time.monotonic() < deadline and not signals:
        time.sleep(_POLL)


@contextmanager
def _held_signals() -> Iterator[list[int]]:
    """Collect the signals that ask us to stop, so that none can interrupt the cleaning up."""
    received: list[int] = []
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            hangup = () if sys.platform == "win32" else (signal.SIGHUP,)
            for number in (signal.SIGINT, signal.SIGTERM, *hangup):
                if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                    previous = signal.signal(number, lambda caught, _: received.append(caught))
                    stack.callback(signal.signal, number, previous)
        yield received
    if received:
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
