"""Trainings with Accelerate. `python accelerate_ranks.py FOLDER [CHECKPOINT]`"""

import shutil
import sys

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


def train(epochs, resume=None, save=None, helper=True, **options):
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
    probe.write(reports)
