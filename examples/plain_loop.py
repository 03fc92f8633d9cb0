"""An ordinary training loop, on any number of ranks.

    torchrun --nproc-per-node 2 examples/plain_loop.py
    thinwire emulate --workers 4 --link 1mbit -- python examples/plain_loop.py

Give it a folder, and it keeps checkpoints there and resumes from them. The digits come with
scikit-learn, from the lab extra.
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

import thinwire

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16
folder = sys.argv[1] if sys.argv[1:] else None

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10))
optimizer = torch.optim.AdamW(model.parameters(), 0.003)

with thinwire.attach(model, optimizer) as sync:
    saved = folder and thinwire.load_checkpoint(folder, sync, optimizer=optimizer)
    shard = torch.arange(300, len(labels))[sync.rank :: sync.world_size]
    for epoch in range(saved["epochs"] if saved else 0, 15):
        for batch in shard[torch.randperm(len(shard))].split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pixels[batch]), labels[batch]).backward()
            optimizer.step()
        if folder:
            thinwire.save_checkpoint(folder, sync, optimizer=optimizer, epochs=epoch + 1)

if sync.rank == 0:
    accuracy = (model(pixels[:300]).argmax(1) == labels[:300]).float().mean()
    print(f"accuracy {accuracy:.1%} at ratio {sync.stats()['ratio']:.0f}")
