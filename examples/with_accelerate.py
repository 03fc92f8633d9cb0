"""Handwritten digits with Accelerate: torchrun --nproc-per-node 2 examples/with_accelerate.py"""

import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from thinwire.integrations.accelerate import prepare

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
digits = TensorDataset(images.float() / 16, labels)
train, held_out = torch.utils.data.random_split(digits, [0.8, 0.2])

accelerator = Accelerator(cpu=True)
model = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
loader = DataLoader(train, 32, shuffle=True)
model, optimizer, loader, sync = prepare(accelerator, model, optimizer, loader, ratio=100)

with sync:
    for epoch in range(10):
        for x, y in loader:
            optimizer.zero_grad()
            accelerator.backward(nn.functional.cross_entropy(model(x), y))
            optimizer.step()
        accelerator.save_state("runs/accelerate")  # `load_state` would go on from here.
        with torch.no_grad():
            x, y = held_out[:]
            accuracy = (model.eval()(x).argmax(1) == y).float().mean()
        model.train()
        ratio = sync.stats(detail=False)["ratio"]
        accelerator.print(f"epoch {epoch}: accuracy {accuracy:.1%}, ratio {ratio:.0f}")
accelerator.end_training()
