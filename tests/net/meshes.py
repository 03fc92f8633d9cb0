"""Meshes with no training on them, on a network in memory that loses what it is told to."""

import itertools
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from thinwire.errors import ThinwireError
from thinwire.net.mesh import Mesh
from thinwire.net.message import Key, Kind
from thinwire.net.routing import Branch, Routing
from thinwire.net.transport import Endpoint, MemoryNetwork


class Network(MemoryNetwork):
    def __init__(self):
        super().__init__()
        self.lose = lambda source, target, frame: False

    def carry(self, source, target, frame):
        if not self.lose(source, target, frame):
            super().carry(source, target, frame)


@contextmanager
def running(nodes, timeout=1.0, hub=None, workers=None, joined=lambda a, b: True):
    """Tree i takes node i's messages to the others, in pieces of 100 bytes, through any `hub`."""
    network, labels = Network(), [f"rank {node}" for node in range(nodes)]
    network.lose = lambda a, b, frame: not joined(a, b)
    ends = [network.listen(Endpoint(n, b"", None, "", True, timeout)) for n in range(nodes)]
    meshes = [Mesh(n, labels, workers or nodes, ends[n], timeout, 30) for n in range(nodes)]
    neighbours = [{b for b in range(nodes) if b != a and joined(a, b)} for a in range(nodes)]

    def children(node, source):
        if node == (source if hub is None else hub):
            return tuple(other for other in range(nodes) if other not in (node, source))
        return (hub,) if node == source else ()

    for node, mesh in enumerate(meshes):
        branches = [Branch(children(node, source), 100, True) for source in range(nodes)]
        mesh.route(Routing({peer: peer for peer in range(nodes)}, branches))
        mesh.connect(neighbours)
    try:
        yield network, meshes
    finally:
        on_each(meshes, lambda mesh: mesh.close(0))


def on_each(meshes, script):
    with ThreadPoolExecutor(len(meshes)) as pool:
        return list(pool.map(script, meshes))


def payload(origin, number, slot=0):
    return bytes(itertools.islice(itertools.cycle([origin, number, slot, 255, 254, 253, 1]), 250))


def post(mesh, number, slot=0):
    key = Key(Kind.ROUND, mesh.node, number, slot)
    mesh.spread([(mesh.node, 250)], key, payload(*key[1:]), mark=slot)


def fetch(mesh, number, slot=0, origins=None):
    """True if the messages came, and are right; else the error."""
    keys = [Key(Kind.ROUND, origin, number, slot) for origin in origins or range(mesh.workers)]
    try:
        messages = mesh.mailbox.poll(keys, time.monotonic(), math.inf)
    except ThinwireError as error:
        return error
    found = [(m.key, m.mark, bytes(m.payload)) for m in messages]
    assert found == [(key, slot, payload(*key[1:])) for key in keys]
    return True


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
