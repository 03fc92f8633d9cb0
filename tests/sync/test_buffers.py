"""Buffers that a model learns follow the leader's. Only normalisation statistics are averaged."""

import pytest
import torch
from torch import nn

from tests.loops import SlowNetwork, agreed, fit, flat, loss_of, mlp, noise, sgd
from thinwire.lab.simulate import simulate


class Centred(nn.Module):
    """Learns from its inputs, before any parameter is used."""

    def __init__(self, rows=1):
        super().__init__()
        self.register_buffer("centre", torch.zeros(rows, 16))
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, x):
        result = x - self.centre[0]
        self.centre.data.lerp_(x.mean(0) + noise(*self.centre.shape), 0.5)
        self.seen = self.seen + len(x) + int(x[0, 0] > 0)
        return result


def centred(rows=1):
    return nn.Sequential(Centred(rows), *mlp())


def test_a_lossless_run_gives_every_pass_rank_0s_buffers_as_ddp_does():
    def script(me):
        model = centred()
        optimizer = sgd(model)
        with me.attach(model, optimizer, ratio=1):
            fit(model, optimizer, me.rank, 8)
        return torch.cat([flat(model), model[0].centre[0], model[0].seen[None]])

    model = centred()
    optimizer = sgd(model)
    for step in range(8):
        optimizer.zero_grad()
        before = [buffer.clone() for buffer in model.buffers()]
        for rank in (1, 0):
            model[0].centre, model[0].seen = (buffer.clone() for buffer in before)
            (loss_of(model, rank, step) / 2).backward()
        optimizer.step()
    expected = torch.cat([flat(model), model[0].centre[0], model[0].seen[None]])
    torch.testing.assert_close(
        agreed(simulate(2, script, SlowNetwork(delay=0.01).listen)), expected
    )


@pytest.mark.parametrize("early", [None, 0])
def test_learned_buffers_are_kept_in_step_within_the_budget(early):
    def script(me):
        model = centred(rows=8)
        optimizer = sgd(model)
        with me.attach(model, optimizer, ratio=20) as sync:
            seen = []
            for step in range(3 if me.rank == early else 40):
                fit(model, optimizer, me.rank, [step])
                seen.append(model.state_dict()["0.centre"].clone())
            assert me.rank == early or sync.stats()["ratio"] > 19
        return torch.stack(seen), model[0].centre

    seen, final = zip(*simulate(3, script), strict=True)
    assert (seen[1] == seen[2]).flatten(1).all(1)[5:].float().mean() > 0.3
    assert torch.equal(agreed(final), seen[early == 0][-1])


def test_a_mask_that_ranks_make_apart_becomes_the_leaders():
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        with me.attach(model, optimizer, ratio=100):
            fit(model, optimizer, me.rank, 5)
            model[2].register_buffer("mask", (noise(96, 8, rank=me.rank) > 0).float())
            fit(model, optimizer, me.rank, 1)
            return model.state_dict()["2.mask"].clone()

    assert torch.equal(agreed(simulate(2, script)), (noise(96, 8) > 0).float())
