"""Real traffic on emulated networks. Times have lower bounds only: load can only add to them."""

import json
import os
import sys
import textwrap

import pytest

from thinwire.errors import ThinwireError
from thinwire.lab.emulator import emulate, switched, unavailable
from thinwire.lab.emulator.kernel import tool
from thinwire.route.topology import Limit, Link, Node, Topology

pytestmark = pytest.mark.skipif(unavailable() is not None, reason=str(unavailable()))

PRELUDE = """
import json, os, socket, subprocess, threading, time
rank, result = int(os.environ["RANK"]), None

def pair(source, target):
    if rank == target:
        return socket.create_server(("", 7000 + source)).accept()[0]
    while rank == source:
        try:
            return socket.create_connection((f"host{target}", 7000 + source))
        except ConnectionRefusedError:
            time.sleep(0.01)

def transfer(connection, source, size):
    start = time.monotonic()
    if rank == source:
        connection.sendall(bytes(size))
        assert connection.recv(1) == b"!"
    elif connection:
        assert connection.recv(size, socket.MSG_WAITALL) == bytes(size)
        connection.send(b"!")
    return start, time.monotonic()

def sent():
    (line,) = (line for line in open("/proc/net/dev") if "eth0:" in line)
    return [int(word) for word in line.split(":")[1].split()[8:10]]
"""
EPILOGUE = "json.dump(result, open(os.path.join(os.environ['OUT'], str(rank)), 'w'))"


@pytest.fixture
def run(tmp_path):
    """Runs a script on each worker, and returns what each left in `result`."""

    def run(topology, script, **env):
        command = [sys.executable, "-c", "\n".join([PRELUDE, textwrap.dedent(script), EPILOGUE])]
        assert emulate(topology, command, {"OUT": str(tmp_path), **env}) == 0
        ranks = range(len(topology.workers))
        return [json.loads((tmp_path / str(rank)).read_text()) for rank in ranks]

    return run


def span(times):
    return max(end for _, end in times) - min(start for start, _ in times)


def test_each_rank_is_a_machine_of_its_own(run, monkeypatch):
    monkeypatch.delenv("THINWIRE_KEY", raising=False)
    names = ["$(exit 1); x", "-batch 'é\""]
    script = """
        own = socket.gethostbyname(socket.gethostname())
        routes = [line.split()[1] for line in open("/proc/net/route")]
        result = dict(os.environ, own=own, routes=routes, links=socket.if_nameindex(),
                      master=socket.gethostbyaddr(os.environ["MASTER_ADDR"])[0])
    """
    first, second = run(Topology.uniform(names, 1e6), script)
    assert [first["THINWIRE_NODE"], second["THINWIRE_NODE"]] == names
    assert first["own"] == second["MASTER_ADDR"] != second["own"]
    assert first["THINWIRE_KEY"] == second["THINWIRE_KEY"]
    assert len(bytes.fromhex(first["THINWIRE_KEY"])) == 32
    assert [second[key] for key in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE")] == [*"012"]
    assert second["master"] == "host0"
    assert {"lo", "eth0"} <= {name for _, name in second["links"]}
    assert "00000000" not in second["routes"]  # No default route: nothing leads outside.


def test_a_given_key_is_kept_and_a_failure_is_the_exit_code():
    command = ["sh", "-c", f'test "$THINWIRE_KEY" = {"ab" * 32} && exit 9']
    assert emulate(switched(1, 1e6, 1e6), command, {"THINWIRE_KEY": "ab" * 32}) == 9


def test_an_uplink_is_shaped_and_counted_in_real_frames(run):
    script = "result = transfer(pair(0, 1), 0, 100_000), sent()"
    (times, (size, frames)), _ = run(switched(2, 4e6, 1e9), script)
    assert span([times]) > 100_000 * 8 / 4e6
    assert frames >= 100_000 / 1460
    assert 100_000 + 54 * frames <= size <= 1514 * frames


def test_senders_share_a_downlink(run):
    script = """
        connections = {source: pair(source, 0) for source in (1, 2)}
        if rank:
            result = transfer(connections[rank], rank, 50_000)
        else:
            for source, connection in connections.items():
                threading.Thread(target=transfer, args=(connection, source, 50_000)).start()
    """
    assert span(run(switched(3, 1e9, 4e6), script)[1:]) > 100_000 * 8 / 4e6


def test_a_packet_that_crosses_a_cell_twice_pays_twice(run):
    edges = [edge for name in "ab" for edge in ((name, "ap"), ("ap", name))]
    nodes = [Node("a"), Node("b"), Node("ap", "switch")]
    cell = Topology(nodes, [Link(*edge, 1e8) for edge in edges], [Limit("air", 8e6, edges)])
    times = run(cell, "result = transfer(pair(0, 1), 0, 100_000)")[0]
    assert span([times]) > 2 * 100_000 * 8 / 8e6


@pytest.mark.parametrize("rate", [1e8, 1e9])
def test_latency_adds_up_through_another_host(run, rate):
    links = [Link(*edge, rate, latency=0.01) for edge in ("ab", "ba", "bc", "cb")]
    script = """
        connection = pair(0, 2)
        result = [transfer(connection, 0, size) for size in (1, 300_000)]
    """
    short, _ = run(Topology(map(Node, "abc"), links), script)[0]
    assert span([short]) > 0.039


def test_a_lossy_link_drops_its_share(run):
    script = """
        datagrams = socket.socket(type=socket.SOCK_DGRAM)
        datagrams.bind(("", 7000))
        connection = pair(0, 1)
        if rank == 0:
            for _ in range(200):
                datagrams.sendto(b"x", ("host1", 7000))
        transfer(connection, 0, 1)  # This arrives behind them all.
        if rank == 1:
            datagrams.sendto(b"last", ("127.0.0.1", 7000))
            result = len(list(iter(lambda: datagrams.recv(9), b"last")))
    """
    links = [Link("a", "b", 1e8, loss=0.25), Link("b", "a", 1e8)]
    assert 110 < run(Topology(map(Node, "ab"), links), script)[1] < 185


def test_a_cut_link_comes_back(run):
    script = """
        connection = pair(0, 1)
        if rank == 0:
            subprocess.run([os.environ["IP"], "link", "set", "eth0", "down"], check=True)
            result = socket.socket().connect_ex(("host1", 7000))
            subprocess.run([os.environ["IP"], "link", "set", "eth0", "up"], check=True)
        transfer(connection, 0, 10_000)
        transfer(pair(1, 0), 1, 10_000)
    """
    assert os.strerror(run(switched(2, 1e7, 1e7), script, IP=tool("ip"))[0]).endswith("unreachable")


def test_a_server_runs_the_relay_until_the_workers_are_done(run, tmp_path):
    # The relay's own package is shadowed, so that this sees what the emulator starts.
    (tmp_path / "thinwire.py").write_text(
        "import json, os, socket, sys, time\n"
        "peer = socket.create_server(('', 7000)).accept()[0]\n"
        "peer.send(json.dumps(dict(os.environ, words=sys.argv[1:])).encode() + b'\\n')\n"
        "time.sleep(600)\n"
    )
    script = "result = json.loads(pair(0, 1).makefile().readline())"
    (relay,) = run(Topology.star(["phone"], "cloud", 1e8), script, PYTHONPATH=str(tmp_path))
    assert (relay["words"], relay["THINWIRE_NODE"], relay["WORLD_SIZE"]) == (
        ["relay", "--standby"],
        "cloud",
        "1",
    )
    assert "RANK" not in relay


def test_gloo_reduces_across_the_links(run):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        values = torch.full((10_000,), rank + 1.0)
        dist.all_reduce(values)
        dist.barrier()
        result = values.mean().item(), sent()[0]
        dist.destroy_process_group()
    """
    for mean, size in run(switched(2, 1e7, 1e7), script):
        assert mean == 3
        assert size > 40_000


@pytest.mark.parametrize(
    ("name", "message"),
    [("unshare", "forbids user namespaces.*not here"), ("tc", "refused.*not here")],
)
def test_a_system_that_cannot_says_why(tmp_path, monkeypatch, name, message):
    (tmp_path / name).write_text("#!/bin/sh\necho not here >&2; exit 1\n")
    (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(ThinwireError, match=f"cannot emulate links.*{message}"):
        emulate(switched(2, 1e6, 1e6), ["true"])
    assert "not here" in unavailable.__wrapped__()


def test_a_starved_delay_line_is_reported(run, capfd):
    script = """
        import signal
        datagrams = socket.socket(type=socket.SOCK_DGRAM)
        datagrams.bind(("", 7000))
        transfer(pair(0, 1), 0, 1)
        if rank == 0:
            os.kill(os.getppid(), signal.SIGSTOP)  # The parent runs the line.
            time.sleep(0.1)
            for _ in range(20):
                datagrams.sendto(b"x", ("host1", 7000))
            time.sleep(0.2)
            os.kill(os.getppid(), signal.SIGCONT)
        else:
            result = sum(len(datagrams.recv(1)) for _ in range(20))
    """
    assert run(switched(2, 1e8, 1e8, delay=0.001), script)[1] == 20
    assert "later than asked" in capfd.readouterr().err
