"""What each release has saved must open whole. The samples were written on two ranks."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import thinwire
from tests.loops import agreed, dense, fit, flat, sgd
from tests.processes import spawn, succeeded
from thinwire import load_checkpoint
from thinwire.integrations._ranks import RankFiles
from thinwire.lab.simulate import simulate

STORED = Path(__file__).parents[1] / "stored"


def build():
    return nn.Sequential(nn.Linear(8, 12), nn.BatchNorm1d(12), nn.Linear(12, 2))


def assert_delivered(model, weights, states):
    """The model is the saved one, and all that the saved ranks had yet to send."""
    for name, weight in model.named_parameters():
        entries = [state["tensors"][name] for state in states]
        due = sum(entry["residual"] - entry["lead"].float() for entry in entries) / 2
        assert due.abs().max() > 1e-3 or "bias" in name
        expected = entries[0].get("shared", weights[name]) + due
        rounding = max(torch.finfo(weight.dtype).eps, 1e-5)
        assert_close(weight.detach().float(), expected, atol=1e-6, rtol=rounding)


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize("sample", ["checkpoint-1-adam", "checkpoint-1-bf16", "checkpoint-2-bf16"])
def test_checkpoints(sample, workers):
    files = [torch.load(path) for path in sorted((STORED / sample).iterdir())]

    def script(me):
        model = build().to(files[0]["model"]["0.weight"].dtype)
        optimizer = torch.optim.AdamW(model.parameters()) if "adam" in sample else sgd(model)
        with me.attach(model, optimizer, ratio=20) as sync:
            found = load_checkpoint(STORED / sample, sync, optimizer=optimizer)
            assert found == {"epoch": 2, "steps": 4}
            own = files[me.rank % 2]
            assert_close(model.state_dict(), own["model"], atol=0, rtol=0)
            assert_close(optimizer.state_dict()["state"], own["parts"]["optimizer"]["state"])
        assert_delivered(model, files[0]["model"], [file["sync"] for file in files])

    simulate(workers, script)


def test_a_checkpoint_with_merge_residuals():
    def build():
        return nn.ParameterList([torch.arange(60.0).view(6, 10)])

    def loss(model, rank, step):
        return (model[0] * torch.arange(60.0).view(6, 10).roll(7 * rank + step)).sum()

    def script(me):
        optimizer = sgd(model := build())
        with me.attach(model, optimizer, ratio=20, pattern="merge") as sync:
            assert load_checkpoint(STORED / "checkpoint-1", sync, optimizer=optimizer)["steps"] == 3
            fit(model, optimizer, me.rank, range(3, 5), loss)
        return flat(model)

    assert_close(agreed(simulate(2, script)), dense(build(), 2, 5, loss), atol=1e-4, rtol=1e-5)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("folder", sorted(STORED.glob("accelerate-*")), ids=lambda path: path.name)
def test_a_frameworks_rank_files(folder):
    weights = pytest.importorskip("safetensors.torch").load_file(folder / "model.safetensors")
    files = [torch.load(path) for path in sorted((folder / "thinwire").iterdir())]

    def script(me):
        model = build()
        optimizer = torch.optim.AdamW(model.parameters())
        with me.attach(model, optimizer, ratio=20) as sync:
            model.load_state_dict(weights)
            optimizer.load_state_dict(torch.load(folder / "optimizer.bin"))
            RankFiles(folder / "thinwire", sync, [optimizer]).load()
            assert sync.stats()["steps"] == 4
            if me.rank == 1:
                assert_close(optimizer.state_dict()["state"], files[1]["moments"][0])
                assert_close(dict(model.named_buffers()), files[1]["buffers"])
        assert_delivered(model, weights, [file["sync"] for file in files])

    simulate(2, script)


def registered(rank):
    dist.init_process_group("gloo")
    saved, model = torch.load(STORED / f"register-1/rank-{rank}.pt"), build()
    with thinwire.register(nn.parallel.DistributedDataParallel(model), ratio=8) as sync:
        model.load_state_dict(saved["model"])
        sync.load_state_dict(saved["sync"])
        state = sync.state_dict()
    dist.destroy_process_group()
    return saved["sync"], state


def test_a_state_of_register():
    for saved, state in succeeded(spawn(2, registered)):
        assert state["steps"] == saved["steps"] == 4
        assert saved["tensors"]["0.weight"]["residual"].any()
        for name, entry in saved["tensors"].items():
            assert torch.equal(state["tensors"][name]["residual"], entry["residual"])
