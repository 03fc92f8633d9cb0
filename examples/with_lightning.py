"""Handwritten digits with Lightning, on two ranks: python examples/with_lightning.py"""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from thinwire.integrations.lightning import ThinwireCallback


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 10))

    def training_step(self, batch, _):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, _):
        right = self.net(batch[0]).argmax(1) == batch[1]
        self.log("accuracy", right.float().mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


if __name__ == "__main__":
    lightning.seed_everything(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    digits = TensorDataset(images.float() / 16, labels)
    train, held_out = torch.utils.data.random_split(digits, [0.8, 0.2])

    callback = ThinwireCallback(ratio=100)
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=2,
        callbacks=[callback],
        max_epochs=10,
        log_every_n_steps=20,
        default_root_dir="runs",
    )
    trainer.fit(Classifier(), DataLoader(train, 32, shuffle=True), DataLoader(held_out, 256))
    accuracy, ratio = trainer.callback_metrics["accuracy"], callback.sync.stats()["ratio"]
    trainer.print(f"accuracy {accuracy:.1%}, ratio {ratio:.0f}")
