"""Plain FedAvg beside thinwire's, on label-skewed MNIST: python benchmarks/flower.py --data DIR"""

import argparse
import logging
import random
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.serverapp.strategy import FedAdam, FedAvg
from flwr.supercore.task_identity import TaskIdentity
from torch import Tensor, nn

from thinwire.integrations.flower import ThinwireMod, ThinwireStrategy
from thinwire.lab.data import load_dataset

BATCH, LEARNING_RATE = 32, 0.05


def transmit(message: Message) -> tuple[Message, int]:
    """The message after Flower's own serialisation, and the bytes of all its objects."""
    encoded: dict[str, bytes] = {}

    def rebuild(part: Any) -> Any:
        children = {key: rebuild(child) for key, child in (part.children or {}).items()}
        data = encoded[part.object_id] = part.deflate()
        return type(part).inflate(data, children)

    return rebuild(message), sum(map(len, encoded.values()))


class LocalGrid:
    """Stands in for a SuperLink and its nodes, in one process, and counts their bytes."""

    def __init__(self, app: ClientApp, nodes: int) -> None:
        TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1
        self.app = app
        self.contexts: dict[int, Context] = {}
        self.down = self.up = 0
        for node in range(nodes):
            self.boot(node)

    def boot(self, node: int) -> None:
        """Start a node, or start it again with no state."""
        self.contexts[node] = Context(1, node, {}, RecordDict(), {})

    def get_node_ids(self) -> list[int]:
        return list(self.contexts)

    def send_and_receive(self, messages: Iterable[Message], **_: object) -> list[Message]:
        return [reply for message in messages for reply in self.deliver(message)]

    def deliver(self, message: Message) -> list[Message]:
        message, size = transmit(message)
        self.down += size
        try:
            reply = self.app(message, self.contexts[message.metadata.dst_node_id])
        except Exception as error:  # As a SuperNode does.
            failure = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, repr(error))
            reply = Message(failure, reply_to=message)
        reply, size = transmit(reply)
        self.up += size
        return [reply]


def build_model(name: str) -> nn.Module:
    if name == "mlp":
        hidden = [nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()]
        return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(200, 10))
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 5, stride=2), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 32, 3, stride=2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(800, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def skewed_shards(labels: Tensor, clients: int) -> list[Tensor]:
    """Sort by label, cut into two pieces for each client, and deal them at random."""
    pieces = labels.argsort(stable=True).tensor_split(2 * clients)
    deal = torch.randperm(2 * clients).view(clients, 2)
    return [torch.cat([pieces[a], pieces[b]]) for a, b in deal]


def run(
    data: list[Tensor], options: argparse.Namespace, seed: int, ratio: float | None
) -> tuple[float, int, int]:
    """Test accuracy over the last five rounds, bytes down and bytes up. No ratio: plain Flower."""
    images, labels, test_images, test_labels = data
    random.seed(seed)  # Flower samples nodes with it.
    torch.manual_seed(seed)
    model, shards = build_model(options.model), skewed_shards(labels, options.clients)
    app = ClientApp(mods=[ThinwireMod(ratio=ratio, rule=options.rule)] if ratio else [])

    @app.train()
    def train(message: Message, context: Context) -> Message:
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        model.train()
        optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
        shard = shards[context.node_id]
        for batch in shard[torch.randint(len(shard), (options.steps, BATCH))]:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        metrics = MetricRecord({"num-examples": len(shard)})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    scores = []

    @torch.no_grad()
    def score(server_round: int, arrays: ArrayRecord) -> None:
        # With skewed clients one round's accuracy is noisy, for both methods.
        if server_round > options.rounds - 5:
            model.load_state_dict(arrays.to_torch_state_dict())
            guesses = torch.cat([model.eval()(x).argmax(1) for x in test_images.split(500)])
            scores.append(100 * (guesses == test_labels).float().mean().item())

    # Federated evaluation is off: it would cost plain FedAvg a further download in each round.
    sampling = {"fraction_train": options.fraction, "fraction_evaluate": 0}
    strategy = FedAdam(eta=options.adam, **sampling) if options.adam else FedAvg(**sampling)
    if ratio:
        strategy = ThinwireStrategy(strategy, ratio=ratio, rule=options.rule)
    grid = LocalGrid(app, options.clients)
    strategy.start(grid, ArrayRecord(model.state_dict()), options.rounds, evaluate_fn=score)
    return statistics.mean(scores), grid.down, grid.up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="MNIST's folder; downloaded if left out")
    parser.add_argument("--model", choices=["mlp", "cnn"], default="mlp")
    parser.add_argument("--ratios", type=float, nargs="+", default=[100])
    parser.add_argument("--rule", default="entropy")
    parser.add_argument("--adam", type=float, metavar="ETA", help="use FedAdam, at this rate")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--clients", type=int, default=10)
    parser.add_argument("--fraction", type=float, default=1, help="of the clients, in each round")
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--steps", type=int, default=10, help="local SGD steps in each round")
    options = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    mnist = load_dataset("mnist", options.data)
    splits = (mnist.train, mnist.test)
    data = [part for s in splits for part in (mnist.normalise(s.images), s.labels)]

    print("| Method | Accuracy, % | For each seed | MB down | MB up | Times fewer bytes |")
    print("|---|---|---|---|---|---|")
    plain_bytes = 0.0
    for ratio in [None, *options.ratios]:
        runs = [run(data, options, seed, ratio) for seed in options.seeds]
        accuracy, down, up = map(statistics.mean, zip(*runs, strict=True))
        plain_bytes = plain_bytes or down + up
        print(
            f"| {f'thinwire, `ratio={ratio:g}`' if ratio else 'Plain Flower'} | {accuracy:.2f} "
            f"| {', '.join(f'{each[0]:.2f}' for each in runs)} | {down / 1e6:.2f} "
            f"| {up / 1e6:.2f} | {plain_bytes / (down + up):.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
