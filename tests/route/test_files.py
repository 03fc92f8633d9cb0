import json
import random
from pathlib import Path

import pytest

from tests.route.networks import EXAMPLES, network, random_network
from thinwire.errors import InputError
from thinwire.route import files
from thinwire.route.planner import make_plan
from thinwire.route.topology import Link, Node, Topology

CSV = "from,to,bandwidth,latency\na,b,10 Mbit/s,5 ms\nb,c,2 Mbit/s,0\nc,b,1 Mbit/s,\n"
RATES = {"ab": (1e7, 0.005), "ba": (1e7, 0.005), "bc": (2e6, 0), "cb": (1e6, 0)}
TOML = """link = [
    { from = "a", to = "b", rate = "10 Mbit/s", latency = "5 ms" },
    { from = "b", to = "c", rate = 2e6 },
    { from = "c", to = "b", bandwidth = "1mbit" },
]"""
GRAPHML = """<?xml version="1.0"?><graphml xmlns="http://graphml.graphdrawing.org/xmlns">
<key id="d0" for="edge" attr.name="LinkSpeedRaw"/><key id="d1" for="edge" attr.name="latency"/>
<graph edgedefault="undirected"><node id="a"/><node id="b"/><node id="c"/>
<edge source="a" target="b"><data key="d0">4e6</data><data key="d1">5 ms</data></edge>
<edge source="b" target="a"><data key="d0">6e6</data></edge>
<edge source="b" target="c"><data key="d0">1000000.0</data></edge>
<edge source="b" target="c" directed="true"><data key="d0">1e6</data></edge>
</graph></graphml>"""
NETJSON = json.dumps(
    {
        "type": "NetworkGraph",
        "metric": "ETX",
        "nodes": [{"id": name} for name in "abc"],
        "links": [
            {"source": "a", "target": "b", "properties": {"rate": 1e7, "latency": "5 ms"}},
            {"source": "b", "target": "c", "cost": 1},
            {"source": "c", "target": "b", "cost": 2},
        ],
    }
)
GML = """Creator "a test"  # a note [
graph [ directed 1
  node [ id "a" label "A [1] # &amp;" graphics [ x 1.5 y -2E3 ] ]
  node [ id "b" ] node [ id "c" ]
  edge [ source "a" target "b" LinkSpeedRaw 4000000.0 latency "5 ms" ]
  edge [ source "a" target "b" id "e1" LinkSpeed "6" LinkSpeedUnits "M" ]
  edge [ source "b" target "a" LinkLabel "&lt; 10 Mbps" latency "5 ms" ]
  edge [ source "b" target "c" ]
  edge [ source "c" target "b" bandwidth "1 Mbit/s" LinkLabel "5 Gbps" ]
]"""
SAMPLES = {"gml": GML, "csv": CSV, "toml": TOML, "graphml": GRAPHML, "json": NETJSON}


@pytest.fixture
def read(tmp_path):
    def read(suffix, content, **options):
        path = tmp_path / f"net.{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Topology.read(path, **options)

    return read


def rates(topology):
    return {link.source + link.target: (link.rate, link.latency) for link in topology.links}


@pytest.mark.parametrize("suffix", SAMPLES)
def test_all_formats_give_the_same_network(read, suffix):
    topology = read(suffix, SAMPLES[suffix], default_rate="2 Mbit/s")
    assert topology.workers == tuple("abc")
    assert rates(topology) == RATES


@pytest.mark.parametrize(
    "text",
    [
        CSV.replace(",", ";"),
        CSV.replace(",", "\t"),
        CSV.replace(",", " , "),
        "\ufeff" + CSV.replace("\n", "\r\n"),
        "Our links, 2024\n\n" + CSV.replace("\n", "\n,,,\n") + "# measured in May\n",
        CSV.replace("from,to,bandwidth", "Source,TARGET,Rate"),
        CSV.replace("\nb,c", "\nfrom,to,bandwidth,latency\na,a,,\nb,c"),
        "Latency (ms),to,note,from,bandwidth_mbps\n5,b,new,a,10\n0,c,,b,2\n,b,,c,1\n",
    ],
)
def test_csv_as_people_save_it(read, text):
    assert rates(read("CSV", text)) == RATES


@pytest.mark.parametrize(
    ("suffix", "content", "words"),
    [
        ("csv", CSV.replace("10 Mbit/s", "10"), "line 2: the rate 10 needs a unit"),
        ("csv", CSV.replace("5 ms", "5"), "line 2: the latency 5 needs a unit"),
        ("csv", CSV.replace("5 ms", "5,5 ms"), "line 2: there are more cells"),
        ("csv", CSV.replace(",", ";").replace("2 M", "2,5 M"), "line 3: .* decimal point"),
        ("csv", CSV.replace("c,b", "C,b"), "line 4: 'C' and 'c' differ only in case"),
        ("csv", CSV.replace("2 Mbit/s", ""), "no capacity is given for 'b' - 'c'.*--default-rate"),
        ("csv", CSV.partition("\n")[2], "no header row"),
        ("csv", CSV.encode("utf-16"), "save the file as UTF-8"),
        ("json", NETJSON, "no capacity is given for 'b' - 'c', 'c' - 'b'"),
        ("json", NETJSON.replace('"source": "c", ', ""), "'links' 3, 'source': Field required"),
        ("toml", TOML.replace("latency", "latncy"), "'link' 1, 'latncy'"),
        ("toml", 'node = [{ name = "a" }, { name = "b" }]\n' + TOML, "not listed: 'c'"),
        ("toml", TOML + '\n[[limit]]\nname = "x"\nrate = 1e6\namong = ["z"]', "no node 'z'"),
        ("gml", GML, "no capacity is given for 'b' - 'c'"),
        ("gml", GML[:-1], "ends too soon"),
        ("gml", GML.replace('"b" ] node', "] node"), "line 4: GML needs a value for 'id'"),
        ("gml", GML.replace('source "c" ', ""), "edge 5: it needs one 'source'"),
        ("gml", GML.replace("directed 1", "directed yes"), "must be 0 or 1"),
        ("gml", GML + GML, "one graph .* has 2"),
        ("gml", GRAPHML, "this is XML, and not GML"),
        ("xml", "<gexf><graph><nodes/></graph></gexf>", "this is GEXF, not GraphML"),
        ("xml", '<network xmlns="urn:x"/>', "not GraphML: it starts with <network>"),
        ("graphml", "<!DOCTYPE html><html><p>404", "a web page, not GraphML"),
        ("json", '{"type": "FeatureCollection"}', "not a NetJSON .* 'FeatureCollection'"),
        ("json", '{"nodes": [], "edges": []}', "not a NetJSON .* no type"),
        ("xlsx", CSV, "ends in one of .toml"),
    ],
)
def test_a_fault_is_named(read, suffix, content, words):
    with pytest.raises(InputError, match=words):
        read(suffix, content)


@pytest.mark.parametrize(
    ("label", "rate"),
    [
        ("< 2.5 Gbps", 2.5e9),
        ("155Mb/s", 155e6),
        ("10G", 1e10),
        *((vague, 7.0) for vague in ("2x10G", "1-10 Gbps", "> 1 Gbps", "622 MB/s", "OC-3", "100")),
    ],
)
def test_a_label_gives_the_rate_only_where_it_is_plainly_one(read, label, rate):
    text = f'graph [ node [ id 0 ] node [ id 1 ] edge [ source 0 target 1 LinkLabel "{label}" ] ]'
    assert rates(read("gml", text, default_rate=7.0)) == {"01": (rate, 0), "10": (rate, 0)}


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv: No such file"):
        Topology.read(tmp_path / "absent.csv")


@pytest.mark.parametrize(
    ("suffix", "make", "words"),
    [
        ("csv", lambda: "\n" * (files.MOST_BYTES + 1), "over the limit"),
        ("csv", lambda: CSV + "".join(f"a,n{i},1M\n" for i in range(3000)), "more nodes"),
        ("csv", lambda: CSV + "," * 4_000_000, "more cells"),
        ("toml", lambda: "a = " + "[" * 100_000, "nested too deeply"),
        ("toml", lambda: "a." * 100_000 + "a = 1", "nested too deeply"),
        ("gml", lambda: "a [" * 100_000, "64 levels"),
        ("json", lambda: '{"x": ' + "[" * 100_000, "recursion limit"),
        ("graphml", lambda: "<graphml>" * 100_000, "64 levels"),
        ("graphml", lambda: '<!DOCTYPE graphml [<!ENTITY b "c">]><a>&b;</a>', "DOCTYPE"),
    ],
)
def test_size_and_nesting_are_limited(read, suffix, make, words):
    with pytest.raises(InputError, match=words):
        read(suffix, make())


def test_the_largest_part_can_be_kept(read):
    text = CSV + "x,y,1 Mbit/s\n"
    with pytest.raises(InputError, match="split: 'x', 'y'"):
        make_plan(read("csv", text), 1000)
    assert rates(read("csv", text, largest_part=True)) == RATES


def test_short_forms_of_limits():
    (cell,) = Topology.read(EXAMPLES / "home.toml").limits
    assert len(cell.links) == 6 and all("router" in edge for edge in cell.links)
    devices = [f"device-{i}" for i in range(1, 5)]
    expected = Topology.star(devices, "server", 2e6, 0.01, server_rate=2e7)
    assert Topology.read(EXAMPLES / "devices-and-server.toml") == expected


@pytest.mark.parametrize(
    "topology",
    [
        random_network(1, 6, access=True, roles=("relay", "switch", "server")),
        Topology.uniform(['say "hi"', "back\\slash", "[[link]]", "树莓派 🍓", " 007"], 500, 2.0),
        Topology([Node("a"), Node("b"), Node("c")], [Link("a", "b", 1e6, 1e-7, 0.02)]),
        network({"ab": 1e18, "bc": 1e-3}),
        Topology.uniform(["alone"], 1e6),
    ],
)
def test_toml_keeps_everything(read, topology):
    assert read("toml", topology.to_toml()) == topology


@pytest.mark.parametrize("suffix", SAMPLES)
def test_damaged_files_give_a_plan_or_our_own_error(read, suffix):
    clean = (EXAMPLES / "home.toml").read_text() if suffix == "toml" else SAMPLES[suffix]
    junk = [
        b"",
        b"\0",
        b"\xff",
        b"-",
        b"e999",
        b"9" * 5000,
        b"nan",
        *(bytes([c]) for c in b'"[{<&,\n'),
    ]
    rng, refused = random.Random(0), 0
    for _ in range(300):
        data = bytearray(clean.encode())
        for _ in range(rng.randint(1, 3)):
            i, j = rng.randrange(len(data)), rng.randrange(len(data))
            data[i : i + rng.choice([0, 1, 1, 8])] = rng.choice([*junk, data[j : j + 20]])
        try:
            make_plan(read(suffix, bytes(data), default_rate=1e6), 100, "multicast")
        except InputError:
            refused += 1
    assert 100 < refused < 300


def test_a_stored_topology_of_format_1_still_opens():
    topology = Topology.read(Path(__file__).parents[1] / "stored" / "topology-1.toml")
    assert topology.hosts == ("pi-1", "pi-2", "jetson", "remote", "desktop")
    assert topology.link["remote", "router"] == Link("remote", "router", 1e6, 0.012)
    assert [(limit.name, limit.rate, len(limit.links)) for limit in topology.limits] == [
        ("Wi-Fi", 20e6, 6)
    ]
