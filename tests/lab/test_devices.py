"""Which GPU each rank of `thinwire train` takes, with a mock in place of CUDA."""

import pytest
import torch

from thinwire.cli import main
from thinwire.errors import InputError
from thinwire.lab.devices import take_device


@pytest.fixture
def current(monkeypatch):
    """The calls that set the current device, on a machine with two GPUs."""
    calls = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    return calls


def be(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize(
    ("name", "variables", "index"),
    [
        ("cuda", {}, 0),
        ("cuda", {"LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}, 1),
        ("cuda", {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 2, "RANK": 5, "WORLD_SIZE": 8}, 0),
        ("cuda:0", {"LOCAL_RANK": 3, "LOCAL_WORLD_SIZE": 4}, 0),
    ],
)
def test_a_rank_takes_its_own_gpu_unless_one_is_named(name, variables, index, current, monkeypatch):
    be(monkeypatch, **variables)
    assert [take_device(name)] == current == [torch.device("cuda", index)]


@pytest.mark.parametrize(
    ("name", "variables", "says"),
    [
        ("cuda", {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 3}, "3 ranks .* only 2"),
        ("cuda", {"LOCAL_RANK": 2}, "3 ranks .* only 2"),
        ("cuda:2", {}, "sees 2 GPUs"),
    ],
)
def test_too_few_gpus_are_an_error_on_every_rank(name, variables, says, current, monkeypatch):
    be(monkeypatch, **variables)
    with pytest.raises(InputError, match=says):
        take_device(name)


def test_the_launcher_counts_the_gpus_before_any_worker_starts(current, monkeypatch, tmp_path):
    started = []
    monkeypatch.setattr("thinwire.lab.launch.supervise", lambda jobs: started.extend(jobs) or 0)
    words = ["train", "--device", "cuda", "--out", str(tmp_path), "--workers"]
    with pytest.raises(SystemExit, match="3 ranks its own GPU"):
        main([*words, "3"])
    with pytest.raises(SystemExit, match="0"):
        main([*words, "2"])
    assert [job.env["LOCAL_RANK"] for job in started] == ["0", "1"] and not current


def test_the_model_goes_to_the_ranks_gpu(current, monkeypatch, tmp_path):
    def to(model, device):
        raise SystemExit(str(device))

    be(monkeypatch, RANK=1, WORLD_SIZE=2, LOCAL_RANK=1)
    monkeypatch.setattr(torch.nn.Module, "to", lambda m, *d, **_: to(m, *d) if d else m)
    with pytest.raises(SystemExit, match="cuda:1"):
        main(["train", "--device", "cuda", "--out", str(tmp_path)])
