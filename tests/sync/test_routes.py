"""Training along plans: relays, servers, merges and pairs that cannot talk."""

import pytest
import torch

import thinwire
from tests.loops import CutNetwork, agreed, dense, fit, flat, mlp, push, sgd, trained
from thinwire.lab.simulate import simulate
from thinwire.net import rendezvous
from thinwire.net.environment import Rendezvous
from thinwire.route.topology import Link, Node, Topology
from thinwire.sync.state import owed


def network(links, **roles):
    names = sorted({end for a, b, _ in links for end in (a, b)})
    both = [Link(*ends, rate) for a, b, rate in links for ends in ((a, b), (b, a))]
    return Topology([Node(name, roles.get(name, "worker")) for name in names], both)


LINE = network([("a", "b", 1e6), ("a", "c", 1e6)])
SPLIT = network([("a", "b", 1e5), ("a", "c", 2e5), ("b", "c", 1e6)])
RELAYED = network([("a", "r", 1e6), ("b", "r", 1e6), ("c", "b", 1e6)], r="relay")


@pytest.fixture
def short_dial(monkeypatch):
    monkeypatch.setattr(rendezvous, "_DIAL_SECONDS", (0.5, 1.0))


@pytest.mark.parametrize("topology", [LINE, SPLIT, RELAYED])
def test_multicast_weights_do_not_depend_on_the_plan(topology):
    script = trained(ratio=3, pattern="multicast", topology=topology)
    routed = simulate(3, script, relays=topology.named("relay"))
    assert torch.equal(agreed(routed), agreed(simulate(3, trained(ratio=3))))


def test_traffic_follows_the_plan():
    def script(me):
        trained(ratio=3, pattern="multicast", topology=LINE)(me)
        return {peer: link.bytes_sent for peer, link in me.syncs[0].group.mesh.links.items()}

    a, b, _ = simulate(3, script)
    assert b[2] < 0.02 * b[0]
    assert a[2] == pytest.approx(2 * b[0], rel=0.05)


@pytest.mark.parametrize("pattern", ["multicast", "merge"])
def test_a_relay_that_runs_out_of_batches_goes_on_relaying(pattern):
    def script(me):
        return trained(5 if me.rank else 2, ratio=10, pattern=pattern, topology=LINE)(me)

    agreed(simulate(3, script))


@pytest.mark.parametrize("ratio", [1, 20])
def test_devices_and_a_server(ratio):
    star = Topology.star(["a", "b", "c"], "hub", 1e6)

    def script(me):
        result = trained(loss=push, ratio=ratio, topology=star)(me)
        assert me.syncs[0].stats()["pattern"] == "merge"
        return result

    result, expected = agreed(simulate(3, script, relays=["hub"])), dense(mlp(), 3, 8, push)
    error = (result - expected).norm() / (expected - flat(mlp())).norm()
    assert error < (1e-5 if ratio == 1 else 0.12)


@pytest.mark.parametrize("workers", [3, 12])
def test_merging_conserves_the_sum_and_is_reproducible(workers):
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        sync = me.attach(model, optimizer, ratio=20, pattern="merge")
        fit(model, optimizer, me.rank, 6, push)
        state = sync.state_dict()
        me.barrier.wait()
        shared = torch.cat([tensor.view(-1) for tensor in model.state_dict().values()])
        return shared, torch.cat([t.view(-1) for t in owed(state).values()]), len(state["merges"])

    shared, waiting, merges = zip(*simulate(workers, script), strict=True)
    assert any(merges)
    torch.testing.assert_close(agreed(shared) + sum(waiting), dense(mlp(), workers, 6, push))
    assert torch.equal(shared[0], simulate(workers, script)[0][0])


def round_traffic(workers, **options):
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        sync, sent = me.attach(model, optimizer, timeout=600, **options), []
        for steps in (0, 3):
            fit(model, optimizer, me.rank, steps)
            model.state_dict()
            me.barrier.wait()
            sent.append(sync.stats()["bytes_sent"])
            me.barrier.wait()
        return (sent[1] - sent[0]) / 3

    even = Topology.uniform([f"n{i}" for i in range(workers)], 1e7)
    options.setdefault("topology", even)
    return max(simulate(workers, script))


def test_merged_traffic_hardly_grows_with_the_workers():
    assert round_traffic(24, ratio=10, pattern="merge") <= 2 * round_traffic(
        8, ratio=10, pattern="merge"
    )


@pytest.mark.parametrize("workers", [2, 4, 7])
def test_a_lossless_round_sends_no_more_than_a_ring(workers):
    ring = 2 * (workers - 1) / workers * 4 * len(flat(mlp()))
    assert round_traffic(workers, ratio=1, topology=None) <= 1.01 * ring  # With our own headers.


@pytest.mark.parametrize("ratio", [1, 10])
def test_a_pair_that_cannot_talk_is_routed_round(ratio, short_dial):
    cut = CutNetwork(lambda *pair: set(pair) == {0, 2})
    routed = simulate(3, trained(ratio=ratio), cut.listen)
    assert cut.lost
    assert torch.equal(agreed(routed), agreed(simulate(3, trained(ratio=ratio))))


def test_a_rank_that_no_one_can_reach_is_named_before_training(short_dial):
    errors = simulate(3, trained(), CutNetwork(lambda *pair: 2 in pair).listen, keep_errors=True)
    assert all("rank 0, rank 1 cannot talk to rank 2" in str(error) for error in errors)


@pytest.mark.parametrize(("relays", "expected"), [([], False), (["r"], True)])
def test_a_relay_on_standby_learns_whether_the_run_needs_it(relays, expected):
    store = torch.distributed.HashStore()
    with pytest.raises(thinwire.PeerLost):
        rendezvous.meet(Rendezvous(store, 0, 2), relays, 0.001, 1, False)
    assert rendezvous.invited(Rendezvous(store, None, 0, "r")) is expected


def test_a_topology_of_another_size_is_refused():
    with pytest.raises(thinwire.InputError, match="3 workers, but the run has 2"):
        simulate(2, trained(topology=LINE))
