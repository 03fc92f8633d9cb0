import shutil
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.integrations.scripts import launching
from thinwire import InputError
from thinwire.integrations.accelerate import prepare
from thinwire.integrations.tensorboard import write_stats
from thinwire.sync.state import owed

accelerate = pytest.importorskip("accelerate")

from safetensors.torch import load_file, save_file  # noqa: E402


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("accelerate")


@pytest.fixture(scope="module")
def runs(folder):
    return launching.launch("accelerate_ranks.py", folder)


@pytest.fixture
def saved(runs, folder, tmp_path):
    return shutil.copytree(folder / "saved", tmp_path / "saved")


def alone(checkpoint):
    """The script's model, resumed in this process."""
    layers = nn.Linear(64, 512), nn.BatchNorm1d(512), nn.Linear(512, 256), nn.Linear(256, 4)
    model, accelerator = nn.Sequential(*layers), accelerate.Accelerator(cpu=True)
    *_, sync = prepare(accelerator, model, torch.optim.AdamW(model.parameters()))
    with sync:
        accelerator.load_state(checkpoint)
    return dict(model.named_parameters()), sync


def assert_delivered(weights, checkpoint, ranks, error=1e-3):
    """The weights are the saved ones, and all that these saved ranks had yet to send."""
    shared = load_file(checkpoint / "model.safetensors")
    files = [next(checkpoint.glob(f"thinwire/rank-{rank}-*")) for rank in ranks]
    debts = [owed(torch.load(file)["sync"]) for file in files]
    assert all(debt["2.weight"].abs().max() > 1e-4 for debt in debts)
    moved = torch.cat([(weight - shared[name]).flatten() for name, weight in weights.items()])
    due = sum((torch.cat([debt[name].flatten() for name in weights]) for debt in debts), 0 * moved)
    assert (moved - due).norm() <= error * due.norm()


@pytest.mark.parametrize("run", ["whole", "wrapped"])
def test_our_traffic_replaces_ddps(runs, run):
    launching.assert_ours_ran(runs[run], first_broadcast=run == "wrapped")
    for report in runs[run]:
        assert len(set(report["collectives"])) == 1
        assert report["gated"][2:8:2] == [len(report["weights"])] * 3


@pytest.mark.parametrize("batches", ["equal", "unequal"])
def test_gives_ddps_result_with_swapped_weights_and_set_to_none(runs, batches):
    launching.assert_like_ddp(runs, batches, "ddp", 1e-4)


def test_resumes_exactly_from_separate_disks_and_from_one(runs):
    launching.assert_resumed_exactly(runs["whole"], runs["resumed"])
    launching.assert_resumed_exactly(runs["wrapped"], runs["wrapped resumed"])


def test_saves_the_shared_weights_which_load_after_finish(runs, saved):
    assert len({report[key] for report in runs["whole"] for key in ("saved", "reloaded")}) == 1
    assert len(list(saved.glob("thinwire/*"))) == 2


def test_a_state_that_only_the_main_process_saved_resumes(runs):
    first, second = runs["from rank 0"]
    assert (first["state"], first["stats"]["steps"]) == (second["state"], 12)
    assert any("no file of rank 1 of 2" in text for text in first["warnings"])


def test_three_ranks_keep_the_residuals_of_two(saved, tmp_path):
    for report in launching.launch("accelerate_ranks.py", tmp_path, 3, saved)["resized"]:
        assert report["stats"]["steps"] == 8
        assert_delivered(report["weights"], saved, [0, 1], error=0.1)  # `finish` rounds them.


def test_one_rank_keeps_the_residuals_of_two(saved):
    assert_delivered(alone(saved)[0], saved, [0, 1])


def test_a_missing_file_is_named(saved):
    next(saved.glob("thinwire/rank-0-*")).unlink()
    with pytest.warns(UserWarning, match="no file of rank 0 of 2"):
        assert_delivered(alone(saved)[0], saved, [1])


def test_files_of_other_weights_are_not_loaded(saved):
    path = saved / "model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(path).items()}, path)
    with pytest.warns(UserWarning, match="no file of any rank"):
        assert_delivered(alone(saved)[0], saved, [])


def test_a_damaged_file_is_named_and_passed_over(saved):
    path = next(saved.glob("thinwire/rank-1-*"))
    data = bytearray(path.read_bytes())
    data[data.index(torch.load(path)["sync"]["tensors"]["0.bias"]["residual"].numpy().data)] ^= 1
    path.write_bytes(data)
    with pytest.warns(UserWarning, match=r"rank-1-of-2.*damaged|no file of rank 1") as caught:
        assert_delivered(alone(saved)[0], saved, [0])
    assert any(path.name in str(each.message) for each in caught)


@pytest.mark.parametrize("kind", ["FSDP", "DEEPSPEED"])
def test_refuses_sharding(kind):
    sharded = SimpleNamespace(distributed_type=accelerate.DistributedType(kind))
    with pytest.raises(InputError, match=f"does not work with {kind}"):
        prepare(sharded)


def test_refuses_a_model_without_its_optimizer():
    with pytest.raises(InputError, match="one model with its optimizers"):
        prepare(accelerate.Accelerator(cpu=True), nn.Linear(1, 1))


def test_writes_to_tensorboard(saved, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path / "board") as writer:
        write_stats(writer, alone(saved)[1])
    board = events.EventAccumulator(str(tmp_path / "board")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("thinwire/steps")] == [(8, 8)]
