"""Starts that are staggered, large, on IPv6 or on other systems, and what a mesh leaves behind."""

import itertools
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.net.meshes import Network, on_each, until
from thinwire.control.routes import Demand, choose_routes
from thinwire.errors import InputError, ThinwireError
from thinwire.net import environment, rendezvous
from thinwire.net.environment import MAX_NODES, Rendezvous, find_rendezvous
from thinwire.net.mesh import Mesh
from thinwire.net.probe import estimate_rates
from thinwire.net.transport import Endpoint
from thinwire.net.zeromq import ZeroMQTransport
from thinwire.rounds.start import Request, join


def start(workers, stall_timeout=60, **where):
    """Each rank's mesh. Unless `where` says otherwise, each rank is a machine of its own."""
    store, demand = dist.HashStore(), Demand(10**6, 100, 50, "auto", adaptive=False, given=False)

    def plan(*found):
        return choose_routes(*found, demand)

    def run(rank):
        place = Rendezvous(store, rank, workers, **{"machine": str(rank)} | where)
        return join(place, Request({}, 1.0, 600, stall_timeout, True, None, 10**6, plan)).mesh

    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(run, range(workers)))


@pytest.mark.parametrize("late", [0, 1, 2])
def test_a_line_starts_though_one_rank_is_late_with_its_routes(late, monkeypatch):
    connect, network = Mesh.connect, Network()

    def slowly(mesh, neighbours):
        time.sleep(0.2 * (mesh.node == late))
        connect(mesh, neighbours)

    monkeypatch.setattr(Mesh, "connect", slowly)
    monkeypatch.setattr(rendezvous, "_DIAL_SECONDS", (0.3, 2.0))
    network.lose = lambda source, target, frame: abs(source - target) > 1
    meshes = start(4, stall_timeout=10, listen=network.listen)
    on_each(meshes, Mesh.close)
    assert [sorted(mesh.links) for mesh in meshes] == [[1], [0, 2], [1, 3], [2]]
    assert not any(mesh.mailbox.failure for mesh in meshes)


def test_none_of_64_ranks_sends_a_megabyte_to_start():
    meshes = start(64, listen=Network().listen)
    on_each(meshes, Mesh.close)
    assert max(mesh.traffic()[0] for mesh in meshes) < 10**6


def test_links_that_were_not_timed_follow_the_sites_and_the_slow_node():
    pairs = list(itertools.permutations(range(20), 2))
    delays = {(a, b): 0.001 if a // 10 == b // 10 else 0.03 for a, b in pairs}
    rates = {pair: 1e3 if 7 in pair else 1e6 if delays[pair] > 0.01 else 1e8 for pair in pairs}
    timed = {(a, b): rates[a, b] for a, b in pairs if (b - a) % 20 % 3 == 1}
    assert estimate_rates(timed, delays) == rates


def test_more_ranks_than_the_limit_are_refused(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", str(MAX_NODES + 1))
    with pytest.raises(InputError, match=f"at most {MAX_NODES} ranks"):
        find_rendezvous(1, insecure=False)


CROWD = """
import resource, sys
from thinwire.net.transport import Endpoint
from thinwire.net.zeromq import ZeroMQTransport

nodes, hard = map(int, sys.argv[1:])
resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
# One transport stands for every peer, so it holds both ends of a connection for each.
end = ZeroMQTransport(Endpoint(0, bytes(16), None, "127.0.0.1", True, 60, nodes))
for peer in range(1, nodes):
    end.dial(peer, end.address)
for peer in range(1, nodes):
    while not end.send(peer, b"hello"):
        end.receive(0.01)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no limit of open files")
@pytest.mark.parametrize("hard", [4096, 512])
def test_the_largest_run_gets_its_descriptors_or_is_told_how(hard):
    command = [sys.executable, "-c", CROWD, str(MAX_NODES), str(hard)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 0 if hard > 512 else "raise it with ulimit -n" in done.stderr


@pytest.mark.parametrize("address", ["::1", "[::1]", "127.0.0.1"])
def test_a_public_address_of_either_family_is_reached_from_ipv4(address, monkeypatch):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("there is no IPv6 here")
    monkeypatch.setenv("THINWIRE_ADDRESS", address)
    server = ZeroMQTransport(Endpoint(1, bytes(16), None, "127.0.0.1", False, 60))
    client = ZeroMQTransport(Endpoint(0, bytes(16), None, "127.0.0.1", True, 60))
    try:
        server.dial(0, client.address)
        client.dial(1, server.address)
        until(lambda: client._send_dialled(1, b"hello"))
        assert server.receive(30) == [(0, b"hello")]
    finally:
        server.close()
        client.close()


def test_a_bad_port_in_the_public_address_is_named(monkeypatch):
    monkeypatch.setenv("THINWIRE_ADDRESS", "[::1]:http")
    with pytest.raises(InputError, match="port in THINWIRE_ADDRESS"):
        ZeroMQTransport(Endpoint(0, bytes(16), None, "127.0.0.1", False, 60))


def test_two_macs_with_one_name_are_two_machines(monkeypatch, tmp_path):
    monkeypatch.setattr(environment, "_BOOT", tmp_path / "absent")
    hosts = "192.0.2.1", "192.0.2.1", "192.0.2.2"
    first, same, other = (environment._machine(host, "192.0.2.1") for host in hosts)
    assert first == same != other


def test_a_transport_works_with_the_sockets_and_modules_of_windows(monkeypatch):
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        windows.setitem(sys.modules, "resource", None)
        windows.setattr(socket, "socketpair", socket._fallback_socketpair)
        transport = ZeroMQTransport(Endpoint(0, bytes(16), None, "127.0.0.1", True, 60))
    transport.wake()
    assert transport.receive(1e5) == []
    transport.close()


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="it counts descriptors in /proc")
@pytest.mark.parametrize("ending", ["closed", "failed"])
def test_a_mesh_leaves_no_thread_and_no_descriptor(ending):
    def held():
        return {*threading.enumerate(), *(entry.name for entry in os.scandir("/proc/self/fd"))}

    before = held()
    meshes = start(3, key=bytes(32), machine="")
    assert len(held() - before) > 30
    if ending == "closed":
        on_each(meshes, Mesh.close)
    else:
        meshes[1].abort(ThinwireError("stop"))
    until(lambda: held() <= before)
