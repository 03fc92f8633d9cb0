"""`thinwire train`, as users start it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.processes import free_port
from thinwire.cli import main
from thinwire.lab.launch import run_local
from thinwire.lab.models import build_model
from thinwire.lab.report import write_report
from thinwire.lab.settings import RunFolder, Settings

THINWIRE = [sys.executable, "-m", "thinwire"]


def rows_of(folder):
    path = RunFolder(folder).metrics
    lines = path.read_text().splitlines(True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def test_workers_and_a_server_leave_a_whole_record(tmp_path):
    options = ["--workers", "2", "--steps", "30", "--ratio", "50", "--server"]
    run = subprocess.run(
        [*THINWIRE, "train", *options], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "loss" in run.stderr and "Test accuracy" in run.stdout
    (path,) = (tmp_path / "runs").iterdir()
    *steps, result = rows_of(path)
    assert [row["step"] for row in steps] == [10, 20, 30]
    assert result["accuracy"] > 0.85
    assert result["ratio"] == pytest.approx(50, rel=0.05)
    assert json.loads(RunFolder(path).record.read_text())["result"] == result
    build_model("resnet8", 1, 8).load_state_dict(torch.load(RunFolder(path).weights))

    write_report([path], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(part in page for part in ("A typical step", "E = ", "head.weight", "Routes"))


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ("--ratio fast", "--ratio must be"),
        ("--ratio 0.1", "ratio must be"),
        ("--model vgg", "vgg"),
        ("--method ring", "unknown method"),
        ("--steps 0", "--steps must be"),
        ("--workers 0", "from 1 to"),
        ("--device toaster", "toaster"),
        ("--dataset mnist --data nowhere", "train-images"),
        ("--topology absent.toml", "absent.toml"),
        ("--method hook --late", "late"),
        ("--out done", "finished run"),
    ],
)
def test_bad_input_gets_one_message_before_any_worker_starts(options, says, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("thinwire.lab.launch.supervise", pytest.fail)
    monkeypatch.setattr(sys, "argv", ["thinwire", "train", "--workers", "2", *options.split()])
    Path("done").mkdir()
    RunFolder(Path("done")).finished.touch()
    with pytest.raises(SystemExit, match=f"^thinwire: .*{says}"):
        main()
    assert not Path("runs").exists()


def test_elastic_training_loses_a_device_and_takes_it_back(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "1:2"]
    launch += ["--max-restarts", "9", "--rdzv-backend", "c10d", "--local-addr", "127.0.0.1"]
    launch += ["--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--rdzv-id", "test", "--rdzv-conf"]
    quick = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=6"
    train = ["-m", "thinwire", "train", "--steps", "1000000", "--ratio", "50", "--timeout", "6"]
    train += ["--checkpoint-every", "10", "--batch", "4", "--out", str(tmp_path)]
    agents = []

    def start(hosts):
        env = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        agents.append(subprocess.Popen([*launch, f"{quick},is_host={hosts}", *train], env=env))

    def checkpoint_of(workers, after):
        """The step of the first checkpoint past `after` that so many ranks have saved."""
        deadline = time.monotonic() + 90
        while time.monotonic() < deadline:
            for path in tmp_path.glob(f"checkpoints/*-rank-{workers - 1}-of-{workers}.pt"):
                if (step := int(path.name.split("-")[1])) > after:
                    return step
            time.sleep(0.1)
        pytest.fail(f"{workers} ranks did not go on from step {after}")

    try:
        start(hosts=True)
        alone = checkpoint_of(1, after=0)
        start(hosts=False)
        together = checkpoint_of(2, after=alone)
        agents[1].terminate()
        again = checkpoint_of(1, after=together)
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()
    steps = [row["step"] for row in rows_of(tmp_path)]
    assert steps == list(range(10, steps[-1] + 1, 10))
    assert steps[-1] >= again - 10


def test_a_run_that_release_0_2_began_keeps_its_folder_and_its_record(tmp_path, monkeypatch):
    stored = json.loads((Path(__file__).parents[1] / "stored/run-1/run.json").read_text())
    assert Settings.of(stored["settings"]).flat == stored["settings"]
    monkeypatch.chdir(tmp_path)
    folder = RunFolder.open(Settings.of({"method": "hook", "ratio": 50.0, "steps": 30}), None)
    assert folder.path.name == "resnet8-digits-hook-5e74c5"


def test_no_kernel_is_compiled_or_loaded_while_the_clock_runs(tmp_path):
    script = """
import sys, numba.core.dispatcher as d, thinwire.lab.train as train
from thinwire.cli import main
def clock_starts():
    d.Dispatcher.compile = lambda kernel, _: sys.exit(f"{kernel} is compiled in the race")
train.interface_bytes = clock_starts
main(sys.argv[1:])
"""
    words = ["train", "--steps", "3", "--ratio", "100", "--out", str(tmp_path)]
    assert run_local([sys.executable, "-c", script, *words], 2) == 0
