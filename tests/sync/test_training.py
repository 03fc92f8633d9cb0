"""The arithmetic of a run: what arrives, and that all ranks end the same."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import thinwire
from tests.loops import (
    agreed,
    dense,
    fit,
    flat,
    loss_of,
    mlp,
    noise,
    push,
    seeded,
    sgd,
    shared,
    trained,
)
from thinwire.lab.simulate import simulate
from thinwire.sync.state import owed


@pytest.mark.parametrize("pattern", ["auto", "multicast"])
def test_lossless_rounds_are_dense_training(pattern):
    result = agreed(simulate(3, trained(20, ratio=1, pattern=pattern)))
    torch.testing.assert_close(result, dense(mlp(), 3, 20), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ratio": 2},
        {"ratio": 10_000},
        {"ratio": 30, "rule": "paper"},
        {"rule": thinwire.PaperRule(gamma=0.002)},
        {"ratio": 30, "rule": "topk"},
        {"ratio": 30, "pattern": "merge"},
        {"ratio": 30, "late": True},
        {"ratio": 30, "sync_every": 3},
        {"ratio": 1, "sync_every": 3},
        {"ratio": 1, "late": True},
    ],
    ids=str,
)
def test_all_movement_arrives_and_ranks_agree(options):
    result, start = agreed(simulate(3, trained(20, loss=push, **options))), flat(mlp())
    expected = dense(mlp(), 3, 20, push)
    assert (result - expected).square().sum() < 0.01 * (expected - start).square().sum()


@pytest.mark.parametrize("part_size", [2**19, 2000])
def test_finish_delivers_99_percent_of_the_residuals_energy(part_size, monkeypatch):
    monkeypatch.setattr("thinwire.rounds.flush._LEAST_PART", part_size)

    def script(me):
        model = mlp(width=256)
        optimizer = sgd(model)
        with me.attach(model, optimizer, ratio=300) as sync:
            fit(model, optimizer, me.rank, 20)
            with sync.shared():
                before = flat(model)
            entries = sync.state_dict()["tensors"].values()
        return flat(model) - before, torch.cat(
            [(e["residual"] - e["lead"]).view(-1) for e in entries]
        )

    moved, residuals = zip(*simulate(2, script), strict=True)
    owed = sum(residuals) / 2
    assert (agreed(moved) - owed).square().sum() < 0.005 * owed.square().sum()


@pytest.mark.parametrize(
    "kind", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "NAdam", "RAdam", "Rprop"]
)
def test_any_optimizer_learns(kind):
    def script(me):
        model = mlp()
        lr = {"SGD": 0.1, "Adadelta": 1.0, "RAdam": 0.02, "Adagrad": 0.01}.get(kind, 0.002)
        optimizer = getattr(torch.optim, kind)(model.parameters(), lr=lr)
        with me.attach(model, optimizer, ratio=30):
            fit(model, optimizer, me.rank, 40)
        return loss_of(model, 9, 99).detach()

    assert agreed(simulate(2, script)) < 0.6 * loss_of(mlp(), 9, 99)


def test_adam_moves_as_far_as_it_would_on_the_mean_gradient():
    def adam(model):
        return torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.5)

    start, expected = flat(mlp()), dense(mlp(), 4, 60, push, adam)
    result = agreed(simulate(4, trained(60, optimizer=adam, loss=push, ratio=1)))
    assert (result - expected).norm() < 0.3 * (expected - start).norm()
    assert 0.85 < (result - start).norm() / (expected - start).norm() < 1.15


def test_adam_on_equal_batches_is_left_alone():
    def same(model, _, step):
        return loss_of(model, 0, step)

    def adam(model):
        return torch.optim.AdamW(model.parameters())

    result = agreed(simulate(2, trained(10, optimizer=adam, loss=same, ratio=1)))
    torch.testing.assert_close(result, dense(mlp(), 1, 10, same, adam), atol=1e-5, rtol=0)


def test_weights_set_each_ranks_share():
    def script(me):
        return trained(3, loss=push, ratio=1, weight=1 + 2 * me.rank)(me)

    expected = dense(mlp(), 2, 3, lambda m, rank, step: (0.5 + rank) * push(m, rank, step))
    torch.testing.assert_close(agreed(simulate(2, script)), expected)


@pytest.mark.parametrize("options", [{"ratio": 30}, {"ratio": 30, "sync_every": 4}], ids=str)
def test_stats_count_real_bytes(options):
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        sync = me.attach(model, optimizer, **options)
        fit(model, optimizer, me.rank, 24)
        return sync.stats()

    stats = simulate(2, script)[0]
    assert stats["steps"] == 24
    assert stats["ratio"] == pytest.approx(30, rel=0.05)
    assert stats["encoded_bytes"] == pytest.approx(24 * 4 * len(flat(mlp())) / stats["ratio"])
    assert stats["bytes_sent"] > stats["encoded_bytes"]
    layer = stats["layers"]["4.weight"]
    assert layer["entropy"] == pytest.approx(0.5 * np.log(2 * np.pi * np.e * layer["sigma"] ** 2))
    assert layer["threshold"] > 0 and 0 < layer["density"] <= 1


def test_automatic_ratio_is_agreed_and_explained():
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        sync, chosen = me.attach(model, optimizer), []
        for step in range(8):
            fit(model, optimizer, me.rank, [step])
            chosen.append(sync.stats()["target_ratio"])
        return chosen, sync.stats()["reason"]

    first, second = simulate(2, script)
    assert first == second
    assert all(1 <= ratio <= len(flat(mlp())) / 100 for ratio in first[0])
    assert "s step" in first[1]


@pytest.mark.parametrize("batches", [(2, 5, 5), (5, 0, 3)])
@pytest.mark.parametrize("ratio", [1, 30])
def test_ranks_with_unequal_batches(batches, ratio):
    def small():
        return mlp(width=8)

    def script(me):
        return trained(batches[me.rank], small, plain, push, ratio=ratio)(me)

    def plain(model):
        return sgd(model, momentum=0)

    expected = dense(small(), 3, 5, lambda m, r, s: push(m, r, s) * (s < batches[r]), plain)
    torch.testing.assert_close(agreed(simulate(3, script)), expected)


def test_sparse_embedding_equals_dense_training():
    def build():
        return seeded(lambda: nn.Embedding(50, 4, sparse=True))

    def loss(model, rank, step):
        return model(torch.tensor([rank, 10 + rank * step, 49])).square().sum()

    result = agreed(simulate(2, trained(6, build, loss=loss, ratio=1)))
    torch.testing.assert_close(result, dense(build(), 2, 6, loss))


@pytest.mark.parametrize(("ratio", "momentum"), [(50, 0), (1, 0.9)])
def test_heads_used_by_both_ranks_by_one_and_by_neither(ratio, momentum):
    def build():
        return seeded(lambda: nn.ModuleList([nn.Linear(30, 30), nn.Linear(30, 30)]))

    def loss(model, rank, step):
        second = step < 3 or (step < 6 and rank == 0) or (step == 8 and rank == 1)
        return push(model[0], rank, step) + (push(model[1], rank, step) if second else 0)

    def optimizer(model):
        return sgd(model, momentum=momentum)

    result = agreed(simulate(2, trained(10, build, optimizer, loss, ratio=ratio)))
    torch.testing.assert_close(result, dense(build(), 2, 10, loss, optimizer))


def test_float32_masters_of_a_bf16_model():
    def run(attach, losses):
        model = mlp().bfloat16()
        masters = [p.detach().float().requires_grad_() for p in model.parameters()]
        with attach(model, optimizer := torch.optim.SGD(masters, 0.05)):
            for step in range(10):
                grads = [
                    torch.autograd.grad(loss, list(model.parameters()))
                    for loss in losses(model, step)
                ]
                for master, own in zip(masters, zip(*grads, strict=True), strict=True):
                    master.grad = torch.stack(own).float().mean(0)
                optimizer.step()
                for p, master in zip(model.parameters(), masters, strict=True):
                    p.data.copy_(master)
        return flat(model)

    def script(me, ratio):
        return run(partial(me.attach, ratio=ratio), lambda m, step: [push(m, me.rank, step)])

    expected = run(thinwire.attach, lambda m, step: [push(m, rank, step) for rank in range(2)])
    for ratio in (1, 50):
        result = agreed(simulate(2, partial(script, ratio=ratio)))
        assert (result - expected).float().norm() < 0.02 * expected.float().norm()


@pytest.mark.parametrize("ratio", [30, 300])
@pytest.mark.parametrize("pattern", ["multicast", "merge"])
def test_the_rounds_alone_deliver_the_movement(ratio, pattern):
    """With no `finish`: what is not in the shared weights is owed, and that is the lesser part."""

    def steady(model, rank, step):
        return push(model, 0, 0) + 0.3 * push(model, rank, step)

    def script(me):
        model = mlp(width=48)
        sync = me.attach(model, optimizer := sgd(model, 0.01), ratio=ratio, pattern=pattern)
        fit(model, optimizer, me.rank, ratio, steady)
        debt = torch.cat([t.view(-1) for t in owed(sync.state_dict()).values()])
        me.barrier.wait()
        return shared(model), debt

    weights, debts = zip(*simulate(3, script), strict=True)
    start, expected = (
        flat(mlp(width=48)),
        dense(mlp(width=48), 3, ratio, steady, lambda m: sgd(m, 0.01)),
    )
    torch.testing.assert_close(agreed(weights) + sum(debts), expected, atol=1e-3, rtol=1e-4)
    assert (weights[0] - expected).norm() < 0.3 * (expected - start).norm()


def test_after_a_long_run_finish_sends_only_what_is_not_negligible():
    def script(me, steps):
        model = mlp()
        with me.attach(model, optimizer := sgd(model), ratio=200) as sync:
            fit(model, optimizer, me.rank, steps, lambda m, r, s: push(m, 0, 0) + push(m, r, s))
            result = shared(model) + 0, owed(sync.state_dict()), sync.stats()["bytes_sent"]
        return *result[:2], flat(model), sync.stats()["bytes_sent"] - result[2]

    before, debts, final, sent = zip(*simulate(2, partial(script, steps=300)), strict=True)
    whole = before[0] + sum(torch.cat([t.view(-1) for t in debt.values()]) for debt in debts)
    movement = (whole - flat(mlp())).square().sum()
    assert (agreed(final) - whole).square().sum() < min(
        0.015 * movement, (before[0] - whole).square().sum() / 4
    )
    assert 8 * sent[0] < 3 * len(whole)


@pytest.mark.parametrize("rule", ["entropy", "paper", "topk"])
def test_zero_updates_and_odd_parameters(rule):
    def script(me):
        model = nn.ParameterList([torch.ones(()), torch.ones(0), torch.ones(3, 50)])
        optimizer = sgd(model, momentum=0)
        with me.attach(model, optimizer, ratio=5, rule=rule) as sync:
            for step, scale in enumerate([0, me.rank, 0, 1]):
                optimizer.zero_grad()
                (scale * push(model, me.rank, step)).backward()
                optimizer.step()
                layers = sync.stats()["layers"].values()
                assert np.isfinite([list(layer.values()) for layer in layers]).all()
        return flat(model)

    expected = 1 - 0.025 * (noise(rank=1, step=1) + noise(rank=0, step=3) + noise(rank=1, step=3))
    torch.testing.assert_close(agreed(simulate(2, script))[0], expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions_lose_only_the_optimizers_rounding(dtype):
    def script(me):
        model = mlp(width=16).to(dtype)
        optimizer, moved = sgd(model), 0
        with me.attach(model, optimizer, ratio=20):
            for step in range(10):
                optimizer.zero_grad()
                loss_of(model, me.rank, step).backward()
                before = flat(model).double()
                after = []
                hook = optimizer.register_step_post_hook(lambda *_, a=after: a.append(flat(model)))
                optimizer.step()
                hook.remove()
                moved += after[0].double() - before
        return flat(model), moved

    results, moves = zip(*simulate(2, script), strict=True)
    expected = flat(mlp(width=16).to(dtype)).double() + sum(moves) / 2
    tolerance = max(torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(agreed(results).double(), expected, rtol=tolerance, atol=1e-6)


def test_a_lone_process_just_trains():
    model = mlp()
    optimizer = sgd(model)
    with thinwire.attach(model, optimizer, ratio=300) as sync:
        fit(model, optimizer, 0, 5)
        with sync.shared():
            sync.load_state_dict(sync.state_dict())
    assert (sync.rank, sync.world_size, sync.stats()["steps"]) == (0, 1, 5)
    assert torch.equal(flat(model), dense(mlp(), 1, 5))


@pytest.mark.parametrize(
    "options",
    [
        {"ratio": 0.5},
        {"ratio": "fast"},
        {"ratio": float("nan")},
        {"ratio": True},
        {"rule": "best"},
        {"rule": thinwire.PaperRule},
        {"pattern": "ring"},
        {"weight": 0},
        {"timeout": -1},
        {"sync_every": 1.5},
        {"schedule": "no"},
        {"ration": 3},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    model = mlp()
    with pytest.raises(thinwire.InputError, match=next(iter(options))):
        thinwire.attach(model, sgd(model), **options)


def test_another_models_optimizer_is_refused():
    with pytest.raises(thinwire.InputError, match="none of the model's parameters"):
        thinwire.attach(mlp(), sgd(mlp()))
