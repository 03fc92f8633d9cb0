import pytest

from tests.route.networks import network
from thinwire.errors import InputError
from thinwire.route import units
from thinwire.route.topology import Limit, Link, Node, Topology


@pytest.mark.parametrize(
    ("parse", "spellings", "value"),
    [
        (units.parse_rate, ["10 Mbit/s", "10mbit", "10Mbps", "1e7", " 10 MBIT/S", "10M"], 1e7),
        (units.parse_rate, ["1.5 MB/s", "1.5 MBps", "1500 kbyte/s", "12 Mb/s"], 1.2e7),
        (units.parse_rate, ["1 KiB/s", "8 Kibit/s"], 8192),
        (units.parse_duration, ["20 ms", "20MS", "0.02", ".02 s", "20000 µs"], 0.02),
        (units.parse_size, ["4000", "4 kB", "4k", "4e3", "0.004MB"], 4000),
        (units.parse_size, ["2 MiB"], 2 << 20),
    ],
)
def test_units_as_people_type_them(parse, spellings, value):
    assert [parse(text) for text in spellings] == pytest.approx([value] * len(spellings))


@pytest.mark.parametrize("parse", [units.parse_rate, units.parse_duration, units.parse_size])
@pytest.mark.parametrize("text", ["", "fast", "-1", "nan", "1e999", "1,5", "1 000", "9" * 5000])
def test_nonsense_is_refused(parse, text):
    with pytest.raises(InputError, match="is not a"):
        parse(text)


@pytest.mark.parametrize("text", ["0 Mbit/s", "10 MBPS", "10 ms"])
def test_doubtful_rates_are_refused(text):
    with pytest.raises(InputError, match=text):
        units.parse_rate(text)


def test_formats_round_to_three_digits():
    assert units.format_rate(999_900) == "1 Mbit/s"
    assert units.format_size(4096) == "4.1 kB"
    assert [units.format_duration(s) for s in (0.0125, 2.5, 1234)] == ["12.5 ms", "2.5 s", "1234 s"]


def test_a_path_crosses_only_switches_and_takes_the_fast_way():
    rates = {"ab": 1e5, "as": 1e7, "st": 1e7, "tb": 1e7, "bc": 1e7}
    topology = network(rates, s="switch", t="switch")
    assert topology.path("a", "b") == tuple("astb")
    assert topology.path("a", "c") is None


def test_hosts_are_workers_first():
    topology = network({"ab": 1, "bc": 1, "cd": 1}, a="server", c="switch")
    assert (topology.workers, topology.hosts) == (tuple("bd"), tuple("bda"))


def test_parallel_links_add_up():
    links = [Link("a", "b", 1e6, 0.01), Link("a", "b", 2e6, 0.03)]
    assert Topology([Node("a"), Node("b")], links).links == (Link("a", "b", 3e6, 0.03),)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Node("a\x1b[2J"), "printable"),
        (lambda: Node("a", "router"), "role 'router'"),
        (lambda: Link("a", "a", 1), "itself"),
        (lambda: Link("a", "b", float("nan")), "rate of nan"),
        (lambda: Link("a", "b", 1, loss=2), "loss 2"),
        (lambda: Topology([Node("a"), Node("a")], []), "more than one node is called 'a'"),
        (lambda: Topology([Node("a")], [Link("a", "b", 1)]), "not listed: 'b'"),
        (lambda: Topology([Node("a")], [], [Limit("x", 1, [("a", "b")])]), "no such link"),
        (lambda: Topology([Node("a", "relay")], []), "at least one worker"),
    ],
)
def test_impossible_networks_are_refused(build, words):
    with pytest.raises(InputError, match=words):
        build()
