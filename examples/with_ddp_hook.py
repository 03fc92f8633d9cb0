"""DDP, with its gradients compressed by a communication hook.

torchrun --nproc-per-node 2 examples/with_ddp_hook.py
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16

dist.init_process_group("gloo")
# `register` sends rank 0's weights itself, encrypted, and only where they differ.
model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10))
ddp = DistributedDataParallel(model, init_sync=False)
optimizer = torch.optim.AdamW(ddp.parameters(), 0.003)

with thinwire.register(ddp, ratio=16) as sync:
    random = torch.Generator().manual_seed(sync.rank)
    for _ in range(200):
        batch = torch.randint(300, len(labels), (32,), generator=random)
        optimizer.zero_grad()
        nn.functional.cross_entropy(ddp(pixels[batch]), labels[batch]).backward()
        optimizer.step()

if sync.rank == 0:
    accuracy = (model(pixels[:300]).argmax(1) == labels[:300]).float().mean()
    print(f"accuracy {accuracy:.1%} at ratio {sync.stats()['ratio']:.0f}")
dist.destroy_process_group()
