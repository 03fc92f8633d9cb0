"""The count of all ranks' tokens, which a loss may use in any way."""

import pytest
import torch

from tests.loops import mlp, sgd
from thinwire import PeerLost
from thinwire.integrations._tokens import Tokens
from thinwire.lab.simulate import simulate

USES = [
    lambda n: 60 / n,
    lambda n: torch.ones(2).sum() / n.to("cpu"),
    lambda n: n.item(),
    lambda n: torch.as_tensor(n, dtype=torch.float64).clamp(min=1),
    lambda n: torch.stack([n, n]).mean(),
    lambda n: max(n, 1) + 0,
    lambda n: torch.div(torch.ones(()), other=n),
    lambda n: 5,
    lambda n: n.tolist(),
    lambda n: f"{n:.1f}",
]


def test_every_use_sees_the_total_scaled_by_the_ranks_weight():
    def script(me):
        with me.attach(model := mlp(width=8), sgd(model), ratio=20) as sync:
            tokens = Tokens(sync.group, [1, 2, 3])
            counts = (torch.tensor(step + me.rank) for step in range(len(USES)))
            return [float(use(tokens.total(n))) for use, n in zip(USES, counts, strict=True)]

    for rank, seen in enumerate(simulate(3, script)):
        totals = (torch.tensor((3 * step + 3) * (rank + 1) / 2) for step in range(len(USES)))
        assert seen == [float(use(total)) for use, total in zip(USES, totals, strict=True)]


def test_a_rank_that_stops_before_it_counts_is_named():
    def script(me):
        with me.attach(model := mlp(width=8), sgd(model), ratio=20) as sync:
            if me.rank == 1:
                raise ValueError("a bad batch")
            Tokens(sync.group, [1, 1]).total(torch.tensor(3)).item()

    with pytest.raises(PeerLost, match=r"rank 1.*a bad batch"):
        simulate(2, script)
