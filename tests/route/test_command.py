import json
import sys
from collections import Counter
from contextlib import redirect_stdout
from io import StringIO

import pytest

from tests.route.networks import EXAMPLES, assert_spans, cut_seconds
from thinwire.cli import main
from thinwire.route.topology import Topology

SITES = EXAMPLES / "two-sites.csv"


def plan(*arguments):
    with redirect_stdout(StringIO()) as out:
        main(["plan", *map(str, arguments)])
    return out.getvalue()


def test_json_has_whole_bytes_and_is_near_the_cut_bound():
    size, topology = 100_000_007, Topology.read(SITES)
    result = json.loads(plan(SITES, "--bytes", size, "--pattern", "multicast", "--json"))
    own, carried = Counter(), Counter()
    for tree in result["trees"]:
        assert_spans(topology, tree["source"], tree["edges"])
        own[tree["source"]] += tree["bytes"]
        carried.update(dict.fromkeys(map(tuple, tree["edges"]), tree["bytes"]))
    assert own == dict.fromkeys(topology.workers, size)
    busiest = max(8 * load / topology.link[edge].rate for edge, load in carried.items())
    assert result["lower_bound_seconds"] == pytest.approx(cut_seconds(topology, size))
    assert busiest <= min(1.10 * result["lower_bound_seconds"], result["seconds"])


def test_json_of_a_merge_has_the_way_up():
    result = json.loads(plan(EXAMPLES / "devices-and-server.toml", "--bytes", "200 kB", "--json"))
    (tree,) = result["trees"]
    assert (result["pattern"], tree["source"], tree["bytes"]) == ("merge", "server", 200_000)
    assert sorted(tree["up"]) == [[f"device-{i}", "server"] for i in range(1, 5)]


def test_the_table_compares_the_plan():
    text = plan(EXAMPLES / "home.toml", "--bytes", "200kB")
    rows = {line[:24].strip(): line[24:].split() for line in text.splitlines()}
    assert {"plan (multicast)", "ring", "star", "Algorithm 3"} < rows.keys()
    assert rows["lower bound (multicast)"][:2] == ["1.6", "s"]
    assert float(rows["direct sends"][2]) > 2.5


def test_a_large_network_is_compared_only_on_request(tmp_path, monkeypatch):
    file = tmp_path / "ring.csv"
    links = (f"n{i},n{(i + 1) % 1000},10 Mbit/s\n" for i in range(1000))
    file.write_text("from,to,rate\n" + "".join(links))
    with monkeypatch.context() as patch:
        patch.setattr("thinwire.route.trees._tree", lambda *_: pytest.fail("a tree for each"))
        text = plan(file)
    assert "plan (merge)" in text and "--compare" in text
    assert text.partition("lower bound (merge)")[2].split()[:2] == ["799", "ms"]  # As a ring.
    monkeypatch.setattr(sys.modules["thinwire.cli.plan"], "_MOST_COMPARED_HOSTS", 4)
    assert "\nring" not in plan(SITES) and "\nring" in plan(SITES, "--compare")


def test_names_stay_text_in_a_picture(tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    names = [r"$\broken{$", "<b>&", "[/bold]"]
    file, picture = tmp_path / "net.toml", tmp_path / "plan.svg"
    file.write_text(Topology.uniform(names, 1e6).to_toml())
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plan(file, "--picture", picture)
    svg = picture.read_text()
    assert all(f">{text}</text>" in svg for text in (names[0], "&lt;b&gt;&amp;", names[2]))


def test_an_unknown_picture_format_is_refused(tmp_path):
    with pytest.raises(SystemExit, match=r"\.png"):
        plan(SITES, "--picture", tmp_path / "plan.docx")
