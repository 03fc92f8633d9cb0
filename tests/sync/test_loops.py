"""What real training loops do to a model and its optimizer."""

import copy
import io
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import thinwire
from tests.loops import (
    agreed,
    dense,
    fit,
    flat,
    loss_of,
    member,
    mlp,
    noise,
    push,
    seeded,
    sgd,
    trained,
)
from thinwire.lab.simulate import simulate


def errors_of(workers, script):
    errors = simulate(workers, script, keep_errors=True)
    assert all(isinstance(error, thinwire.ThinwireError) for error in errors), errors
    return [str(error) for error in errors]


def test_idle_and_frozen_weights_stay_put():
    def script(me):
        model = mlp()
        model.idle = nn.Parameter(noise(500))
        model[0].requires_grad_(False)
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
        with me.attach(model, optimizer, ratio=30):
            fit(model, optimizer, me.rank, 10, lambda m, r, s: loss_of(m, r, s) + 0 * m.idle.sum())
        assert torch.equal(model.idle, noise(500))
        assert torch.equal(flat(model[0]), flat(mlp()[0]))
        return flat(model)

    agreed(simulate(2, script))


@pytest.mark.parametrize("how", ["unfreeze", "group", "optimizer"])
@pytest.mark.parametrize(
    "options", [{"ratio": 1}, {"ratio": 20}, {"ratio": 20, "pattern": "merge"}]
)
def test_layers_that_join_later_are_synchronised(how, options):
    def run(attach, loss, rank):
        model = mlp()
        model[0].requires_grad_(False)
        optimizer = sgd(model if how == "unfreeze" else model[1:])
        sync = attach(model, optimizer)
        fit(model, optimizer, rank, 5, loss)
        model[0].requires_grad_(True)
        if how == "group":
            optimizer.add_param_group({"params": model[0].parameters()})
        optimizer = sgd(model) if how == "optimizer" else optimizer
        fit(model, optimizer, rank, range(5, 10), loss)
        with sync.shared():
            shared = flat(model)
        sync.finish()
        return torch.stack([shared, flat(model)])

    shared, result = agreed(
        simulate(3, lambda me: run(lambda *a: me.attach(*a, **options), loss_of, me.rank))
    )
    assert not torch.equal(shared[:1600], flat(mlp())[:1600])
    if options["ratio"] == 1:
        mean = run(thinwire.attach, lambda m, _, s: sum(loss_of(m, r, s) for r in range(3)) / 3, 0)
        torch.testing.assert_close(result, mean[1])


def test_a_finished_rank_follows_a_layer_that_joins_later():
    def script(me):
        model = mlp()
        model[0].requires_grad_(False)
        optimizer = sgd(model)
        with me.attach(model, optimizer, ratio=20):
            fit(model, optimizer, me.rank, 2)
            if me.rank:
                fit(model.requires_grad_(), optimizer, me.rank, 3)
        return flat(model[0])

    assert not torch.equal(agreed(simulate(2, script)), flat(mlp()[0]))


class Twice(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("closure", [False, True])
def test_micro_batches_closures_and_subclasses_make_one_round_a_step(closure):
    def script(me):
        model = mlp()
        sgd(model)  # Only once a class has an instance do its steps fire hooks.
        optimizer = Twice(model.parameters(), 0.05, 0.9)
        with me.attach(model, optimizer, ratio=1) as sync:
            for step in range(5):

                def passes(step=step):
                    optimizer.zero_grad()
                    for _ in range(4):
                        (loss_of(model, me.rank, step) / 4).backward()

                optimizer.step(passes if closure else passes())
            assert sync.stats()["steps"] == 5
            assert sync.stats()["ratio"] == pytest.approx(1, rel=0.01)
        return flat(model)

    torch.testing.assert_close(agreed(simulate(2, script)), dense(mlp(), 2, 5))


def test_a_step_that_raised_does_not_hide_later_ones():
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        with me.attach(model, optimizer, ratio=1):
            with pytest.raises(ZeroDivisionError):
                optimizer.step(lambda: 1 / 0)
            fit(model, optimizer, me.rank, 3)
        return flat(model)

    torch.testing.assert_close(agreed(simulate(2, script)), dense(mlp(), 2, 3))


@pytest.mark.parametrize("together", [False, True])
def test_two_optimizers(together):
    def script(me):
        model = mlp()
        optimizers = [sgd(model[:2]), sgd(model[2:])]
        groups = [optimizers] if together else optimizers
        syncs = [me.attach(model, each, ratio=10) for each in groups]
        for step in range(6):
            fit(model, optimizers[step % 2], me.rank, [step], push)
        for sync in syncs:
            sync.finish()
        return flat(model)

    def script_alone(model, rank):
        optimizers = [sgd(model[:2]), sgd(model[2:])]
        for step in range(6):
            fit(model, optimizers[step % 2], rank, [step], push)
        return flat(model)

    expected = (script_alone(mlp(), 0) + script_alone(mlp(), 1)) / 2
    torch.testing.assert_close(agreed(simulate(2, script)), expected, atol=0.03, rtol=0)


def test_copies_and_pickles_are_inert_and_finish_leaves_no_hooks():
    def script(me):
        model = mlp()
        optimizer, keys = sgd(model), list(model.state_dict())
        with me.attach(model, optimizer, ratio=20) as sync:
            fit(model, optimizer, me.rank, 3)
            twin, file = copy.deepcopy(model), io.BytesIO()
            fit(model, optimizer, me.rank, 1)
            torch.save(model, file)
            for other in (twin, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
                assert {type(p) for p in other.parameters()} == {nn.Parameter}
                fit(other, sgd(other), me.rank, 1 + me.rank)
                assert torch.equal(other.state_dict()["0.weight"], other[0].weight)
            assert sync.stats()["steps"] == 4
            assert list(model.state_dict()) == keys
            fit(model, optimizer, me.rank, 1)
        assert {type(p) for p in model.parameters()} == {nn.Parameter}
        assert not any(m._state_dict_hooks or m._load_state_dict_pre_hooks for m in model.modules())
        return flat(model)

    agreed(simulate(2, script))


def test_buffers_and_a_rank_that_evaluates_alone():
    def script(me, evaluate):
        model = seeded(lambda: nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4)))
        model.register_buffer("table", noise(1_000_000))
        optimizer = sgd(model)
        with me.attach(model, optimizer, ratio=3) as sync:
            for step in range(6):
                fit(model, optimizer, me.rank, [step])
                if me.rank == 0 and evaluate:
                    saved = model.state_dict()["0.weight"]
                    with sync.shared():
                        assert torch.equal(model[0].weight, saved)
                        loss_of(model.eval(), 0, 0)
                    model.train()
            own = model[1].running_mean.clone()
        assert sync.stats()["bytes_sent"] < 100_000
        return (
            torch.cat([t.view(-1) for t in model.state_dict().values()]),
            own,
            model[1].running_mean,
        )

    states, own, final = zip(*simulate(2, lambda me: script(me, True)), strict=True)
    torch.testing.assert_close(final[0], sum(own) / 2)
    assert torch.equal(agreed(states), simulate(2, lambda me: script(me, False))[0][0])


def test_state_dict_is_the_same_on_all_ranks_and_keeps_ties():
    def script(me):
        model = seeded(
            lambda: nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 4))
        )
        model[1].weight = model[0].weight
        optimizer = sgd(model)
        sync = me.attach(model, optimizer, ratio=20)
        fit(model, optimizer, me.rank, 4)
        state = model.state_dict()
        assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
        assert "1.weight" not in sync.state_dict()["tensors"]
        return torch.cat([t.view(-1) for t in [*state.values(), *model[2].state_dict().values()]])

    agreed(simulate(2, script))


@pytest.mark.parametrize("options", [{"ratio": 50}, {"ratio": 1}, {"ratio": 50, "late": True}])
@pytest.mark.parametrize("through", ["data", "alias"])
def test_clamps_and_masks_hold(options, through):
    def script(me):
        model = mlp()
        optimizer, mask = sgd(model), noise(96, 96) > 0
        aliases = model[0].weight.data, model[2].weight.data
        with me.attach(model, optimizer, **options):
            for step in range(12):
                fit(model, optimizer, me.rank, [step], push)
                first, second = (
                    aliases if through == "alias" else (model[0].weight.data, model[2].weight.data)
                )
                first.clamp_(-0.1, 0.1)
                second.mul_(mask)
                assert not model[2].weight[~mask].any()
        assert model[0].weight.abs().max() <= 0.1
        assert not model[2].weight[~mask].any()
        return flat(model)

    agreed(simulate(3, script))


def test_pruning_with_pytorchs_own_masks_ends_the_same_on_all_ranks():
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        with me.attach(model, optimizer, ratio=50):
            fit(model, optimizer, me.rank, 5, push)
            prune.l1_unstructured(model[2], "weight", 0.5)
            fit(model, optimizer, me.rank, 5)
        return prune.remove(model[2], "weight").weight.detach()

    assert (agreed(simulate(2, script)) == 0).float().mean() == 0.5


def test_a_model_can_be_attached_again_after_an_error():
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        with suppress(KeyboardInterrupt, thinwire.PeerLost), me.attach(model, optimizer):
            fit(model, optimizer, me.rank, 2)
            raise KeyboardInterrupt
        with me.attach(model, optimizer):
            fit(model, optimizer, me.rank, 2)
        return flat(model)

    agreed(simulate(2, script))


def test_a_single_write_is_kept():
    def script(me):
        model = mlp(width=8)
        optimizer = sgd(model, lr=0)
        with me.attach(model, optimizer, ratio=50):
            fit(model, optimizer, me.rank, 2)
            model[4].bias.data.add_(2.0 * me.rank)
            fit(model, optimizer, me.rank, 2)
        return model[4].bias.detach()

    torch.testing.assert_close(agreed(simulate(2, script)), mlp(width=8)[4].bias.detach() + 1)


@pytest.mark.parametrize(("loaders", "steps"), [((0, 1), (5, 5)), ((1,), (5, 5)), ((0, 1), (2, 5))])
def test_weights_loaded_before_finish_are_the_final_ones(loaders, steps):
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        with me.attach(model, optimizer, ratio=50):
            fit(model, optimizer, me.rank, steps[me.rank])
            if me.rank in loaders:
                model.load_state_dict(mlp(seed=7).state_dict())
        return flat(model)

    assert torch.equal(agreed(simulate(2, script)), flat(mlp(seed=7)))


def test_loading_different_weights_is_an_error_on_every_rank():
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        with me.attach(model, optimizer, ratio=50):
            if me.rank == 1:
                model.load_state_dict(mlp(seed=7).state_dict())
            fit(model, optimizer, me.rank, 3)

    assert all("load the same on every rank" in text for text in errors_of(3, script))


@pytest.mark.parametrize("steps", [5, 110])
@pytest.mark.parametrize("odd", [0, 2])
def test_drift_is_an_error_that_names_the_rank(odd, steps):
    def script(me):
        model = mlp(width=4)
        optimizer = sgd(model)
        with me.attach(model, optimizer, ratio=5) as sync:
            fit(model, optimizer, me.rank, 2)
            with sync.shared():  # Stands for a fault in memory.
                for tensor in (model[0].weight.data, member(sync).rounds.replica.shared(0)):
                    tensor[0, 0] += 1e-6 * (me.rank == odd)
            fit(model, optimizer, me.rank, steps)

    assert all(f"shared weights of rank {odd} differ" in text for text in errors_of(3, script))


@pytest.mark.parametrize("ratio", [1, 30])
def test_a_nan_update_reaches_no_one_and_is_named(ratio):
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        me.attach(model, optimizer, ratio=ratio)
        fit(model, optimizer, me.rank, 2)
        loss_of(model, me.rank, 2).backward()
        if me.rank == 1:
            model[2].bias.grad[3] = torch.nan
        with pytest.raises(thinwire.ThinwireError, match=r"rank 1's update of 2\.bias"):
            optimizer.step()
            fit(model, optimizer, me.rank, 2)
        assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
        me.syncs.pop().__exit__(None, RuntimeError(), None)

    simulate(3, script)


@pytest.mark.parametrize("signs", ["skip", "nan", "nan, skip", "nan, zero, skip"])
def test_a_skipped_step_is_one_empty_round(signs):
    def script(me):
        model = mlp()
        optimizer = sgd(model, momentum=0)
        acts = {
            "nan": lambda: (loss_of(model, 0, 0) * torch.nan).backward(),
            "zero": lambda: optimizer.zero_grad(),
            "skip": lambda: sync.skip(),
        }
        with me.attach(model, optimizer, ratio=1) as sync:
            for step in range(4):
                if (me.rank, step) == (1, 2):
                    for sign in ["zero", *signs.split(", ")]:
                        acts[sign]()
                else:
                    fit(model, optimizer, me.rank, [step])
            assert sync.stats()["steps"] == 4
        return flat(model)

    def loss(model, rank, step):
        return loss_of(model, rank, step) * ((rank, step) != (1, 2))

    expected = dense(mlp(), 2, 4, loss, lambda model: sgd(model, momentum=0))
    torch.testing.assert_close(agreed(simulate(2, script)), expected)


def test_rank_0s_weights_win_and_go_only_to_ranks_that_differ():
    def script(me):
        model = mlp(seed=me.rank == 2, width=400)
        sync = me.attach(model, sgd(model), ratio=1000)
        return flat(model), sync.stats()["bytes_received"]

    weights, received = zip(*simulate(3, script), strict=True)
    assert torch.equal(agreed(weights), flat(mlp(width=400)))
    assert received[1] < 4 * len(weights[0]) / 4 < received[2] / 4


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"build": lambda: mlp(width=8)}, "0.weight"),
        ({"build": lambda: mlp().double()}, "float64"),
        ({"ratio": 5}, "ratio"),
        ({"rule": "topk"}, "rule"),
    ],
)
def test_any_other_difference_is_named_on_every_rank(change, named):
    texts = errors_of(3, lambda me: trained(**change if me.rank == 2 else {})(me))
    assert all(named in text and "rank 2" in text for text in texts)


def test_another_version_is_named(monkeypatch):
    versions = iter(["0.1.0", "9.9.9"])
    monkeypatch.setattr("thinwire.rounds.start.version", lambda _: next(versions))
    assert all("9.9.9" in text for text in errors_of(2, trained()))
