"""The paper's section 1: are a model's gradients normal?

    python benchmarks/gradients.py --data DIR [--logdir runs/gradients]

A word2vec embedding, an LSTM, two convolutions and two dense layers learn to predict the next word
of Tiny Shakespeare. Each layer's gradient goes to TensorBoard as a histogram, every 20 steps.
"""

import argparse
import re
from collections import Counter
from pathlib import Path

import records
import torch
from tasks import TEXT
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.tensorboard import SummaryWriter

WORDS, WIDTH, CONTEXT, BATCH, STEPS = 2000, 64, 12, 128, 1000
EDGES = torch.linspace(-6, 6, 61)  # In σ.


class Model(nn.Module):
    def __init__(self, vectors: Tensor) -> None:
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(vectors, freeze=False)
        self.recurrent = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.conv1, self.conv2 = nn.Conv1d(WIDTH, WIDTH, 3), nn.Conv1d(WIDTH, WIDTH, 3)
        self.dense1, self.dense2 = nn.Linear(WIDTH * (CONTEXT - 4), 128), nn.Linear(128, WORDS)

    def forward(self, words: Tensor) -> Tensor:
        x = self.recurrent(self.embedding(words))[0].transpose(1, 2)
        x = self.conv2(self.conv1(x).relu()).relu()
        return self.dense2(self.dense1(x.flatten(1)).relu())


def read_words(path: Path) -> Tensor:
    """All rarer words share number 0."""
    words = re.findall(r"[a-z']+|[.,;:?!]", path.read_text().lower())
    common = {word: i for i, (word, _) in enumerate(Counter(words).most_common(WORDS - 1), 1)}
    return torch.tensor([common.get(word, 0) for word in words])


def word2vec(text: Tensor) -> Tensor:
    """Skip-gram with a window of two, and five negative samples."""
    centre, around = (nn.Parameter(0.1 * torch.randn(WORDS, WIDTH)) for _ in range(2))
    optimizer, odds = torch.optim.Adam([centre, around], 0.01), text.bincount() ** 0.75
    signs = torch.tensor([1, -1, -1, -1, -1, -1])
    for _ in range(STEPS):
        at = torch.randint(2, len(text) - 2, (512,))
        near = text[at + torch.tensor([-2, -1, 1, 2])[torch.randint(4, at.shape)]]
        others = torch.column_stack([near, odds.multinomial(5 * len(at), True).view(-1, 5)])
        scores = (functional.embedding(others, around) * centre[text[at], None]).sum(-1)
        optimizer.zero_grad()
        functional.softplus(-signs * scores).mean().backward()
        optimizer.step()
    return centre.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--logdir", default="runs/gradients")
    args = parser.parse_args()
    torch.manual_seed(0)
    text = read_words(args.data / TEXT)
    model = Model(word2vec(text))
    optimizer = torch.optim.Adam(model.parameters(), 0.002)
    standardised: dict[str, list[Tensor]] = {}
    with SummaryWriter(args.logdir) as board:
        for step in range(1, STEPS + 1):
            rows = text[torch.randint(len(text) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(rows[:, :-1]), rows[:, -1])
            loss.backward()
            optimizer.step()
            if step % 20:
                continue
            board.add_scalar("loss", loss.item(), step)
            for name, layer in model.named_children():
                values = torch.cat([p.grad.flatten() for p in layer.parameters() if p.dim() > 1])
                board.add_histogram(f"gradients/{name}", values, step)
                standardised.setdefault(name, []).append(values / values.std())
    for name, parts in standardised.items():
        z = torch.cat(parts).double()
        row = {
            "layer": name,
            "within": round((z.abs() < 1).double().mean().item(), 3),
            "kurtosis": round(z.pow(4).mean().item(), 1),
        }
        print(row)
        density = z.histogram(EDGES.double()).hist / len(z) / EDGES.diff()
        records.append("gradients", row | {"density": [float(f"{d:.3g}") for d in density]})


if __name__ == "__main__":
    main()
