"""The schedule changes when updates are applied, and never what a pass computes."""

import json
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.loops import (
    SlowNetwork,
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
from thinwire.hooks.gate import Awaited
from thinwire.lab.simulate import simulate
from thinwire.route.topology import Topology


@pytest.fixture
def group_for_each_tensor(monkeypatch):
    monkeypatch.setattr("thinwire.control.order.pack", lambda sizes, *_: range(1, len(sizes) + 1))


class Awkward(nn.Module):
    """Uses its weights in all the ways that a module's hook would miss."""

    def __init__(self):
        super().__init__()
        self.late = nn.Linear(16, 16)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.recurrent = nn.GRU(16, 16, batch_first=True)
        self.first, self.tied = nn.Linear(16, 16), nn.Linear(16, 16)
        self.tied.weight = self.first.weight
        self.branches = nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 16)])
        self.outside, self.aliased = nn.Parameter(torch.ones(16)), nn.Parameter(torch.ones(16))
        self.alias = [self.aliased.view(1, 16)]

    def forward(self, x, swap):
        x = self.first(x @ self.late.weight * self.alias[0].expand(1, 16).clone())
        x = checkpoint(lambda x: self.attention(x, x, x)[0], x, use_reentrant=False)
        for branch in self.branches[:: -1 if swap else 1]:
            x = branch(x).tanh()
        return self.late(self.tied(self.recurrent(x)[0]))


def awkward_loss(model, rank, step):
    x = noise(2, 3, 16, rank=rank, step=step)
    return (model(x * model.outside, swap=step >= 6 and rank == 1) - x).square().mean()


@pytest.mark.parametrize(
    "options", [{"ratio": 1}, {"ratio": 10}, {"ratio": 10, "pattern": "merge"}]
)
def test_no_weight_is_used_before_its_update(options, group_for_each_tensor):
    def run(schedule, listen=None):
        script = trained(
            9, lambda: seeded(Awkward), sgd, awkward_loss, schedule=schedule, **options
        )
        return agreed(simulate(2, script, listen))

    assert torch.equal(run(True, SlowNetwork(rate=1e6, delay=0.01).listen), run(False))


def test_a_pass_waits_only_for_what_it_uses_in_the_order_learned(group_for_each_tensor):
    def backwards(model, rank, step):
        return model[0](model[1](noise(4, 8, rank=rank, step=step))).square().mean()

    def script(me):
        model = seeded(lambda: nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)]))
        optimizer = sgd(model)
        me.attach(model, optimizer, ratio=2)
        fit(model, optimizer, me.rank, 8, backwards)
        optimizer.zero_grad()
        assert model[0].weight.shape == (8, 8)
        waiting = [[type(layer.weight) is Awaited for layer in model]]
        for layer in reversed(model):
            layer(torch.zeros(8))
            waiting.append([type(layer.weight) is Awaited for layer in model])
        return waiting

    assert simulate(2, script) == 2 * [[[True, True], [True, False], [False, False]]]


def test_round_trips_do_not_grow_with_tensors():
    frames = []

    class Counting(SlowNetwork):
        def carry(self, source, target, frame):
            frames.append(source)
            super().carry(source, target, frame)

    def script(me):
        model = seeded(
            lambda: nn.Sequential(*(nn.Linear(16, 16) for _ in range(99)), nn.Linear(16, 4))
        )
        optimizer = sgd(model)
        sync = me.attach(model, optimizer, ratio=30)
        fit(model, optimizer, me.rank, 5)
        before = frames.count(me.rank)
        fit(model, optimizer, me.rank, 5)
        return frames.count(me.rank) - before, sync.stats()["schedule"][-1]["transfers"]

    for count, transfers in simulate(2, script, Counting(delay=0.025).listen):
        # Transfers follow one another unacknowledged, so a round takes one trip however many.
        assert transfers <= 32
        assert count <= 6 * transfers + 2


def test_late_rounds_are_not_waited_for_until_the_next_step():
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        me.attach(model, optimizer, ratio=10, late=True)
        if me.rank == 1:
            me.barrier.wait()
        fit(model, optimizer, me.rank, 1)
        loss_of(model, me.rank, 1).backward()
        if me.rank == 0:  # It has made a step and a pass, and rank 1 has not begun.
            me.barrier.wait()
        me.syncs[0].finish()
        return flat(model)

    agreed(simulate(2, script))


def test_stats_and_the_timeline(tmp_path):
    def slow(model, rank, step):
        time.sleep(0.002)
        return loss_of(model, rank, step)

    def script(me):
        trained(6, loss=slow, ratio=10, timeline=tmp_path / "trace.json")(me)
        return me.syncs[0].stats()["schedule"]

    rows = simulate(2, script, SlowNetwork(rate=1e6).listen)[0]
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5]
    for row in rows:
        assert 0 < row["paper_L"] <= row["L"] <= row["U"]
        assert row["E"] == pytest.approx((row["U"] - row["m"]) / (row["U"] - row["L"]))
        assert row["S"] == pytest.approx((row["U"] - row["L"]) / row["L"])
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = {(event["pid"], event["name"]) for event in events if event["ph"] == "X"}
    kinds = "compute", "encode", "send", "receive", "wait", "apply"
    assert spans == {(pid, kind) for pid in (1, 2) for kind in kinds}
    assert all(event.get("dur", 0) >= 0 for event in events)


@pytest.mark.parametrize(
    ("options", "clamps", "expected"),
    [
        ({}, False, True),
        ({}, True, False),
        ({"late": False}, False, False),
        ({"ratio": 300}, False, False),
    ],
)
def test_the_default_makes_rounds_late_on_a_link_that_is_too_slow(options, clamps, expected):
    def script(me):
        model = mlp(width=400)
        optimizer = sgd(model)
        slow = Topology.uniform(["a", "b"], 1e4)
        sync = me.attach(model, optimizer, topology=slow, **options)
        for step in range(9):
            fit(model, optimizer, me.rank, [step], push)
            if clamps:
                model[4].weight.data.clamp_(-0.01, 0.01)
        flat(model)  # A read waits for a round that is on time.
        in_flight = member(sync).rounds.pending is not None
        assert sync.stats()["late"] == in_flight
        sync.finish()
        return in_flight, flat(model)

    late, weights = zip(*simulate(2, script), strict=True)
    assert late == (expected, expected)
    if not clamps:
        wanted = dense(mlp(width=400), 2, 9, push)
        assert (agreed(weights) - wanted).norm() < 0.06 * (wanted - flat(mlp(width=400))).norm()
