"""Peers that PyTorch does not ship, written from their papers. peers.py says how they are called.

Positions travel in the Elias-Fano code, which is within a bit of their entropy. That is shorter
than DGC's 16-bit run lengths, and about as long as SparseLoCo's own code.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

_CHUNK = 4096


def dgc(model, optimizer, group, steps, density) -> nn.Module:
    """Deep Gradient Compression (Lin et al., ICLR 2018): each layer's largest gradients, with
    momentum correction and masking. The density falls from a quarter over the first 2.5% of the
    run. The correction is defined for SGD, so Adam keeps its own momentum.
    """
    parameters, settings = list(model.parameters()), optimizer.param_groups[0]
    sizes, momentum = [p.numel() for p in parameters], settings.get("momentum", 0)
    if momentum:
        settings["momentum"], settings["weight_decay"] = (
            0,
            settings["weight_decay"] / (1 - momentum),
        )
    velocity, residual, taken = torch.zeros(sum(sizes)), torch.zeros(sum(sizes)), 0

    def before_step(*_) -> None:
        nonlocal taken
        stage = int(160 * taken / steps) if steps else 4
        share, taken = max(0.25 ** (stage + 1) if stage < 4 else 0, density), taken + 1
        residual.add_(
            velocity.mul_(momentum).add_(parameters_to_vector(p.grad for p in parameters))
        )
        magnitudes = np.split(np.abs(residual.numpy()), np.cumsum(sizes)[:-1])
        layers = zip(np.cumsum([0, *sizes[:-1]]), magnitudes, strict=True)
        places = np.concatenate([at + _largest(m, math.ceil(share * len(m))) for at, m in layers])
        payload = residual.numpy()[places].view(np.uint8)
        mean = _sparse_mean(places, payload, lambda data: data.view(np.float32), sum(sizes), group)
        residual[places] = velocity[places] = 0
        _fill([p.grad for p in parameters], mean)

    optimizer.register_step_pre_hook(before_step)
    return model


def diloco(model, optimizer, group, steps, period, rate, momentum) -> nn.Module:
    """DiLoCo (Douillard et al., 2023): Nesterov's momentum on the mean of `period` local steps.
    The mean travels as float16, as in OpenDiLoCo.
    """
    velocity = torch.zeros(sum(p.numel() for p in model.parameters()))

    def outer(change: Tensor, _: int) -> Tensor:
        half = change.half()
        dist.all_reduce(half, group=group)
        mean = half.float() / group.size()
        return rate * mean.add_(velocity.mul_(momentum).add_(mean), alpha=momentum)

    return _outer_steps(model, optimizer, period, outer)


def sparseloco(model, optimizer, group, steps, period, density, rate) -> nn.Module:
    """SparseLoCo (Sarfi et al., 2025): after `period` local steps, the largest entries of each
    4,096, in two bits, with an error buffer that decays by 0.95 and is off for the first 5%.
    """
    size = sum(p.numel() for p in model.parameters())
    error = torch.zeros(math.ceil(size / _CHUNK) * _CHUNK)
    count = max(round(density * _CHUNK), 1)

    def decode(data: np.ndarray) -> np.ndarray:
        negative, large = np.unpackbits(data[8:].reshape(2, -1), axis=1)
        return (data[:8].view(np.float32)[large] * (1 - 2 * np.float32(negative)))[:entries]

    def outer(change: Tensor, taken: int) -> Tensor:
        error.mul_(0.95 * (not steps or taken > 0.05 * steps))[:size] += change
        chunks = np.abs(error.numpy()).reshape(-1, _CHUNK)
        places = (_largest(chunks, count) + _CHUNK * np.arange(len(chunks))[:, None]).ravel()
        values = error.numpy()[places]
        large = np.abs(values) > np.abs(values).mean()
        levels = np.float32([np.abs(values[~large]).mean(), np.abs(values[large]).mean()])
        bits = np.packbits([values < 0, large], axis=1).ravel()
        payload = np.concatenate([levels.view(np.uint8), bits])
        error.numpy()[places] -= decode(payload)
        return rate * _sparse_mean(places, payload, decode, len(error), group)[:size]

    entries = count * len(error) // _CHUNK
    return _outer_steps(model, optimizer, period, outer)


def _outer_steps(
    model: nn.Module, optimizer, period: int, outer: Callable[[Tensor, int], Tensor]
) -> nn.Module:
    """Every `period` steps, the shared weights move by `outer(local change, steps taken)`."""
    parameters, taken = [p.data for p in model.parameters()], 0
    shared = parameters_to_vector(parameters)

    def after_step(*_) -> None:
        nonlocal taken
        taken += 1
        if taken % period == 0:
            _fill(parameters, shared.add_(outer(parameters_to_vector(parameters) - shared, taken)))

    optimizer.register_step_post_hook(after_step)
    return model


def _fill(tensors: list[Tensor], flat: Tensor) -> None:
    for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))


def _largest(magnitudes: np.ndarray, count: int) -> np.ndarray:
    """The ascending places of the `count` largest, along the last axis."""
    return np.sort(np.argpartition(magnitudes, -count)[..., -count:])


def _sparse_mean(
    places: np.ndarray, payload: np.ndarray, decode: Callable, size: int, group
) -> Tensor:
    """The ranks' mean, where each has as many ascending `places`, with the values in `payload`."""
    count = len(places)
    shifts = np.arange(int(math.log2(size / count)))
    high = np.zeros(count + (size >> len(shifts)) + 1, np.uint8)
    high[(places >> len(shifts)) + np.arange(count)] = 1
    low = (places >> shifts[:, None] & 1).astype(np.uint8).ravel()
    message = torch.from_numpy(np.concatenate([payload, np.packbits(np.concatenate([low, high]))]))
    messages = [torch.empty_like(message) for _ in range(group.size())]
    dist.all_gather(messages, message, group=group)
    total = np.zeros(size, np.float32)
    for data in (each.numpy() for each in messages):
        bits = np.unpackbits(data[len(payload) :])
        found = np.flatnonzero(bits[len(low) :]) - np.arange(count) << len(shifts)
        found += (bits[: len(low)].reshape(-1, count) << shifts[:, None]).sum(axis=0)
        total[found] += decode(data[: len(payload)]) / group.size()
    return torch.from_numpy(total)
