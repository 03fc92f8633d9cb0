"""The commands on Windows and macOS, as far as hiding what they lack can show."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.lab.test_install import HOME
from thinwire.cli import main
from thinwire.lab import launch
from thinwire.lab.emulator import run

LACKING = {
    "os": "fork register_at_fork killpg setsid getuid sched_getaffinity O_DIRECTORY",
    "signal": "SIGHUP SIGKILL SIGALRM SIGUSR1 pthread_sigmask setitimer",
    "socket": "AF_PACKET AF_UNIX TCP_USER_TIMEOUT",
    "select": "poll epoll",
}
# Other libraries have their own ways on Windows, so they are loaded before anything is hidden.
WINDOWS = """
import sys, select, numba, torch._dynamo, sklearn.datasets, matplotlib.figure, zmq, filelock
import rich.progress
for module, names in {lacking}.items():
    for name in names.split():
        vars(sys.modules[module]).pop(name, None)
sys.modules["os"].process_cpu_count = sys.modules["os"].cpu_count
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "termios"]))
from thinwire import *
from thinwire.cli import main
main(["plan", {home!r}])
main(["train", "--steps", "2", "--checkpoint-every", "1", "--out", "run"])
main(["report", "run"])
main(["relay"])
"""


def pretend(monkeypatch, module, platform):
    monkeypatch.setattr(module, "sys", SimpleNamespace(**vars(sys) | {"platform": platform}))


def test_commands_need_nothing_that_windows_lacks(tmp_path):
    script = [sys.executable, "-c", WINDOWS.format(lacking=LACKING, home=str(HOME))]
    env = {name: value for name, value in os.environ.items() if not name.startswith("MASTER_")}
    done = subprocess.run(script, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("thinwire: "), done.stderr
    assert "MASTER_" in done.stderr
    assert all(words in done.stdout for words in ("direct sends", "accuracy", "The report is in"))


def test_workers_start_and_are_ended_on_windows(monkeypatch):
    def popen(command, env, pass_fds):  # Windows refuses the keywords for process groups.
        assert not pass_fds and "GLOO_SOCKET_IFNAME" not in env
        started.append(subprocess.Popen(command, env=env))
        return started[-1]

    started = []
    pretend(monkeypatch, launch, "win32")
    for module in (os, signal):
        left = vars(module).keys() - set(LACKING[module.__name__].split())
        kept = SimpleNamespace(**{name: getattr(module, name) for name in left})
        monkeypatch.setattr(launch, module.__name__, kept)
    monkeypatch.setattr(launch, "subprocess", SimpleNamespace(Popen=popen))
    monkeypatch.setattr(launch.supervise, "__defaults__", (0.1,))
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    rank = "import os, sys, time; sys.exit(3) if os.environ['RANK'] == '1' else time.sleep(600)"
    assert launch.run_local([sys.executable, "-c", rank], 2) == 3
    assert [process.poll() for process in started] == [-signal.SIGKILL, 3]


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_the_emulator_says_that_it_needs_linux(platform, monkeypatch):
    pretend(monkeypatch, run, platform)
    assert "needs Linux" in run.unavailable.__wrapped__()
    with pytest.raises(SystemExit, match="needs Linux"):
        main(["emulate", "true"])
