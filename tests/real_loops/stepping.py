"""Loops that differ in how gradients are made, and in how they become steps."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss, softplus

from tests.real_loops.running import Loop, batch, mlp


def sgd(parameters, lr=0.1):
    return torch.optim.SGD(parameters, lr, momentum=0.8)


def reduce(loop, gradient):
    """For where DDP cannot see a gradient, and its users reduce it themselves."""
    if loop.under_ddp:
        dist.all_reduce(gradient)
        gradient /= dist.get_world_size()
    return gradient


class Plain(Loop):
    pass


class Accumulation(Loop):
    def step(self, step):
        for part in range(3):
            with self.net.no_sync() if self.under_ddp and part < 2 else nullcontext():
                (self.loss(*batch(3 * step + part)) / 3).backward()
        self.optimizers[0].step()
        self.model.zero_grad()


class Scheduled(Loop):
    def begin(self):
        self.parts["lr"] = torch.optim.lr_scheduler.OneCycleLR(self.optimizers[0], 0.2, 50)

    def step(self, step):
        super().step(step)
        self.parts["lr"].step()


class Closure(Loop):
    def step(self, step):
        def closure():
            self.optimizers[0].zero_grad()
            (loss := self.loss(*batch(step))).backward()
            return loss

        self.optimizers[0].step(closure)


class TwoOptimizers(Loop):
    def optimize(self):
        matrices = [p for p in self.model.parameters() if p.ndim == 2]
        return [sgd(matrices), sgd([p for p in self.model.parameters() if p.ndim == 1], 0.05)]


class OptimizerForEachTensor(Loop):
    def optimize(self):
        return [sgd([p]) for p in self.model.parameters()]


class StepsInGradientHooks(OptimizerForEachTensor):
    def wrap(self):
        pass

    def begin(self):
        for p, optimizer in zip(self.model.parameters(), self.optimizers, strict=True):
            if self.under_ddp:
                dist.broadcast(p.data, 0)
            p.register_post_accumulate_grad_hook(lambda p, o=optimizer: self.update(p, o))

    def update(self, p, optimizer):
        reduce(self, p.grad)
        optimizer.step()
        optimizer.zero_grad()

    def step(self, step):
        self.loss(*batch(step)).backward()


class UpdatesInGradientHooks(StepsInGradientHooks):
    """As LOMO does: no optimizer ever steps."""

    def update(self, p, _):
        p.data.sub_(reduce(self, p.grad), alpha=0.4)
        p.grad = None


class Gan(Loop):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.maker = mlp()
            self.critic = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))

        def forward(self, x, y=None, turn=None):
            made = self.maker(x)
            if turn == "critic":
                return (softplus(self.critic(made.detach())) + softplus(-self.critic(y))).mean()
            return mse_loss(made, y) + 0.05 * softplus(-self.critic(made)).mean() if turn else made

    def build(self):
        return self.Pair()

    def optimize(self):
        return [sgd(self.model.critic.parameters(), 0.02), sgd(self.model.maker.parameters())]

    def step(self, step):
        for optimizer, turn in zip(self.optimizers, ["critic", "maker"], strict=True):
            optimizer.zero_grad()
            self.net(*batch(step), turn).backward()
            optimizer.step()


class CompiledStep(Loop):
    def begin(self):
        torch.compiler.reset()
        self.compiled = torch.compile(self.optimizers[0].step, backend="eager")

    def step(self, step):
        self.optimizers[0].zero_grad()
        self.loss(*batch(step)).backward()
        self.compiled()


class LossScaling(Loop):
    def begin(self):
        self.parts["scaler"] = torch.amp.GradScaler("cpu", growth_interval=5)

    def step(self, step):
        scaler, overflow = self.parts["scaler"], torch.inf if step in (3, 17, 25) else 1
        self.optimizers[0].zero_grad()
        scaler.scale(self.loss(*batch(step)) * overflow).backward()
        scaler.step(self.optimizers[0])
        scaler.update()


class Float64(Loop):
    error = 1e-12

    def build(self):
        return mlp().double()

    def loss(self, x, y):
        return super().loss(x.double(), y.double())


class GradientPenalty(Loop):
    def loss(self, x, y):
        out = self.net(x.requires_grad_())
        if not torch.is_grad_enabled():
            return mse_loss(out, y)
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        return mse_loss(out, y) + 0.01 * slope.square().mean()


class MetaLearning(Loop):
    """The gradients come from `autograd.grad`, through weights that a function is given."""

    def step(self, step):
        weights, (x, y) = dict(self.model.named_parameters()), batch(step)
        inner = mse_loss(self.model(x[:16]), y[:16])
        slopes = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
        fast = {name: w - 0.1 * g for (name, w), g in zip(weights.items(), slopes, strict=True)}
        outer = mse_loss(torch.func.functional_call(self.model, fast, x[16:]), y[16:])
        slopes = torch.autograd.grad(outer, list(weights.values()))
        for weight, slope in zip(weights.values(), slopes, strict=True):
            weight.grad = reduce(self, slope.contiguous())
        self.optimizers[0].step()


class LayerDrop(Loop):
    """Each rank, and each part of a step, skips other layers."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.sides = mlp(), nn.ModuleList(nn.Linear(32, 8) for _ in range(3))

        def forward(self, x, side=0):
            return self.main(x) + 0.2 * self.sides[side](x)

    def build(self):
        return self.Net()

    def optimize(self):
        return [torch.optim.SGD(self.model.parameters(), 0.2)]

    def step(self, step):
        self.optimizers[0].zero_grad()
        for part in range(2):
            x, y = batch(2 * step + part)
            mse_loss(self.net(x, (step * dist.get_rank() + part * step) % 3), y).backward()
        self.optimizers[0].step()


class LayerDropWithMomentum(LayerDrop):
    def optimize(self):
        return [sgd(self.model.parameters(), 0.05)]


class LearnedLoss(Loop):
    """The optimizer also trains a parameter that is no part of the model."""

    def optimize(self):
        self.scale = nn.ParameterList([torch.ones(8)])
        return [sgd([*self.model.parameters(), *self.scale])]

    def begin(self):
        self.parts["scale"] = self.scale
        self.scale[0].register_hook(lambda gradient: reduce(self, gradient.clone()))

    def loss(self, x, y):
        return mse_loss(self.net(x) * self.scale[0], y)


class MasterWeights(Loop):
    """The optimizer steps copies, as in hand-written mixed precision, and the loop copies back."""

    writes, error = True, 0.02

    def build(self):
        return mlp().bfloat16()

    def optimize(self):
        self.masters = nn.ParameterList(p.detach().float() for p in self.model.parameters())
        return [sgd(self.masters)]

    def loss(self, x, y):
        return mse_loss(self.net(x.bfloat16()).float(), y)

    def begin(self):
        self.parts["masters"] = self.masters
        for master, p in zip(self.masters, self.model.parameters(), strict=True):
            master.data.copy_(p.data)

    def step(self, step):
        self.model.zero_grad()
        self.loss(*batch(step)).backward()
        for master, p in zip(self.masters, self.model.parameters(), strict=True):
            master.grad = p.grad.float()
        self.optimizers[0].step()
        for master, p in zip(self.masters, self.model.parameters(), strict=True):
            p.data.copy_(master.data)
