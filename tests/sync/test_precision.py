"""Weights of other types than float32, and ranks whose types differ."""

import copy

import pytest
import torch
from torch import nn

from tests.loops import agreed, dense, fit, flat, loss_of, member, mlp, noise, push, sgd, shared
from thinwire.lab.simulate import simulate


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("pattern", ["multicast", "merge"])
def test_double_precision_is_kept(dtype, pattern):
    def build():
        return nn.ParameterList([noise(50).to(dtype), noise(7)])

    def loss(model, rank, step):
        return (model[0] * noise(50, rank=rank, step=step).double()).abs().sum() + 0 * model[
            1
        ].sum()

    def script(me):
        model = build()
        with me.attach(model, optimizer := sgd(model, 1e-9), ratio=1, pattern=pattern):
            fit(model, optimizer, me.rank, 20, loss)
        return flat(model)

    expected = dense(build(), 3, 20, loss, lambda model: sgd(model, 1e-9))
    assert (expected - flat(build())).abs().max() > 1e-8
    torch.testing.assert_close(agreed(simulate(3, script)), expected, atol=1e-13, rtol=0)


def x_of(sync):
    replica = member(sync).rounds.replica
    return torch.cat([replica.shared(t).view(-1) for t in range(len(replica.names))])


@pytest.mark.parametrize("coarse", [0, 1])
@pytest.mark.parametrize("seeds", [(0, 0), (0, 1)])
def test_ranks_in_bf16_and_float32_train_together(coarse, seeds):
    def script(me):
        model = mlp(seeds[me.rank]).to(torch.bfloat16 if me.rank == coarse else torch.float32)
        model[0].requires_grad_(False)
        with me.attach(model, optimizer := sgd(model), ratio=20) as sync:
            fit(model, optimizer, me.rank, 30)
            model.state_dict()
            x = x_of(sync)
        return x, flat(model).bfloat16(), loss_of(model, 9, 99)

    xs, final, losses = zip(*simulate(2, script), strict=True)
    agreed(xs), agreed(final)
    assert max(losses) < 0.5 * loss_of(mlp(), 9, 99)


def test_a_frozen_base_in_another_type_does_not_cross_the_link():
    def script(me):
        model = mlp(width=400)
        model[2].requires_grad_(False).to(torch.bfloat16 if me.rank else torch.float32)
        with me.attach(model, optimizer := sgd(model), ratio=1000) as sync:
            fit(model, optimizer, me.rank, 2, push)
        return sync.stats()["bytes_received"]

    assert max(simulate(2, script)) < 400 * 400


@pytest.mark.parametrize(
    ("saved_in", "resumed_in"),
    [(torch.bfloat16,) * 2, (torch.float16,) * 2, (torch.bfloat16, torch.float32)],
    ids=str,
)
def test_all_ranks_of_a_larger_run_may_load_rank_0s_half_precision_state(saved_in, resumed_in):
    def first(me):
        model = mlp().to(saved_in)
        with me.attach(model, optimizer := sgd(model), ratio=20) as sync:
            fit(model, optimizer, me.rank, 4)
            return copy.deepcopy(model.state_dict()), sync.state_dict()

    weights, state = simulate(2, first)[0]

    def second(me):
        model = mlp(seed=5).to(resumed_in)
        with me.attach(model, optimizer := sgd(model), ratio=20) as sync:
            model.load_state_dict(weights)
            sync.load_state_dict(state)
            assert torch.equal(
                x_of(sync), torch.cat([e["shared"].view(-1) for e in state["tensors"].values()])
            )
            fit(model, optimizer, me.rank, range(4, 8))
            assert not member(sync).rounds.replica.edits.any()
            return shared(model)

    agreed(simulate(3, second))
