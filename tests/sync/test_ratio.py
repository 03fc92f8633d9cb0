"""`ratio="auto"`, against links whose times are worked out, and once over real threads."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.loops import SlowNetwork, fit, member, mlp, push, sgd
from thinwire.control.ceilings import ceiling_at, tuned_ceilings
from thinwire.control.ratio import LATE_FROM, Limits, RatioController, StepTimes
from thinwire.lab.simulate import simulate
from thinwire.net.stopwatch import Stopwatch
from thinwire.rounds.config import Config
from thinwire.rounds.notes import Note
from thinwire.route.topology import Topology

DENSE, STEP = 4_000_000, 0.1


class Run:
    """The leader, whose link carries `rate` bytes a second once a `burst` is used up."""

    def __init__(self, rate, burst=0, coding=lambda ratio: 0.0, delay=0.0, late=True, given=False):
        routes = SimpleNamespace(byte_seconds=1 / rate, lossless_byte_seconds=1 / rate)
        routes.latency, routes.pattern, routes.merge_trees = delay, "multicast", ()
        self.config = Config(
            members=(0, 1), shares=(0.5, 0.5), routes=routes, ratio=1000.0, reason=""
        ).extended([("weights", DENSE // 4)])
        self.rate, self.burst, self.coding = rate, burst, coding
        self.controller = RatioController(Limits(2, late, given), 1000.0)
        self.number, self.timed = 0, None

    def steps(self, count, rate=None, new=None):
        """The ratio in each."""
        self.rate, ratios, controller = rate or self.rate, [], self.controller
        for _ in range(count):
            config, self.number = self.config, self.number + 1
            ratios.append(config.ratio)
            notes = {0: Note(busy=self.timed, new=new) | controller.propose(config, self.number)}
            busy = max(config.dense_bytes / config.ratio - self.burst, 0) / self.rate
            timed = controller.wants_timing(0, self.number) and notes[0].ratio is None
            self.timed, new = busy if timed else None, None
            controller.hear(config, self.number, notes)
            self.config = config.after(self.number, notes)
            controller.step_ended(
                self.config, 1000, StepTimes(STEP, self.coding(config.ratio), busy)
            )
        return ratios


@pytest.mark.parametrize(("rate", "ratio"), [(1e9, 1), (3.2e6, 125), (1e6, 400), (1e4, 1000)])
def test_the_ratio_fits_a_round_in_a_tenth_of_a_step_and_stays(rate, ratio):
    assert set(Run(rate).steps(300)[6:]) == {ratio}


@pytest.mark.parametrize("before", [1e9, 4e7, 4e5])
@pytest.mark.parametrize(("after", "ratio"), [(2e9, 1), (1e6, 400), (1e5, 1000)])
def test_it_follows_a_change_of_rate(before, after, ratio):
    run = Run(before)
    run.steps(50)
    later = run.steps(200, after)[-100:]
    assert len(set(later)) == 1
    assert ratio / 1.3 <= later[0] <= ratio * 1.7
    assert ("lossless" in run.config.reason) == (ratio == 1)


def test_a_link_that_collapses_costs_only_a_few_rounds():
    run = Run(1e9)
    run.steps(50)
    assert run.steps(10, 1e5).count(1) <= 4


def test_a_shapers_burst_does_not_pass_for_a_fast_link():
    ratios = np.array(Run(1e5, burst=10_000).steps(3000))
    assert ratios.min() > 100
    assert np.maximum(DENSE / ratios - 10_000, 0).mean() / 1e5 < 0.1 * STEP


def test_coding_counts_where_it_takes_longer_than_sending():
    ratio = Run(2e8, coding=lambda ratio: 0.002 + 0.6 / ratio).steps(300)[-1]
    assert 0.6 / ratio < 0.05 * STEP


def test_a_given_topology_is_never_taken_to_be_faster_than_it_says():
    run = Run(2e6, given=True)
    assert run.steps(200, 1e9)[-1] == 200
    assert run.steps(200, 8e5)[-1] == pytest.approx(500, rel=0.3)


def test_a_long_delay_on_a_fast_link_calls_for_late_rounds_unless_they_are_refused():
    run, refused = Run(1e9, delay=0.05), Run(1e9, delay=0.05, late=False)
    assert (run.steps(100)[-1], run.config.late) == (LATE_FROM, True)
    assert (refused.steps(100)[-1], refused.config.late) == (1, False)


def test_rounds_are_late_only_while_a_forward_pass_cannot_hide_them():
    run, late = Run(2e5), []
    for rate in (2e5, 5e4, 4e6):
        run.steps(100, rate)
        late.append(run.config.late)
    assert late == [False, True, False]


def test_the_ratio_settles_again_after_a_large_layer_is_unfrozen():
    run = Run(1e9)
    assert run.steps(50)[-1] == 1
    later = run.steps(400, new=[("body", 25 * DENSE // 4, 0)])
    assert later.count(1) <= 3
    assert len(set(later[50:])) == 1


@pytest.mark.parametrize("first", [0, 2])
def test_the_ratio_follows_the_links_whichever_rank_finishes_first(first):
    network = SlowNetwork()

    def script(me):
        model = mlp()
        optimizer = sgd(model)
        sync = me.attach(model, optimizer)
        for step in range(6 if me.rank == first else 16):
            if step == 8:
                network.rate = 5e4
            time.sleep(0.1)
            fit(model, optimizer, me.rank, [step])
        if me.rank == 1:
            network.rate = float("inf")
        return sync.stats()["target_ratio"], member(sync).rounds.config.leader

    ratio, leader = simulate(3, script, network.listen)[1]
    assert ratio > 40
    assert leader == (first == 0)


def test_a_small_model_keeps_messages_of_some_size():
    assert [ceiling_at(999, 1000, size) for size in (400, 40_000, DENSE)] == [50, 100, 1000]


def test_the_ceiling_is_lower_while_a_run_is_young():
    assert [ceiling_at(steps, 1000, DENSE) for steps in (0, 49, 50, 150)] == [250, 250, 500, 1000]
    assert ceiling_at(0, 16, DENSE) == 16


def test_the_ceiling_is_lower_for_many_workers():
    assert [tuned_ceilings(n)["merge"] for n in (2, 4, 16, 1024)] == [200, 200, 100, 50]


def test_the_stopwatch_leaves_out_the_round_trip_and_idle_time():
    watch = Stopwatch()
    watch.start()
    for number, sent in enumerate([0, 0, 0, 20]):
        watch.sent(number, sent)
    watch.running = False
    for number, confirmed in enumerate([5, 6, 8, 29]):
        assert not watch.settled
        watch.confirmed(number, confirmed)
    assert watch.settled
    assert watch.busy == 1 + 2 + 4


@pytest.mark.parametrize("slow", ["link", "device"])
def test_ranks_agree_to_compress_for_a_slow_link_but_not_for_a_slow_device(slow):
    network = SlowNetwork()

    def script(me):
        model = mlp()
        optimizer = sgd(model)
        sync, chosen = me.attach(model, optimizer), []
        for step in range(16):
            if step == 8 and slow == "link":
                network.rate = 5e4
            time.sleep(0.3 if slow == "device" and me.rank and step >= 8 else 0.1)
            fit(model, optimizer, me.rank, [step])
            chosen.append(sync.stats()["target_ratio"])
        return chosen

    first, second = simulate(2, script, network.listen)
    assert first == second
    assert first[-1] > 40 if slow == "link" else first[-1] < 40


@pytest.mark.parametrize(
    ("change", "ceiling"),
    [(None, 250), ("optimizer", 50), ("rule", 50), ("sync_every", 50), ("writes", 50)],
)
def test_only_the_measured_method_gets_the_high_ceiling(change, ceiling):
    def script(me):
        model = mlp(width=400)
        made = torch.optim.Adadelta(model.parameters()) if change == "optimizer" else sgd(model)
        options = {"rule": {"rule": "topk"}, "sync_every": {"sync_every": 2}}.get(change, {})
        sync = me.attach(model, made, topology=Topology.uniform(["a", "b"], 1e4), **options)
        for step in range(10):
            fit(model, made, me.rank, [step], push)
            if change == "writes":
                model[2].weight.data.clamp_(-0.01, 0.01)
        return sync.stats()["target_ratio"]

    assert simulate(2, script) == [ceiling] * 2
