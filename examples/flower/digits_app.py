"""An ordinary Flower app, but for the two lines marked. docs/flower.md says how to run it."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import Tensor, nn

from thinwire.integrations.flower import ThinwireMod, ThinwireStrategy
from thinwire.lab.data import load_dataset

client = ClientApp(mods=[ThinwireMod()])  # Compresses what goes up.
server = ServerApp()


def build_model() -> nn.Module:
    hidden = [nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(256, 10))


def prepare(message: Message, context: Context, part: str) -> tuple[nn.Module, Tensor, Tensor]:
    """The server's model, and this node's images and labels."""
    model = build_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    digits, node = load_dataset("digits"), context.node_config
    split, mine = getattr(digits, part), slice(node["partition-id"], None, node["num-partitions"])
    return model, digits.normalise(split.images[mine]), split.labels[mine]


@client.train()
def train(message: Message, context: Context) -> Message:
    model, images, labels = prepare(message, context, "train")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for batch in torch.randint(len(labels), (30, 32)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    model, images, labels = prepare(message, context, "test")
    accuracy = (model.eval()(images).argmax(1) == labels).float().mean().item()
    metrics = MetricRecord({"num-examples": len(labels), "accuracy": accuracy})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    strategy = ThinwireStrategy(FedAvg())  # Compresses what comes down.
    strategy.start(grid, ArrayRecord(build_model().state_dict()), context.run_config["rounds"])
