"""Small models and training loops for ranks that are threads."""

import copy
import queue
import threading
import time

import torch
from torch import nn

from thinwire.net.transport import MemoryNetwork

_seeding = threading.Lock()


def seeded(build, seed=0):
    with _seeding:
        torch.manual_seed(seed)
        return build()


def mlp(seed=0, width=96):
    """10,000 weights or so: too many for `finish` to send whole."""
    return seeded(
        lambda: nn.Sequential(
            nn.Linear(16, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 4)
        ),
        seed,
    )


def sgd(model, lr=0.05, momentum=0.9):
    return torch.optim.SGD(model.parameters(), lr, momentum)


def noise(*shape, rank=0, step=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1000 * step + rank))


def loss_of(model, rank, step):
    x = noise(8, 16, rank=rank, step=step).to(next(model.parameters()).dtype)
    return (model(x) - x[:, :4]).float().square().mean()


def fit(model, optimizer, rank, steps, loss=loss_of):
    for step in range(steps) if isinstance(steps, int) else steps:
        optimizer.zero_grad()
        loss(model, rank, step).backward()
        optimizer.step()


def dense(model, workers, steps, loss=loss_of, optimizer=sgd):
    """What DDP computes, in one process."""
    model = copy.deepcopy(model)

    def mean(model, _, step):
        return sum(loss(model, rank, step) for rank in range(workers)) / workers

    fit(model, optimizer(model), 0, steps, mean)
    return flat(model)


def push(model, rank, step):
    """A loss whose gradient does not depend on the weights, so all movement can be added up."""
    parameters = (p for p in model.parameters() if p.requires_grad)
    return sum((p * noise(*p.shape, rank=rank, step=step)).sum() for p in parameters)


def flat(model):
    return torch.cat([p.detach().reshape(-1) for p in model.parameters()])


def shared(model):
    """The weights that the rounds so far have delivered."""
    state = model.state_dict()
    return torch.cat([state[name].reshape(-1) for name, _ in model.named_parameters()])


def member(sync):
    return sync._method.member


def agreed(results):
    """The one value that all ranks returned."""
    assert all(torch.equal(results[0], other) for other in results[1:])
    assert results[0].isfinite().all()
    return results[0]


def trained(steps=8, build=mlp, optimizer=sgd, loss=loss_of, **options):
    """A script that trains, finishes and returns the weights. Ranks must agree before that too."""
    seen = {}

    def script(me):
        model = build()
        made = optimizer(model)
        with me.attach(model, made, **options):
            fit(model, made, me.rank, steps, loss)
            weights = shared(model)
        # Ranks of one run share a barrier.
        assert torch.equal(seen.setdefault(me.barrier, weights), weights)
        return flat(model)

    return script


class SlowNetwork(MemoryNetwork):
    """Each node takes in `rate` bytes a second, after `delay`."""

    def __init__(self, rate=float("inf"), delay=0.0):
        super().__init__()
        self.rate, self.delay, self.lines = rate, delay, {}

    def listen(self, endpoint):
        line = self.lines[endpoint.node] = queue.SimpleQueue()
        transport = super().listen(endpoint)
        threading.Thread(target=self._deliver, args=(line, endpoint.node), daemon=True).start()
        return transport

    def carry(self, source, target, frame):
        self.lines[target].put((time.monotonic() + self.delay, source, frame))

    def _deliver(self, line, target):
        while True:
            try:
                due, source, frame = line.get(timeout=20)
            except queue.Empty:
                return
            time.sleep(max(due - time.monotonic(), 0) + len(frame) / self.rate)
            super().carry(source, target, frame)


class CutNetwork(MemoryNetwork):
    """Loses the frames for which `lose(source, target)` is true."""

    def __init__(self, lose):
        super().__init__()
        self.lose, self.lost = lose, 0

    def carry(self, source, target, frame):
        if self.lose(source, target):
            self.lost += 1
        else:
            super().carry(source, target, frame)
