"""Checkpoints: exact resume, other numbers of ranks, hosts with their own disks, and mishaps."""

import io
import random
import re
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import thinwire
from tests.loops import agreed, dense, fit, flat, mlp, noise, push, seeded, sgd, trained
from thinwire import load_checkpoint, save_checkpoint
from thinwire.lab.simulate import simulate
from thinwire.sync import serialization
from thinwire.sync.archive import Reader
from thinwire.weights import pieces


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_rank_with_no_file_is_sent_each_value_that_it_lacks_once(tmp_path, dtype):
    def build():
        model = mlp().to(dtype)
        model.append(nn.Linear(96, 96)).append(nn.Linear(96, 96))
        model[5].weight, model[5].bias = model[2].weight, model[2].bias
        model[6].weight = nn.Parameter(noise(96, 96), requires_grad=False)
        model[6].bias = None
        return model

    def script(me):
        optimizer = plain(model := build())
        with me.attach(model, optimizer, ratio=20) as sync:
            before = sync.stats()["bytes_received"]
            load_checkpoint(tmp_path, sync, optimizer=optimizer)
            received = sync.stats()["bytes_received"] - before
            me.barrier.wait()
            shared = torch.cat(
                [e["shared"].flatten() for e in sync.state_dict()["tensors"].values()]
            )
            fit(model, optimizer, me.rank, range(4, 6), push)
        return shared, flat(model), received

    run(2, resuming(lambda _: tmp_path, 4, build, plain, saves=[4]))
    shared, final, received = zip(*simulate(3, script), strict=True)
    agreed(final)
    assert agreed(shared).nbytes < received[2] < 1.4 * shared[0].nbytes


@pytest.mark.parametrize("seed", range(4))
def test_any_checked_value_reaches_the_ranks_of_a_chain(monkeypatch, seed):
    monkeypatch.setattr(pieces, "_PIECE", 7)
    draw = random.Random(seed)
    kinds = [torch.bool, torch.uint8, torch.bfloat16, torch.int64, torch.complex128]

    def tensor():
        shape = [draw.choice([0, 1, 3, 5, 5]) for _ in range(draw.randrange(4))]
        values = noise(*shape, step=draw.randrange(3)).abs().mul(9).to(draw.choice(kinds))
        return values.permute(draw.sample(range(len(shape)), len(shape)))

    value = {1: [tensor() for _ in range(4 * seed)], "rest": (2.5, {"empty": torch.ones(0, 2)})}

    def script(me):
        with me.attach(model := small(), sgd(model), ratio=20) as sync, Reader() as reader:
            given, held = value if me.rank == 2 else None, value[1][me.rank :: 3] + value[1][:1]
            return serialization.pass_along(sync.group, [2, 0, 3], given, held, reader)

    first, outside, _, last = simulate(4, script)
    assert outside is None
    torch.testing.assert_close([first, last], [value, value], atol=0, rtol=0)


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
    with pytest.warns(UserWarning, match="no file of rank 0 of 3"):
        assert run(2, resuming(on("c", "b"), 8, optimizer=adam, saves=[6, 8]))[1] == 4
    assert run(4, resuming(on("a", "new", "b", "c"), 10, optimizer=adam))[1] == 8


def test_a_leftover_on_a_returning_host_does_not_set_the_run_back(tmp_path):
    def on(*hosts):
        return lambda rank: tmp_path / hosts[rank]

    run(2, resuming(on("a", "a"), 1, small, saves=[1]))
    run(2, resuming(on("b", "c"), 4, small, saves=[2, 3, 4]))
    with pytest.warns(UserWarning, match="no file of rank 1 of 2"):
        assert run(2, resuming(on("a", "b"), 4, small))[1] == 4


def flip_a_weight(path):
    data = bytearray(path.read_bytes())
    data[data.index(torch.load(path)["model"]["2.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(data)


MISHAPS = {
    "missing": Path.unlink,
    "cut": lambda path: path.write_bytes(path.read_bytes()[:999]),
    "flipped": flip_a_weight,
}


@pytest.mark.parametrize("mishap", MISHAPS)
@pytest.mark.parametrize(("victims", "newest"), [({8: 1}, 6), ({8: 1, 6: 0}, 4)])
def test_resume_takes_the_newest_checkpoint_that_is_whole(tmp_path, mishap, victims, newest):
    straight, _ = run(2, resuming(lambda _: tmp_path, 10, small, saves=[2, 4, 6, 8]))
    assert len(list(tmp_path.glob("*.pt"))) == 2 * 3
    paths = [next(tmp_path.glob(f"*0{step}-run-*rank-{rank}*")) for step, rank in victims.items()]
    for path in paths:
        MISHAPS[mishap](path)
    with nullcontext([]) if mishap == "missing" else pytest.warns(UserWarning) as caught:
        resumed, steps = run(2, resuming(lambda _: tmp_path, 10, small))
    assert steps == newest
    assert torch.equal(straight, resumed)
    named = {str(each.message).partition(" is damaged")[0] for each in caught}
    assert named == {str(path) for path in paths if mishap != "missing"}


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


def test_no_flipped_bit_changes_what_is_loaded(tmp_path):
    model = nn.Linear(2, 2)
    with thinwire.attach(model, sgd(model)) as sync:
        with torch.utils.serialization.config.patch("save.compute_crc32", False):
            path = save_checkpoint(tmp_path, sync, epoch=7)
        saved, data, refused = flat(model), path.read_bytes(), 0
        # Most of the file is the generators' states, and its index is at the end.
        draw = random.Random(0)
        for at in draw.sample(range(len(data)), 50) + draw.sample(range(-1000, 0), 100):
            flipped = bytearray(data)
            flipped[at] ^= 1 << draw.randrange(8)
            path.write_bytes(flipped)
            nn.init.zeros_(model.weight)
            try:
                assert load_checkpoint(tmp_path, sync) == {"epoch": 7, "steps": 0}
                assert torch.equal(flat(model), saved)
            except thinwire.InputError as error:
                assert path.name in str(error)
                refused += 1
    assert refused > 50


def test_an_optimizer_in_use_is_loaded_in_place_and_keeps_nothing_of_the_file(tmp_path, alone):
    def moments():
        return [value for each in optimizer.state.values() for value in each.values() if value.ndim]

    fit(alone.model, optimizer := adam(alone.model), 0, 2)
    path = save_checkpoint(tmp_path, alone, optimizer=optimizer)
    saved, old = [each.clone() for each in moments()], moments()
    fit(alone.model, optimizer, 0, 2)
    load_checkpoint(tmp_path, alone, optimizer=optimizer)
    load_checkpoint(tmp_path, alone, optimizer=(fresh := adam(alone.model)))
    path.write_bytes(bytes(path.stat().st_size))
    assert {each.data_ptr() for each in moments()} == {each.data_ptr() for each in old}
    torch.testing.assert_close(moments(), saved, atol=0, rtol=0)
    torch.testing.assert_close(fresh.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("workers", [2, 3])
def test_sparse_moments_resume(tmp_path, workers):
    def loss(model, rank, step):
        return model(torch.tensor([rank + step, 9])).square().sum()

    def script(until, **options):
        def build():
            return seeded(lambda: nn.Embedding(12, 8, sparse=True))

        return resuming(lambda _: tmp_path, until, build, loss=loss, **options)

    run(2, script(3, saves=[3]))
    assert run(workers, script(5))[1] == 3


def test_parts_may_be_lists_and_dicts(tmp_path, alone):
    def parts():
        first, second = (adam(alone.model[i]) for i in (0, 2))
        steps = torch.optim.lr_scheduler.MultiStepLR(first, [1])
        return {"optimizer": [first, second], "rest": {"lr": (steps,), "best": 0.5}, "epoch": 0}

    saved, fresh = parts() | {"epoch": 3}, parts()
    for optimizer in saved["optimizer"]:
        fit(alone.model, optimizer, 0, 1)
    saved["rest"]["lr"][0].step()
    save_checkpoint(tmp_path, alone, **saved)
    returned = load_checkpoint(tmp_path, alone, **fresh)
    for one, other in zip(saved["optimizer"], fresh["optimizer"], strict=True):
        torch.testing.assert_close(one.state_dict()["state"], other.state_dict()["state"])
    assert fresh["rest"]["lr"][0].last_epoch == 1
    assert (returned["epoch"], returned["rest"]["best"]) == (3, 0.5)
    assert "optimizer" not in returned
    with pytest.raises(thinwire.InputError, match="no list of 1 under 'optimizer'"):
        load_checkpoint(tmp_path, alone, optimizer=fresh["optimizer"][:1])
    with pytest.raises(thinwire.InputError, match="no part named 'other' in 'rest'"):
        load_checkpoint(tmp_path, alone, rest={"other": fresh["optimizer"][0]})


@pytest.mark.parametrize("kind", ["cuda", "mps", "xpu"])
def test_every_generator_goes_on_where_it_was(tmp_path, alone, monkeypatch, kind):
    class Elsewhere(torch.Tensor):
        device = torch.device(kind, 0)

    generator, module = torch.Generator(), getattr(torch, kind)
    monkeypatch.setattr(module, "get_rng_state", lambda _: generator.get_state())
    monkeypatch.setattr(module, "set_rng_state", lambda state, _: generator.set_state(state))
    alone.model.register_buffer("far", torch.ones(1).as_subclass(Elsewhere), persistent=False)

    def draw():
        on_device = torch.rand(1, generator=generator)
        return on_device.item(), torch.rand(1).item(), random.random(), np.random.randn()

    save_checkpoint(tmp_path, alone)
    drawn = draw()
    load_checkpoint(tmp_path, alone)
    assert draw() == drawn


def test_large_tensors_load_in_pieces_and_a_hook_may_write_to_them(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE", 50)
    model = nn.Conv2d(16, 16, 3).to(memory_format=torch.channels_last)
    with thinwire.attach(model, sgd(model)) as sync:
        save_checkpoint(tmp_path, sync)
        saved = model.weight.detach().clone()
        nn.init.zeros_(model.weight)
        load_checkpoint(tmp_path, sync)
        assert torch.equal(model.weight, saved)

        def double(_, state, *__):
            state["weight"] *= 2

        model.register_load_state_dict_pre_hook(double)
        load_checkpoint(tmp_path, sync)
        assert torch.equal(model.weight, 2 * saved)


def test_what_cannot_be_saved_or_loaded_is_named(tmp_path, alone):
    with pytest.raises(thinwire.InputError, match=r"notes\['where'\] is a PosixPath"):
        save_checkpoint(tmp_path, alone, notes={"where": tmp_path})
    path = save_checkpoint(tmp_path, alone)
    torch.save(torch.load(path) | {"format": 99}, path)
    with pytest.raises(thinwire.InputError, match=re.escape(f"{path} has format 99")):
        load_checkpoint(tmp_path, alone)
    with pytest.raises(thinwire.InputError, match="format 99"):
        alone.load_state_dict(alone.state_dict() | {"format": 99})
    entry = {"residual": noise(3), "lead": noise(3)}
    with pytest.raises(thinwire.InputError, match=r"0\.bias has shape \(3,\)"):
        alone.load_state_dict(alone.state_dict() | {"tensors": {"0.bias": entry}})
    save_checkpoint(tmp_path, alone).write_bytes(b"junk")
    with pytest.raises(thinwire.InputError, match="no checkpoint can be read"):
        load_checkpoint(tmp_path, alone)
