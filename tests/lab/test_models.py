import math

import pytest
import torch
from torch.nn.functional import cross_entropy

from thinwire.errors import InputError
from thinwire.lab.models import MODELS, Transformer, build_model


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("channels", "size"), [(1, 8), (1, 28), (3, 32)])
def test_every_weight_gets_a_gradient(name, channels, size):
    model = build_model(name, channels, size, classes=7)
    logits = model(torch.randn(2, channels, size, size))
    assert logits.shape == (2, 7)
    cross_entropy(logits, torch.tensor([0, 6])).backward()
    assert all(weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize(
    ("name", "weights"), [("resnet8", 308_650), ("resnet20", 272_474), ("resnet18", 11_173_962)]
)
def test_sizes_on_cifar(name, weights):
    assert sum(weight.numel() for weight in build_model(name, 3, 32).parameters()) == weights


def test_bad_requests_are_named():
    with pytest.raises(InputError, match=r"'vgg'.*resnet8"):
        build_model("vgg", 3, 32)
    with pytest.raises(InputError, match="at least 8 pixels"):
        build_model("alexnet", 3, 4)
    with pytest.raises(InputError, match="3 heads"):
        Transformer(10, 16, 1, 3, 8)
    with pytest.raises(InputError, match="context of 8"):
        Transformer(10, 16, 1, 2, 8)(torch.zeros(1, 9, dtype=torch.long))


@pytest.mark.parametrize("training", [True, False])
def test_transformer_cannot_see_the_future(training):
    model = Transformer(20, 16, 2, 2, 8).train(training)
    tokens = torch.arange(8)[None]
    changed = tokens.clone()
    changed[0, 5] = 19
    with torch.no_grad():
        before, after = model(tokens), model(changed)
    torch.testing.assert_close(before[:, :5], after[:, :5])
    assert not torch.allclose(before[:, 6:], after[:, 6:])


def test_transformer_is_tied_and_starts_near_chance():
    torch.manual_seed(0)
    model = Transformer(50, 32, 2, 4, 16)
    assert model.head.weight is model.embedding.weight
    tokens = torch.randint(50, (8, 17))
    loss = cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    assert loss.item() == pytest.approx(math.log(50), abs=0.1)
