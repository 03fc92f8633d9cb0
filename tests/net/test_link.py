import random

from hypothesis import given, settings
from hypothesis import strategies as st

from thinwire.net.link import Link


class Wire:
    def __init__(self):
        self.frames = []

    def send(self, peer, frame):
        self.frames.append(frame)
        return True

    def take(self):
        frames, self.frames = self.frames, []
        return frames


def converse(sender, receiver, wires, lose=lambda: False):
    got = [receiver.receive(frame) for frame in wires[0].take() if not lose()]
    for frame in wires[1].take():
        if not lose():
            sender.receive(frame)
    return [bytes(data) for data in got if data is not None]


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 999),
    loss=st.sampled_from([0, 0.1, 0.4]),
    window=st.sampled_from([3, 1e9]),
    first=st.sampled_from([0, 2**32 - 5]),
)
def test_each_frame_arrives_once_and_in_order(seed, loss, window, first):
    chance, wires = random.Random(seed), (Wire(), Wire())
    sender, receiver = Link(1, wires[0].send), Link(0, wires[1].send)
    sender.queue.window, sender.queue.next, receiver._expected = window, first, first
    sent, got = [bytes([i]) for i in range(20)], []
    for data in sent:
        sender.send((0, 0), (b"", data))
        got += converse(sender, receiver, wires, lambda: chance.random() < loss)
    for _ in range(300):
        sender.acknowledge(ask=True)
        got += converse(sender, receiver, wires, lambda: chance.random() < loss)
    assert got == sent
    assert sender.settled


def test_what_is_urgent_overtakes_what_waits():
    wires = Wire(), Wire()
    sender, receiver = Link(1, wires[0].send), Link(0, wires[1].send)
    sender.queue.window = 1
    for slot in (5, 4, 3, 1, 2):
        sender.send((0, slot), (b"", bytes([slot])))
    got = [data[0] for _ in range(5) for data in converse(sender, receiver, wires)]
    assert got == [5, 1, 2, 3, 4]
