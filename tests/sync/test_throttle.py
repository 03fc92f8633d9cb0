"""`ratio="auto"`, against links whose times are worked out, and once over real threads."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.loops import SlowNetwork, fit, mlp, push, sgd
from thinwire.control.ceilings import ceiling_at, tuned_ceilings
from thinwire.control.ratio import LATE_FROM, Throttle
from thinwire.lab.simulate import simulate
from thinwire.net.stopwatch import Stopwatch
from thinwire.rounds.config import Agenda
from thinwire.route.topology import Topology
from thinwire.sync.options import Options

DENSE, STEP = 4_000_000, 0.1


class Run:
    """One rank, whose link carries `rate` bytes a second once a `burst` is used up."""

    node, workers = 0, 2

    def __init__(self, rate, burst=0, coding=lambda ratio: 0.0, delay=0.0, **options):
        routes = SimpleNamespace(byte_seconds=1 / rate, lossless_byte_seconds=1 / rate)
        routes.hops, routes.pattern = [(0, 1, rate, delay)], "multicast"
        self.agenda = Agenda(routes, 1000.0, "", 1)
        self.agenda.sizes = np.array([DENSE // 4])
        self.rate, self.burst, self.coding = rate, burst, coding
        self.throttle = Throttle(self.agenda, self, Options(**options), 1000.0)

    def start_timing(self):
        pass

    def stop_timing(self):
        return self.busy

    def steps(self, count, rate=None):
        """The ratio in each."""
        self.rate, ratios = rate or self.rate, []
        for _ in range(count):
            ratios.append(self.agenda.ratio)
            note = self.throttle.note()
            self.busy = max(DENSE / ratios[-1] - self.burst, 0) / self.rate
            self.throttle.heed({0: note})
            self.throttle.step_ended(1000, STEP, self.coding(ratios[-1]), self.busy)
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
    assert ("lossless" in run.agenda.reason) == (ratio == 1)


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
    run = Run(2e6, topology=Topology.uniform(["a", "b"], 16e6))
    assert run.steps(200, 1e9)[-1] == 200
    assert run.steps(200, 8e5)[-1] == pytest.approx(500, rel=0.3)


def test_a_long_delay_on_a_fast_link_calls_for_late_rounds_unless_they_are_refused():
    run, refused = Run(1e9, delay=0.05), Run(1e9, delay=0.05, late=False)
    assert (run.steps(100)[-1], run.throttle.late) == (LATE_FROM, True)
    assert (refused.steps(100)[-1], refused.throttle.late) == (1, False)


def test_rounds_are_late_only_while_a_forward_pass_cannot_hide_them():
    run, late = Run(2e5), []
    for rate in (2e5, 5e4, 4e6):
        run.steps(100, rate)
        late.append(run.throttle.late)
    assert late == [False, True, False]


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
