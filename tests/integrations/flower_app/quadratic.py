"""A Flower app with no data and no torch: each node pulls the weights towards its own target.

It talks to the test through files in the run's `folder`.
"""

import hashlib
import json
import threading
import time
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from thinwire.integrations.flower import ThinwireMod, ThinwireStrategy

SIZE = 1_000_000
client = ClientApp(mods=[ThinwireMod(ratio=100)])
server = ServerApp()


def target(index):
    common = np.random.default_rng(100).standard_normal(SIZE, np.float32) ** 3
    return common + np.random.default_rng(index).standard_normal(SIZE, np.float32) / 10


def fingerprint(record):
    return hashlib.sha256(b"".join(array.data for array in record.values())).hexdigest()


def announce(path, text):
    path.with_suffix(".part").write_text(text)
    path.with_suffix(".part").rename(path)


@client.train()
def train(message, context):
    index, folder = context.node_config["index"], Path(context.run_config["folder"])
    if index == 0 and message.content["config"]["server-round"] == 2:
        announce(folder / "doomed", str(context.node_id))
        threading.Event().wait()  # The test kills this node here, in the middle of a round.
    weights, count = message.content["arrays"].to_numpy_ndarrays()
    weights += (target(index) - weights) / 4
    arrays = ArrayRecord({"weights": Array(weights), "count": Array(np.asarray(count + 1))})
    metrics = MetricRecord({"num-examples": 1})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@client.evaluate()
def evaluate(message, context):
    path = Path(context.run_config["folder"]) / f"held-{context.node_config['index']}"
    announce(path, fingerprint(message.content["arrays"]))
    return Message(RecordDict({"metrics": MetricRecord({"num-examples": 1})}), reply_to=message)


class NoTimeoutGrid:
    """Stops waiting for a node when the test has killed it, so that no result rests on a clock."""

    def __init__(self, grid, killed):
        self.grid, self.killed = grid, killed

    def dead(self):
        return int(self.killed.read_text()) if self.killed.exists() else None

    def get_node_ids(self):
        return [node for node in self.grid.get_node_ids() if node != self.dead()]

    def send_and_receive(self, messages, timeout):
        nodes = [message.metadata.dst_node_id for message in messages]
        waiting = dict(zip(nodes, self.grid.push_messages(messages), strict=True)) if nodes else {}
        replies = []
        while waiting:
            time.sleep(0.2)
            for reply in self.grid.pull_messages(list(waiting.values())):
                replies.append(reply)
                del waiting[reply.metadata.src_node_id]
            waiting.pop(self.dead(), None)
        return replies


@server.main()
def main(grid, context):
    options, folder = context.run_config, Path(context.run_config["folder"])
    if (folder / "checkpoint.npz").exists():
        start, nodes = dict(np.load(folder / "checkpoint.npz")), 2
    else:
        weights = np.random.default_rng(7).standard_normal(SIZE, np.float32) / 10
        start, nodes = {"weights": weights, "count": np.array(2**60)}, 3
    inner = FedAvg(fraction_evaluate=float(options["evaluate"]), min_train_nodes=nodes)
    strategy = ThinwireStrategy(inner, ratio=100)
    initial = ArrayRecord({name: Array(array) for name, array in start.items()})
    result = strategy.start(NoTimeoutGrid(grid, folder / "killed"), initial, options["rounds"])

    saved = {name: array.numpy() for name, array in strategy.checkpoint().items()}
    np.savez(folder / "checkpoint.npz", **saved)
    report = {
        "fingerprint": fingerprint(result.arrays),
        "count": int(saved["count"]),
        "loss": [float(np.mean((each["weights"] - target(1)) ** 2)) for each in (start, saved)],
        "train": [dict(metrics) for metrics in result.train_metrics_clientapp.values()],
        "evaluate": [dict(metrics) for metrics in result.evaluate_metrics_clientapp.values()],
    }
    announce(folder / f"report-{context.run_id}.json", json.dumps(report))
