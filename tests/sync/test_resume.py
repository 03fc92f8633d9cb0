"""Checkpoints: exact resume, other numbers of ranks, hosts with their own disks, and mishaps."""

import io
from pathlib import Path

import pytest
import torch
from torch import nn

import thinwire
from tests.loops import agreed, dense, fit, flat, mlp, noise, push, seeded, sgd, trained
from thinwire import load_checkpoint, save_checkpoint
from thinwire.lab.simulate import simulate

STORED = Path(__file__).parents[1] / "stored"


def adam(model):
    return torch.optim.AdamW(model.parameters(), 1e-2)


def plain(model):
    return sgd(model, momentum=0)


def small():
    return mlp(width=8)


def resuming(folder, until, build=mlp, optimizer=sgd, saves=(), **options):
    """A script that goes on from the newest checkpoint in `folder(rank)`."""
    loss = options.pop("loss", push)

    def script(me):
        model = build()
        made = optimizer(model)
        with me.attach(model, made, **{"ratio": 20} | options) as sync:
            found = load_checkpoint(folder(me.rank), sync, optimizer=made) or {"steps": 0}
            for step in range(found["steps"], until):
                fit(model, made, me.rank, [step], loss)
                if step + 1 in saves:
                    save_checkpoint(folder(me.rank), sync, optimizer=made, epoch=(step, "a"))
        return flat(model), found["steps"]

    return script


def run(workers, script):
    weights, steps = zip(*simulate(workers, script), strict=True)
    assert len(set(steps)) == 1
    return agreed(weights), steps[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimizer": adam},
        {"rule": "paper"},
        {"pattern": "merge"},
        {"sync_every": 3},
        {"build": lambda: mlp().bfloat16()},
    ],
    ids=lambda options: "-".join(options),
)
def test_resume_is_bit_identical(tmp_path, options):
    straight, _ = run(3, resuming(lambda _: tmp_path / "none", 20, **options))
    run(3, resuming(lambda _: tmp_path, 10, saves=[10], **options))
    resumed, steps = run(3, resuming(lambda _: tmp_path, 20, **options))
    assert steps == 10
    assert torch.equal(straight, resumed)
    assert torch.load(next(tmp_path.glob("*.pt")))["parts"]["epoch"] == (9, "a")


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_state_dicts_load_in_any_order(order):
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        with me.attach(model, optimizer, ratio=20) as sync:
            fit(model, optimizer, me.rank, 5)
            torch.save(
                [part.state_dict() for part in (model, optimizer, sync)], file := io.BytesIO()
            )
        model = mlp(seed=3)
        optimizer = sgd(model)
        with me.attach(model, optimizer, ratio=20) as sync:
            for i in order:
                (model, optimizer, sync)[i].load_state_dict(
                    torch.load(io.BytesIO(file.getvalue()))[i]
                )
            fit(model, optimizer, me.rank, range(5, 10))
        return flat(model)

    assert torch.equal(agreed(simulate(2, script)), agreed(simulate(2, trained(10, ratio=20))))


def test_residuals_keep_their_places_in_another_layout(tmp_path):
    def options(layout):
        return {
            "build": lambda: seeded(lambda: nn.Conv2d(6, 5, 3)).to(memory_format=layout),
            "optimizer": plain,
        }

    straight, _ = run(2, resuming(lambda _: tmp_path / "none", 8, **options(torch.preserve_format)))
    run(2, resuming(lambda _: tmp_path, 4, saves=[4], **options(torch.channels_last)))
    resumed, _ = run(2, resuming(lambda _: tmp_path, 8, **options(torch.contiguous_format)))
    assert torch.equal(straight, resumed)


@pytest.mark.parametrize("workers", [2, 3, 5])
@pytest.mark.parametrize("pattern", ["multicast", "merge"])
def test_no_residual_is_lost_on_another_number_of_ranks(tmp_path, workers, pattern):
    run(3, resuming(lambda _: tmp_path, 4, small, saves=[4], pattern=pattern))
    resumed, steps = run(workers, resuming(lambda _: tmp_path, 4, small))
    assert steps == 4
    torch.testing.assert_close(resumed, dense(small(), 3, 4, push))


def test_a_lone_process_takes_all_residuals(tmp_path):
    run(3, resuming(lambda _: tmp_path, 4, small, saves=[4]))
    model = small()
    with thinwire.attach(model, sgd(model)) as sync:
        assert load_checkpoint(tmp_path, sync)["steps"] == 4
    torch.testing.assert_close(flat(model), dense(small(), 3, 4, push))


def test_all_ranks_may_load_rank_0s_state(tmp_path):
    run(2, resuming(lambda _: tmp_path, 4, small, plain, saves=[4]))
    saved = torch.load(next(tmp_path.glob("*rank-0*")))

    def script(me):
        model = small()
        with me.attach(model, plain(model), ratio=20) as sync:
            model.load_state_dict(saved["model"])
            sync.load_state_dict(saved["sync"])
        return model[0].weight.detach()

    owed = saved["sync"]["tensors"]["0.weight"]["residual"] / 2
    torch.testing.assert_close(agreed(simulate(3, script)), saved["model"]["0.weight"] + owed)


def test_hosts_with_their_own_disks_leave_return_and_change_ranks(tmp_path):
    def on(*hosts):
        return lambda rank: tmp_path / hosts[rank]

    run(3, resuming(on("a", "b", "c"), 4, optimizer=adam, saves=[2, 4]))
    assert run(2, resuming(on("c", "b"), 8, optimizer=adam, saves=[6, 8]))[1] == 4
    assert run(4, resuming(on("a", "new", "b", "c"), 10, optimizer=adam))[1] == 8


@pytest.mark.parametrize("mishap", ["missing", "damaged"])
def test_resume_takes_the_newest_checkpoint_that_all_ranks_have(tmp_path, mishap):
    straight, _ = run(2, resuming(lambda _: tmp_path, 10, saves=[2, 4, 6, 8]))
    assert len(list(tmp_path.glob("*.pt"))) == 2 * 3
    newest = max(tmp_path.glob("*rank-1*"))
    newest.unlink() if mishap == "missing" else newest.write_bytes(newest.read_bytes()[:999])
    resumed, steps = run(2, resuming(lambda _: tmp_path, 10))
    assert steps == 6
    assert torch.equal(straight, resumed)


@pytest.fixture
def alone():
    model = small()
    with thinwire.attach(model, sgd(model)) as sync:
        yield sync


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named_and_spoils_nothing(tmp_path, alone):
    save_checkpoint(tmp_path, alone, epoch=1)
    (tmp_path / "rank-0.partial").symlink_to("/dev/full")
    with pytest.raises(thinwire.ThinwireError, match="No space left"):
        save_checkpoint(tmp_path, alone, epoch=2)
    assert load_checkpoint(tmp_path, alone) == {"steps": 0, "epoch": 1}


def test_what_cannot_be_saved_or_loaded_is_named(tmp_path, alone):
    with pytest.raises(thinwire.InputError, match=r"notes\['where'\] is a PosixPath"):
        save_checkpoint(tmp_path, alone, notes={"where": tmp_path})
    with pytest.raises(thinwire.InputError, match="format 99"):
        alone.load_state_dict(alone.state_dict() | {"format": 99})
    entry = {"residual": noise(3), "lead": noise(3)}
    with pytest.raises(thinwire.InputError, match=r"0\.bias has shape \(3,\)"):
        alone.load_state_dict(alone.state_dict() | {"tensors": {"0.bias": entry}})
    save_checkpoint(tmp_path, alone).write_bytes(b"junk")
    with pytest.raises(thinwire.InputError, match="no checkpoint can be read"):
        load_checkpoint(tmp_path, alone)


def stored_run(folder, until, saves=()):
    def build():
        return nn.ParameterList([torch.arange(60.0).view(6, 10)])

    def loss(model, rank, step):
        return (model[0] * torch.arange(60.0).view(6, 10).roll(7 * rank + step)).sum()

    script = resuming(lambda _: folder, until, build, saves=saves, loss=loss, pattern="merge")
    return run(2, script), dense(build(), 2, until, loss)


def test_a_checkpoint_of_format_1_still_resumes():
    (resumed, steps), expected = stored_run(STORED / "checkpoint-1", 5)
    assert steps == 3
    torch.testing.assert_close(resumed, expected, atol=1e-4, rtol=1e-5)
