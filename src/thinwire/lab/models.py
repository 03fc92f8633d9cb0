"""The networks that the trainer and the benchmarks use."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from thinwire.errors import InputError


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
    )


class _Block(nn.Module):
    """Two 3x3 convolutions beside a shortcut, which is projected where the shape changes."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3)
        same_shape = stride == 1 and inputs == outputs
        self.shortcut = nn.Identity() if same_shape else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


class ResNet(nn.Module):
    """A residual network for small images: a stage of `blocks` blocks for each width."""

    def __init__(
        self, channels: int, classes: int, widths: Sequence[int], blocks: int, stem_stride: int = 1
    ) -> None:
        super().__init__()
        self.stem = _convolution(channels, widths[0], 3, stem_stride)
        self.blocks = nn.Sequential()
        inputs = widths[0]
        for width in widths:
            for _ in range(blocks):
                self.blocks.append(_Block(inputs, width, stride=1 if width == inputs else 2))
                inputs = width
        self.head = nn.Linear(inputs, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(images).relu()).mean((2, 3)))


class AlexNet(nn.Module):
    """AlexNet's five convolutions and three dense layers, sized for 32-pixel images."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(channels, 64, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.Conv2d(64, 192, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.Conv2d(192, 384, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(384, 256, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(256, 256, 3, padding=1),
            nn.ReLU(),
            nn.AdaptiveMaxPool2d(2),
        )
        self.classifier = nn.Sequential(
            nn.Linear(256 * 2 * 2, 1024),
            nn.ReLU(),
            nn.Linear(1024, 1024),
            nn.ReLU(),
            nn.Linear(1024, classes),
        )
        # With no normalisation, PyTorch's default scale shrinks the signal at every layer, and
        # training starts with a long stretch at chance. The last layer stays small.
        for layer in [*self.features, *self.classifier][:-1]:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.features(images).flatten(1))


class Transformer(nn.Module):
    """A causal language model whose output layer shares the embedding's weights.

    Maps tokens of shape (batch, length) to logits of shape (batch, length, vocabulary).
    """

    def __init__(self, vocabulary: int, width: int, depth: int, heads: int, context: int) -> None:
        super().__init__()
        if min(vocabulary, width, depth, heads, context) < 1:
            raise InputError("every size of a transformer must be at least 1")
        if width % heads:
            raise InputError(f"a width of {width} cannot be split among {heads} heads")
        self.context = context
        self.embedding = nn.Embedding(vocabulary, width)
        self.position = nn.Embedding(context, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embedding.weight
        for name, weight in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(weight)
            elif weight.dim() > 1:
                # Each layer adds twice to the residual stream, whose variance should not grow.
                adds = name.endswith(("out_proj.weight", "linear2.weight"))
                nn.init.normal_(weight, std=0.02 / (2 * depth) ** 0.5 if adds else 0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        if length > self.context:
            raise InputError(f"{length} tokens do not fit a context of {self.context}")
        x = self.embedding(tokens) + self.position(torch.arange(length, device=tokens.device))
        future = torch.ones(length, length, dtype=torch.bool, device=tokens.device).triu(1)
        for layer in self.layers:
            x = layer(x, src_mask=future, is_causal=True)
        return self.head(self.norm(x))


MODELS: dict[str, Callable[[int, int], nn.Module]] = {
    "alexnet": AlexNet,
    "resnet8": partial(ResNet, widths=(32, 64, 128), blocks=1, stem_stride=2),
    "resnet20": partial(ResNet, widths=(16, 32, 64), blocks=3),
    "resnet18": partial(ResNet, widths=(64, 128, 256, 512), blocks=2),
}
SMALLEST_IMAGE = 8


def build_model(name: str, channels: int, size: int, classes: int = 10) -> nn.Module:
    """A freshly initialised classifier for square images of `size` pixels."""
    if name not in MODELS:
        raise InputError(f"unknown model {name!r}; choose from {', '.join(MODELS)}")
    if size < SMALLEST_IMAGE:
        raise InputError(f"{name} needs images of at least {SMALLEST_IMAGE} pixels, not {size}")
    return MODELS[name](channels, classes)
