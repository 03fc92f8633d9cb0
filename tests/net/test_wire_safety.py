"""ZeroMQ on loopback, through a proxy that records the bytes and resets the connections."""

import random
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
import zmq

from tests.loops import agreed, fit, flat, loss_of, mlp, sgd, trained
from thinwire.lab.simulate import simulate
from thinwire.net.transport import MAX_FRAME, Endpoint
from thinwire.net.trust import curve_pair
from thinwire.net.zeromq import ZeroMQTransport

KEY = bytes(range(32))


class Proxies:
    """Gives each node an address at which a proxy listens."""

    def __init__(self, key):
        self.key, self.seen, self.open, self.endpoints = key, bytearray(), [], {}
        self.passes = len
        """How much of some data gets through. If not all does, the connection is reset."""
        self.dead = set()
        """Connections that stay open, but carry nothing."""

    def listen(self, endpoint):
        transport = ZeroMQTransport(replace(endpoint, key=self.key))
        self.endpoints[endpoint.node] = endpoint, transport.address
        server = socket.create_server(("127.0.0.1", 0))
        server.settimeout(20)
        port = int(transport.address.rpartition(":")[2])
        threading.Thread(target=self._serve, args=(server, port), daemon=True).start()
        transport.address = f"127.0.0.1:{server.getsockname()[1]}"
        return transport

    def _serve(self, server, port):
        with server, suppress(OSError):
            while True:
                ends = server.accept()[0], socket.create_connection(("127.0.0.1", port))
                self.open += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, target):
        with source, suppress(OSError):
            source.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                self.seen += data
                count = 0 if source in self.dead else self.passes(data)
                target.sendall(data[:count])
                if 0 < count < len(data):
                    break
        with suppress(OSError):
            if target not in self.dead:
                target.shutdown(socket.SHUT_RD)  # Its own pump ends, and resets it.


@pytest.mark.parametrize("key", [KEY, None], ids=["key", "no key"])
def test_a_capture_shows_the_weights_only_without_a_key(key):
    proxies = Proxies(key)
    agreed(simulate(2, lambda me: trained(2, lambda: mlp(seed=me.rank))(me), proxies.listen))
    assert len(proxies.seen) > 4 * len(flat(mlp()))
    assert (flat(mlp())[:8].numpy().tobytes() in proxies.seen) == (key is None)


def weights_at_each_step(timeout=60, before=lambda rank, step: None, **options):
    def script(me):
        model, kept = mlp(), []
        optimizer = sgd(model)
        with me.attach(model, optimizer, timeout=timeout, **options):
            for step in range(6):
                before(me.rank, step)
                fit(model, optimizer, me.rank, [step])
                kept.append(torch.cat([t.reshape(-1) for t in model.state_dict().values()]))
        return torch.stack(kept)

    return script


@pytest.mark.parametrize(
    ("key", "options"),
    [(KEY, {"ratio": 2, "pattern": "multicast"}), (None, {"ratio": 1, "pattern": "merge"})],
    ids=["multicast", "merge"],
)
def test_resets_in_the_middle_of_frames_lose_and_repeat_nothing(key, options):
    proxies, chance, cuts, due = Proxies(key), random.Random(0), [], []

    def passes(data):
        """Only an update is this long, so the cut falls inside a round and inside a frame."""
        if len(data) > 2000:
            with suppress(IndexError):
                cuts.append(due.pop())
                return chance.randrange(100, len(data) - 100)
        return len(data)

    proxies.passes = passes
    script = weights_at_each_step(8, lambda rank, step: rank and due.append(step), **options)
    result = agreed(simulate(3, script, proxies.listen))
    assert len(set(cuts)) >= 5
    assert torch.equal(result, agreed(simulate(3, weights_at_each_step(**options))))


def test_connections_that_die_silently_are_replaced():
    """As when a router forgets them. TCP sees nothing wrong, for the proxy still acknowledges."""
    proxies = Proxies(KEY)

    def before(rank, step):
        if (rank, step) == (0, 3):
            proxies.dead.update(proxies.open)

    result = agreed(simulate(2, weights_at_each_step(5, before, ratio=5), proxies.listen))
    assert proxies.dead
    assert torch.equal(result, agreed(simulate(2, weights_at_each_step(ratio=5))))


def test_strangers_can_neither_read_nor_send():
    proxies, heard, context = Proxies(KEY), [], zmq.Context()

    def intrude():
        """Each knows the run and a rank's identity, and one knows the server's public key."""
        endpoint, address = proxies.endpoints[0]
        for server_key in (None, bytes(32), KEY):
            stranger = context.socket(zmq.DEALER)
            stranger.linger = 0
            stranger.routing_id = struct.pack("<c16sHH", b"t", endpoint.run, 1, 0)
            if server_key:
                stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
                stranger.curve_serverkey = curve_pair(server_key, endpoint.run, "server 0")[0]
            stranger.connect(f"tcp://{address}")
            stranger.send(b"\x03" + bytes(64))
            heard.append(stranger.poll(300))
        with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as raw:
            raw.sendall(b"GET / HTTP/1.1\r\n\r\n" + bytes(range(256)))

    def loss(model, rank, step):
        if (rank, step) == (0, 2):
            intrude()
        return loss_of(model, rank, step)

    result = agreed(simulate(2, trained(loss=loss, ratio=5), proxies.listen))
    context.destroy(linger=0)
    assert heard == [0, 0, 0]
    assert torch.equal(result, agreed(simulate(2, trained(ratio=5))))


def test_a_frame_over_the_limit_is_not_delivered():
    ends = [ZeroMQTransport(Endpoint(n, bytes(16), None, "127.0.0.1", True, 60)) for n in (0, 1)]
    assert all(end.address.startswith("127.0.0.1:") for end in ends)
    ends[0].dial(1, ends[1].address)
    ends[1].dial(0, ends[0].address)
    sizes = []
    for size in (MAX_FRAME, MAX_FRAME + 1000):
        while not ends[0].send(1, bytes(size)):
            ends[0].receive(0.01)
        sizes += [len(frame) for _, frame in ends[1].receive(1 if sizes else 30)]
    for end in ends:
        end.close()
    assert sizes == [MAX_FRAME]
