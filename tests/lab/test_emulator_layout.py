"""What the emulator works out, and refuses, before it builds anything."""

import pytest

from thinwire.cli import main
from thinwire.errors import InputError
from thinwire.lab import emulator
from thinwire.lab.emulator.layout import lay_out, switched
from thinwire.route.topology import Link, Node, Topology


def network(edges, switches="", **link):
    names = sorted({name for edge in edges for name in edge})
    nodes = [Node(name, "switch" if name in switches else "worker") for name in names]
    links = [Link(*e, rate, **link) for (a, b), rate in edges.items() for e in ((a, b), (b, a))]
    return Topology(nodes, links)


def crossing(topology, source, target):
    layout = lay_out(topology)
    (route,) = (r for r in layout.routes if (r.source, r.target) == (source, target))
    return route, [layout.rates[layout.gates[gate]] for gate in route.gates]


def test_a_switched_route_is_an_uplink_then_a_downlink():
    route, rates = crossing(switched(3, 1e6, 5e6, delay=0.05), 2, 0)
    assert rates == [1e6, 5e6]
    assert route.delay == pytest.approx(0.05)


def test_the_topologys_own_path_beats_a_shorter_one():
    topology = network({"ab": 1e5, "as": 7e6, "sb": 8e6}, switches="s")
    assert crossing(topology, 0, 1)[1] == [7e6, 8e6]


def test_other_pairs_take_the_fewest_hops_and_add_up_delay_and_loss():
    edges = {"ab": 1e5, "bc": 2e5, "cd": 9e6, "de": 9e6, "ea": 9e6}
    route, rates = crossing(network(edges, latency=0.01, loss=0.1), 0, 2)
    assert rates == [1e5, 2e5]
    assert (route.delay, route.loss) == pytest.approx((0.02, 0.19))


@pytest.mark.parametrize(
    ("topology", "cause"),
    [
        (network({"ab": 1e6, "cd": 1e6}), "from 'a' to 'c'"),
        (Topology([Node("a"), Node("b")], [Link("a", "b", 1e6)]), "from 'b' to 'a'"),
        (network({"ab": 10}), "10 bit/s.*at least"),
        (network({"ab": 1e6}, latency=50), "50 s.*bare number"),
        (Topology([Node(str(n)) for n in range(65)], []), "64 hosts"),
        (Topology.uniform([str(n) for n in range(30)], 1e6), "1000 queues"),
    ],
)
def test_impossible_networks_are_refused(topology, cause):
    with pytest.raises(InputError, match=cause):
        emulator.emulate(topology, ["true"])


def invoke(*words):
    """The exit code, or the message."""
    with pytest.raises(SystemExit) as ending:
        main(["emulate", *words])
    return ending.value.code


def test_options_describe_the_network(monkeypatch, tmp_path):
    runs = []
    monkeypatch.setattr(emulator, "emulate", lambda *run: runs.append(run) or 5)
    options = ["--workers", "3", "--link", "2mbit", "--uplink", "1mbit", "--delay", "20ms"]
    assert invoke(*options, "--", "python", "-u") == 5
    (file := tmp_path / "net.toml").write_text(switched(2, 1e6, 1e6).to_toml())
    invoke("--topology", str(file), "true", "--link", "--", "x")
    assert runs[0] == (switched(3, 1e6, 2e6, 0.02), ["python", "-u"])
    assert runs[1][1] == ["true", "--link", "--", "x"]
    assert runs[1][0].workers == ("worker0", "worker1")
    assert "2 workers, not 3" in invoke("--topology", str(file), "--workers", "3", "true")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--link", "fast", "true"], "'fast'"),
        (["--workers", "0", "true"], "not 0"),
        (["--topology", "net.toml", "--delay", "1ms", "true"], "leave out --delay"),
        ([], "give a command"),
        (["no-such-program"], "no-such-program"),
    ],
)
def test_bad_options_are_named(words, cause):
    assert cause in invoke(*words)


def test_frames_are_bundled_only_where_the_processor_needs_it():
    def bundle(topology):
        return max(lay_out(topology).bundles)

    assert bundle(switched(8, 1e8, 1e8)) == bundle(switched(8, 1e7, 1e7, delay=0.01)) == 1
    assert bundle(switched(8, 1e9, 1e9)) > bundle(switched(8, 1e8, 1e8, delay=0.01)) > 1
    assert bundle(network({"ab": 1e9}, loss=0.01)) == 1
