"""What the view, the lead, the overshoot and the gain do for a run, and may not do to it."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.loops import agreed, dense, fit, flat, mlp, noise, push, sgd, shared, trained
from thinwire.compress.entries import Blocks, Entries
from thinwire.compress.quantise import quantise
from thinwire.lab.simulate import simulate
from thinwire.weights import corrections


@pytest.mark.parametrize("workers", [2, 4])
@pytest.mark.parametrize("spread", [3, 4000])
def test_a_run_that_dense_sgd_only_just_survives_converges(workers, spread):
    """One direction, over few weights or over all, has 80% of the curvature that SGD can bear."""
    sharp = noise(4000) * (torch.arange(4000) < spread)
    sharp /= sharp.norm()

    def build():
        return nn.ParameterList([sharp.clone()])

    def loss(model, rank, step):
        jitter = 0.02 * noise(4000, rank=rank, step=step)
        total = 30 * (model[0] @ sharp) ** 2 + 0.05 * model[0].square().sum() + model[0] @ jitter
        return total * min((step + 1) / 10, (200 - step) / 100, 1)  # A warm-up, and a decay.

    assert abs(dense(build(), workers, 200, loss) @ sharp) < 0.1
    weights = agreed(simulate(workers, trained(200, build, loss=loss, ratio=100)))
    assert abs(weights @ sharp) < 0.1


def test_a_swing_does_not_come_back_at_a_steady_rate():
    sharp, seen = noise(4000) * (torch.arange(4000) < 3), []
    sharp /= sharp.norm()

    def loss(model, rank, step):
        seen.append((step, abs((model[0] @ sharp).item())))
        jitter = 0.02 * noise(4000, rank=rank, step=step)
        total = 10 * (model[0] @ sharp) ** 2 + 0.05 * model[0].square().sum() + model[0] @ jitter
        return total * min((step + 1) / 10, 1)

    simulate(2, trained(600, lambda: nn.ParameterList([sharp.clone()]), loss=loss, ratio=100))
    loud = [step for step, size in seen if size > 0.3 and step > 40]
    assert max(loud, default=0) - min(loud, default=0) < 40  # Once at most, and briefly.
    assert max(size for step, size in seen if step >= 500) < 0.1


def loss_left(lr, ratio, steps):
    """On a noisy quadratic, of the weights that the rounds have delivered."""
    curvature = torch.logspace(-1, 0, 6000)

    def loss(model, rank, step):
        jitter = 0.1 * noise(6000, rank=rank, step=step)
        return curvature @ model[0].square() / 2 + model[0] @ jitter

    def script(me):
        model = nn.ParameterList([noise(6000, step=999)])
        me.attach(model, optimizer := sgd(model, lr), ratio=ratio, schedule=False)
        fit(model, optimizer, me.rank, steps, loss)
        return curvature @ shared(model).square()

    return agreed(simulate(2, script))


def test_the_lead_damps_the_ringing_that_momentum_and_a_residual_make_together(monkeypatch):
    with_it = loss_left(0.1, 30, 80)
    monkeypatch.setattr("thinwire.weights.corrections._LEAD_SHARE", 0.0)
    assert with_it < 0.8 * loss_left(0.1, 30, 80)


def test_the_overshoot_brings_drifting_weights_in_sooner(monkeypatch):
    with_it = loss_left(0.003, 300, 150)
    monkeypatch.setattr("thinwire.weights.corrections._OVERSHOOT", 0.0)
    assert with_it < 0.9 * loss_left(0.003, 300, 150)


def test_the_gain_lets_adam_on_noisy_ranks_learn_as_fast_as_on_their_mean(monkeypatch):
    def loss(model, rank, step):
        return model[0].square().sum() / 2 + 10 * model[0] @ noise(2000, rank=rank, step=step)

    def build():
        return nn.ParameterList([torch.ones(2000)])

    def adam(model):
        return torch.optim.Adam(model.parameters(), 0.03)

    def progress():
        return 1 - agreed(simulate(4, trained(50, build, adam, loss, ratio=1))).mean().item()

    wanted = 1 - dense(build(), 4, 50, loss, adam).mean().item()
    assert progress() == pytest.approx(wanted, rel=0.12)
    monkeypatch.setattr("thinwire.weights.corrections._MOST_GAIN", 1.0)
    assert progress() < 0.7 * wanted


def test_all_that_was_sent_ahead_is_taken_back():
    result, expected = (
        agreed(simulate(4, trained(20, loss=push, ratio=300))),
        dense(mlp(), 4, 20, push),
    )
    assert (result - expected).norm() < 0.05 * (expected - flat(mlp())).norm()


@pytest.mark.parametrize(
    ("share", "alpha"), [(0.9, 0.5), (1 / 2, 0.5), (1 / 3, 0.25), (1 / 4, 0.25), (1 / 64, 0.125)]
)
def test_a_rank_sees_about_its_share_of_its_residual(share, alpha):
    known, unknown = sgd(mlp()), torch.optim.Adadelta(mlp().parameters())
    assert corrections.view_share(share, [known]) == alpha
    assert corrections.view_share(share, [known, unknown]) == 0.5


@settings(max_examples=50, deadline=None, derandomize=True)
@given(seed=st.integers(0, 999), ratio=st.floats(1, 1e6), tail=st.floats(0.01, 3))
def test_an_overshoot_still_shrinks_the_residual(seed, ratio, tail):
    random = np.random.default_rng(seed)
    value = np.float32((1 + random.exponential(tail, 50)) * random.choice([-1, 1], 50))
    entries = Entries(np.array([0]), np.array([0, 50]), np.arange(0, 5000, 100, np.int32), value)
    sent = quantise(entries, np.ones(1), Blocks.whole([5000]), corrections.overshoot(ratio)).entries
    assert np.square(value - sent.value).sum() < 0.4 * np.square(value).sum()
