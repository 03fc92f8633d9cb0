"""Loops that write to the weights themselves."""

import copy
from contextlib import contextmanager

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim.swa_utils import AveragedModel
lazy import schedulefree

from tests.real_loops.running import Loop, batch, mlp


class AverageSwappedByCopy(Loop):
    def begin(self):
        self.parts["means"] = [p.detach().clone() for p in self.model.parameters()]

    def current(self):
        return [p.data for p in self.model.parameters()]

    def step(self, step):
        super().step(step)
        torch._foreach_lerp_(self.parts["means"], self.current(), 0.3)

    def swap(self):
        for mean, weight in zip(self.parts["means"], self.current(), strict=True):
            kept = weight.clone()
            weight.copy_(mean)
            mean.copy_(kept)

    @contextmanager
    def scoring(self):
        self.swap()
        yield
        self.swap()

    def end(self):
        self.swap()


class AverageSwappedByLoad(AverageSwappedByCopy):
    def swap(self):
        kept = copy.deepcopy(self.model.state_dict())
        self.model.load_state_dict(dict(zip(kept, self.parts["means"], strict=True)))
        self.parts["means"] = list(kept.values())


class AverageOfAKeptStateDict(AverageSwappedByCopy):
    def begin(self):
        super().begin()
        self.kept = self.model.state_dict()

    def current(self):
        return list(self.kept.values())


class AverageOfKeptAliases(AverageSwappedByCopy):
    def begin(self):
        super().begin()
        self.kept = super().current()

    def current(self):
        return self.kept


class StochasticWeightAveraging(Loop):
    def begin(self):
        self.parts["average"] = AveragedModel(self.model)

    def step(self, step):
        super().step(step)
        if step > 12 and step % 2:
            self.parts["average"].update_parameters(self.model)

    def end(self):
        self.model.load_state_dict(self.parts["average"].module.state_dict())


class Lookahead(Loop):
    writes = True

    def begin(self):
        self.parts["slow"] = [p.detach().clone() for p in self.model.parameters()]

    def step(self, step):
        super().step(step)
        if step % 3 == 2:
            for slow, p in zip(self.parts["slow"], self.model.parameters(), strict=True):
                p.data.copy_(slow.lerp_(p.data, 0.5))


class ScheduleFree(Loop):
    needs, writes, own_state = ("schedulefree",), True, True

    def optimize(self):
        return [schedulefree.SGDScheduleFree(self.model.parameters(), 0.5)]

    def step(self, step):
        self.optimizers[0].train()
        super().step(step)

    @contextmanager
    def scoring(self):
        self.optimizers[0].eval()
        yield

    def save(self, folder, sync):
        with self.scoring():
            super().save(folder, sync)

    def end(self):
        self.optimizers[0].eval()


class SharpnessByCopy(Loop):
    """SAM on each rank's own batch. The way back is where its versions differ."""

    def step(self, step):
        parameters, data = list(self.model.parameters()), batch(step)
        slopes = torch.autograd.grad(
            nn.functional.mse_loss(self.model(data[0]), data[1]), parameters
        )
        rises = torch._foreach_mul(slopes, 0.05 / nn.utils.get_total_norm(slopes))
        olds = [p.data.clone() for p in parameters]
        with torch.no_grad():
            torch._foreach_add_(parameters, rises)
        self.optimizers[0].zero_grad()
        self.loss(*data).backward()
        for p, old, rise in zip(parameters, olds, rises, strict=True):
            self.go_back(p, old, rise)
        self.optimizers[0].step()

    def go_back(self, p, old, _):
        p.data.copy_(old)


class SharpnessBySubtracting(SharpnessByCopy):
    def go_back(self, p, _, rise):
        p.data.sub_(rise)


class SharpnessByAssigning(SharpnessByCopy):
    def go_back(self, p, old, _):
        p.data = old


class Clamping(Loop):
    writes = True

    def step(self, step):
        super().step(step)
        for p in self.model.parameters():
            p.data.clamp_(-0.15, 0.15)


class RollingBack(Loop):
    """Goes back to the best weights so far, as after a spike in the loss."""

    def step(self, step):
        super().step(step)
        if step in (8, 22):
            self.best = copy.deepcopy(self.model.state_dict())
        if step in (11, 25):
            self.model.load_state_dict(self.best)


class DistributedCheckpoint(Loop):
    resumes_exactly = False  # It keeps nothing of a rank's own.

    def optimize(self):
        return [torch.optim.SGD(self.model.parameters(), 0.4)]

    def save(self, folder, _):
        dcp.save({"model": self.model.state_dict()}, checkpoint_id=folder)

    def load(self, folder, _):
        dcp.load({"model": self.model.state_dict()}, checkpoint_id=folder)


class MomentumEncoder(Loop):
    """As in MoCo and BYOL: a frozen part of the model follows the trained part."""

    writes = True

    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.student = mlp()
            self.teacher = copy.deepcopy(self.student).requires_grad_(False)

        def forward(self, x):
            return 0.8 * self.student(x) + 0.2 * self.teacher(x)

    def build(self):
        return self.Pair()

    def step(self, step):
        super().step(step)
        pairs = zip(self.model.teacher.parameters(), self.model.student.parameters(), strict=True)
        for key, query in pairs:
            key.data = 0.8 * key.data + 0.2 * query.data


class InitialisedFromData(Loop):
    """As ActNorm is, from each rank's first batch. Under DDP, its users take the mean."""

    error = 0.01  # The first gradient is taken before the ranks have met.

    def step(self, step):
        if step == 0:
            bias = self.model[0].bias
            bias.data.sub_(self.model[0](batch(step)[0]).detach().mean(0))
            if self.under_ddp:
                dist.all_reduce(bias.data.div_(dist.get_world_size()))
        super().step(step)


class Reinitialised(Loop):
    def step(self, step):
        if step in (5, 19):
            torch.manual_seed(step)
            self.model[0].bias.data.normal_(0, 0.1)
        super().step(step)


class MovedAndBack(Loop):
    """As when the model makes room on its device, or is cast for an export."""

    def step(self, step):
        if step in (5, 25):
            self.model.double().float()
            self.wrap()
        super().step(step)


class Flattened(Loop):
    """The weights become views of one vector."""

    def step(self, step):
        if step in (5, 25):
            vector = nn.utils.parameters_to_vector(self.model.parameters()).detach()
            nn.utils.vector_to_parameters(vector, self.model.parameters())
        super().step(step)
