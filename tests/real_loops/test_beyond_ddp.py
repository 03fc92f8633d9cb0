"""Loops under which DDP hangs, fails or lets its ranks drift apart, so it cannot be the oracle."""

import pytest
import torch
from torch import nn

import thinwire
from tests.loops import agreed, fit, flat, loss_of, mlp, seeded, sgd
from thinwire.lab.simulate import simulate


@pytest.mark.parametrize("ratio", [1, 20])
def test_a_line_search_that_takes_more_passes_on_one_rank(ratio):
    def script(me):
        model, passes = mlp(width=32), []
        optimizer = torch.optim.LBFGS(model.parameters(), 0.2, max_iter=2 + 3 * me.rank)
        with me.attach(model, optimizer, ratio=ratio, stall_timeout=20) as sync:
            for step in range(6):

                def closure(step=step):
                    passes.append(step)
                    optimizer.zero_grad()
                    (loss := loss_of(model, me.rank, 0)).backward()
                    return loss

                optimizer.step(closure)
            assert sync.stats()["steps"] == 6
        return model, len(passes)

    (first, few), (second, many) = simulate(2, script)
    assert few < many
    agreed([flat(first), flat(second)])
    assert loss_of(first, 0, 0) < loss_of(mlp(width=32), 0, 0)


@pytest.mark.parametrize("ratio", [1, 20])
def test_an_embedding_that_the_forward_pass_renormalises(ratio):
    def loss(model, rank, step):
        return (model((torch.arange(8) + 3 * rank + step) % 16) - 1).square().mean()

    def script(me):
        model = seeded(lambda: nn.Embedding(16, 32, max_norm=1))
        with me.attach(model, optimizer := sgd(model, 3, 0), ratio=ratio):
            fit(model, optimizer, me.rank, 48, loss)
        return model.weight.detach()

    rows = agreed(simulate(2, script))
    assert nn.functional.cosine_similarity(rows, torch.ones(1, 32)).min() > 0.9
    assert rows.norm(dim=1).max() < 1.5  # With no limit, they would reach 5.7.


def test_a_lazy_module_is_refused_with_what_to_do():
    def script(me):
        model = nn.Sequential(nn.Linear(16, 8), nn.LazyLinear(4))
        me.attach(model, sgd(model))

    with pytest.raises(thinwire.InputError, match=r"1\.weight.*run the model once"):
        simulate(2, script)
