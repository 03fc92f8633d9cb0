"""What a loop is, and how it is run under DDP or under thinwire."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire

STEPS, MIDDLE = 36, 18
PATIENCE = {"timeout": 30, "stall_timeout": 40}
_TRUTH = torch.randn(32, 8, generator=torch.Generator().manual_seed(7)) / 4


def batch(step, rank=None, size=32):
    rank = dist.get_rank() if rank is None else rank
    x = torch.randn(size, 32, generator=torch.Generator().manual_seed(1000 * rank + step))
    return x, (x @ _TRUTH).tanh()


def mlp(*middle):
    return nn.Sequential(nn.Linear(32, 128), *middle, nn.Tanh(), nn.Linear(128, 8))


def flat(tensors):
    return torch.cat([tensor.detach().flatten().double() for tensor in tensors])


class Loop:
    """The plain loop. Each of the others overrides what it does differently."""

    needs = ()
    """The libraries that it imports."""
    error = 1e-4
    """How far from DDP's weights rounding may take it, as a share of the way that they travel."""
    writes = False
    """Whether it leaves values of its own in the weights after a step."""
    own_state = False
    """Whether what it scores depends on the optimizer's state, which is each rank's own."""
    own_buffers = False
    """Whether its buffers are statistics, which are averaged where DDP keeps rank 0's."""
    apart = 0
    """How far a weight may differ among the ranks at the end."""
    resumes_exactly = True

    def __init__(self):
        self.model = self.net = self.build()
        self.optimizers = self.optimize()
        self.parts = {}
        self.under_ddp = False

    def build(self):
        return mlp()

    def optimize(self):
        return [torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.8)]

    def wrap(self):
        """For DDP, which has to be told again whenever the parameters change."""
        if self.under_ddp:
            self.net = DistributedDataParallel(self.model, find_unused_parameters=True)

    def begin(self):
        """Once all ranks have the same weights."""

    def restructure(self):
        """Before resuming: repeat the changes that the first half made to the model's structure."""

    def loss(self, x, y):
        return nn.functional.mse_loss(self.net(x), y)

    def step(self, step):
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        self.loss(*batch(step)).backward()
        for optimizer in self.optimizers:
            optimizer.step()

    def scoring(self):
        """A context in which the model holds what this loop would score and publish."""
        return nullcontext()

    def end(self):
        """After the last step."""

    def save(self, folder, sync):
        thinwire.save_checkpoint(folder, sync, optimizers=self.optimizers, **self.parts)

    def load(self, folder, sync):
        saved = thinwire.load_checkpoint(folder, sync, optimizers=self.optimizers, **self.parts)
        self.parts |= {name: saved[name] for name in self.parts.keys() & saved.keys()}

    @torch.no_grad()
    def score(self):
        net, self.net = self.net, self.model.eval()
        loss = self.loss(*batch(0, 99, 512)).item()
        self.net = net.train()
        return loss

    def weights(self):
        """What `state_dict` gives, without the buffers."""
        state = self.model.state_dict()
        return flat(state[name] for name, _ in self.model.named_parameters())

    @classmethod
    def run(cls, ratio, folder, resume=False):
        """Under DDP if `ratio` is None. With thinwire it saves in the middle, or resumes there."""
        torch.manual_seed(dist.get_rank() + 2 * resume)
        loop, report = cls(), {"held": {}, "shared": {}, "scored": {}}
        loop.under_ddp = ratio is None
        loop.wrap()
        if resume:
            loop.restructure()
        sync = ratio and thinwire.attach(loop.model, loop.optimizers, ratio=ratio, **PATIENCE)
        with sync or nullcontext():
            loop.begin()
            report |= {"first": loop.weights(), "first loss": loop.score()}
            if resume:
                loop.load(folder, sync)
            for step in range(MIDDLE * resume, STEPS):
                loop.step(step)
                if step % 7 == 6:
                    report["held"][step] = loop.weights()
                    entries = sync.state_dict()["tensors"].values() if sync else []
                    report["shared"][step] = [entry.get("checksum") for entry in entries]
                    with loop.scoring():
                        report["scored"][step] = loop.weights()
                        loop.score()
                if sync and step + 1 == MIDDLE:
                    loop.save(folder, sync)
            loop.end()
        report["buffers"] = flat([torch.zeros(0), *loop.model.buffers()])
        return report | {"final": loop.weights(), "loss": loop.score()}
