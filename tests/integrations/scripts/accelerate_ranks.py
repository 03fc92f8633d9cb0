"""Trainings with Accelerate. `python accelerate_ranks.py FOLDER [CHECKPOINT]`"""

import shutil
import sys
from contextlib import nullcontext

import probe
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import thinwire
from thinwire.integrations.accelerate import carry_state, prepare

torch.manual_seed(0)
x = torch.randn(96, 64)
DATA = TensorDataset(x, x[:, :4].argmax(1))


def train(epochs, resume=None, save=None, helper=True, alone=None, **options):
    """Four steps an epoch on two ranks, each of two batches."""
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    torch.manual_seed(probe.RANK)
    layers = nn.Linear(64, 512), nn.BatchNorm1d(512), nn.Linear(512, 256), nn.Linear(256, 4)
    inner = nn.Sequential(*layers)
    parts = inner, torch.optim.AdamW(inner.parameters(), 1e-3), DataLoader(DATA, batch_size=6)
    with probe.watched({}) as report:
        if helper:
            model, optimizer, loader, sync = prepare(accelerator, *parts, **probe.OPTIONS | options)
        else:
            model, optimizer, loader = accelerator.prepare(*parts)
            sync = thinwire.attach(model, optimizer, **probe.OPTIONS)
            carry_state(accelerator, sync)
        if resume:
            accelerator.load_state(resume)
        for epoch in range(epochs):
            for inputs, labels in loader:
                with accelerator.accumulate(model):
                    probe.before_forward(inner, report)
                    accelerator.backward(nn.functional.cross_entropy(model(inputs), labels))
                    optimizer.step()
                    optimizer.zero_grad()
            if alone and accelerator.is_main_process:
                accelerator.save_state(alone)
            if save and epoch < 2:  # The second is written over the first.
                accelerator.save_state(save)
                report["saved"] = probe.shared(inner)
        sync.finish()
    report |= probe.ending(inner, sync)
    if save:
        accelerator.wait_for_everyone()
        accelerator.load_state(save)
        report["reloaded"] = probe.weights(inner)
    return report


def beside(batch=3, **options):
    """A loop that is linear in the gradients. With no options, it is under DDP."""
    accelerator = Accelerator(cpu=True)
    torch.manual_seed(probe.RANK)
    inner = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 4))
    parts = inner, torch.optim.SGD(inner.parameters(), 0.05, 0.5), DataLoader(DATA, batch)
    if options:
        model, optimizer, loader, sync = prepare(accelerator, *parts, **probe.OPTIONS | options)
    else:
        model, optimizer, loader, sync = *accelerator.prepare(*parts), nullcontext()
    average, report = probe.Average(inner), {"first": probe.flat(inner)}
    with sync:
        for inputs, labels in loader:
            accelerator.backward(nn.functional.cross_entropy(model(inputs), labels))
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
            average.update()
            average.swap()
            report["scored"] = torch.cat([t.flatten() for t in inner.state_dict().values()])
            average.swap()
    return report | {"final": probe.flat(inner)}


def own_disk(saved):
    """A copy with this rank's file alone, as if each rank had a machine."""
    others = shutil.ignore_patterns(f"rank-{1 - probe.RANK}-*")
    return shutil.copytree(saved, probe.FOLDER / f"disk-{probe.RANK}", ignore=others)


if len(sys.argv) > 2:
    probe.write({"resized": train(0, resume=sys.argv[2], ratio=1)})
else:
    saved = probe.FOLDER / "saved"
    reports = {"whole": train(3, save=saved)}
    reports["resumed"] = train(1, resume=own_disk(saved))
    reports["wrapped"] = train(3, save=probe.FOLDER / "wrapped", helper=False)
    reports["wrapped resumed"] = train(1, resume=probe.FOLDER / "wrapped", helper=False)
    train(2, alone=probe.FOLDER / "alone")
    reports["from rank 0"] = train(1, resume=probe.FOLDER / "alone")
    share = [5, 1][probe.RANK]
    reports |= {"ddp": beside(), "equal": beside(ratio=1)}
    reports["unequal"] = beside(share, ratio=1, weight=share)
    probe.write(reports)
