"""Hosts with their own addresses, on kernel-shaped links."""

import json
import os
import sys
from pathlib import Path

import pytest

from thinwire.lab.emulator import emulate, unavailable
from thinwire.route.topology import Link, Node, Topology


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, request):
    if reason := unavailable():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("hosts")
    links = [Link(a, b, 1e6 if a + b == "bc" else 2e7) for a in "abc" for b in "abc" if a != b]
    command = [sys.executable, str(Path(__file__).with_name("on_hosts.py")), str(folder)]
    env = {"PYTHONPATH": str(request.config.rootpath), "PATH": os.environ["PATH"] + ":/usr/sbin"}
    assert emulate(Topology([*map(Node, "abc")], links), command, env) == 0
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]


@pytest.mark.parametrize(
    "scene", ["behind NAT", "pair apart", "master named as loopback", "insecure", "outage"]
)
def test_the_result_is_that_of_a_plain_network(ranks, scene):
    assert [found[scene].get("sum", found[scene]) for found in ranks] == 3 * [
        ranks[0]["plain"]["sum"]
    ]


def test_reported_bytes_match_the_interfaces_but_for_headers(ranks):
    reported, counted = (sum(f["plain"][key] for f in ranks) for key in ("reported", "counted"))
    assert reported < counted < 1.25 * reported


def test_no_key_is_refused_with_the_way_to_make_one(ranks):
    assert all("export THINWIRE_KEY=$(python" in found["no key"]["error"] for found in ranks)


def test_an_unknown_master_is_named_with_the_fix(ranks):
    assert all("set MASTER_ADDR" in found["master unknown"]["error"] for found in ranks)


def test_the_probe_finds_the_slow_link(ranks):
    rates = ranks[0]["rates"]
    assert len(rates) == 6
    assert min(rates, key=rates.get) == "b>c"
