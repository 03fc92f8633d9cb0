"""Supervision, which local and emulated runs share."""

import json
import os
import select
import signal
import subprocess
import sys

import pytest

from thinwire.errors import InputError
from thinwire.lab import emulator
from thinwire.lab.launch import Job, run_local, supervise

STARTS = {
    "local": "from thinwire.lab.launch import run_local; run_local(sys.argv[1:], 2)",
    "emulated": "from thinwire.lab.emulator import emulate, switched; "
    "emulate(switched(2, 1e6, 1e6, 0.001), sys.argv[1:])",
}


def shell(script, **options):
    return Job("job", ["sh", "-c", script], os.environ, **options)


def closes(pipe):
    """Whether every process that inherited the pipe has gone, or soon does."""
    return bool(select.select([pipe], [], [], 60)[0]) and not os.read(pipe.fileno(), 1)


def test_ranks_get_torchruns_variables(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    script = "import json, os; e = dict(os.environ); json.dump(e, open(e['OUT'] + e['RANK'], 'w'))"
    assert run_local([sys.executable, "-c", script], 3, {"OUT": f"{tmp_path}/"}) == 0
    ranks = [json.loads((tmp_path / str(rank)).read_text()) for rank in range(3)]
    assert [env["LOCAL_RANK"] for env in ranks] == ["0", "1", "2"]
    assert len({env["MASTER_PORT"] for env in ranks}) == 1
    for env in ranks:
        assert env["WORLD_SIZE"] == env["LOCAL_WORLD_SIZE"] == "3"
        assert env["MASTER_ADDR"] == "127.0.0.1"
        assert 1 <= int(env["OMP_NUM_THREADS"]) <= max(1, os.cpu_count() // 3)


def test_a_chosen_thread_count_is_kept(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert run_local(["sh", "-c", "exit $OMP_NUM_THREADS"], 1) == 7


def test_the_first_failure_ends_even_a_rank_that_ignores_sigterm():
    assert supervise([shell("trap '' TERM; sleep 600"), shell("exit 3")], grace=0.1) == 3


def test_other_ranks_may_report_before_they_are_ended(capfd):
    assert supervise([shell("sleep 0.2; echo my own error"), shell("exit 3")], grace=60) == 3
    assert "my own error" in capfd.readouterr().out


def test_death_by_signal_is_reported(capfd):
    assert supervise([shell("kill -KILL $$")]) == 137
    assert "job was ended by a signal" in capfd.readouterr().err


def test_a_service_is_not_waited_for_but_may_fail_the_run():
    assert supervise([shell("true"), shell("sleep 600", service=True)]) == 0
    assert supervise([shell("sleep 600"), shell("exit 4", service=True)], grace=0.1) == 4


@pytest.mark.parametrize(
    ("command", "workers", "cause"),
    [
        (["no-such-program"], 2, "no-such-program"),
        ([], 2, "give a command"),
        (["true"], 0, "not 0"),
        (["true"], 10**9, "1 to 64"),
    ],
)
def test_bad_input_is_named(command, workers, cause):
    with pytest.raises(InputError, match=cause):
        run_local(command, workers)


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_nothing_outlives_a_signal(tmp_path, start, name):
    if start == "emulated" and (reason := emulator.unavailable()):
        pytest.skip(reason)
    # A test runner in the background passes an ignored SIGINT on to its children.
    prelude = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
    daemon = "setsid sleep 600 & " if start == "emulated" else ""
    rank = ["sh", "-c", f"{daemon} sleep 600 & echo; exec sleep 600"]
    with subprocess.Popen(
        [sys.executable, "-c", prelude + STARTS[start], *rank],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
    ) as parent:
        assert parent.stdout.read(2) == b"\n\n"
        parent.send_signal(number := signal.Signals[name])
        assert parent.wait(60) in (-number, 128 + number)
        assert closes(parent.stdout)
    assert not list(tmp_path.iterdir())


def test_launchers_do_not_import_torch():
    script = "import sys, thinwire.lab.emulator.hub; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
