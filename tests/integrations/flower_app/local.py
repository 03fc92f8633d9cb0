"""A small federation in one process, with faults scheduled by node and round."""

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from benchmarks.flower import LocalGrid
from thinwire.integrations.flower import ThinwireMod, ThinwireStrategy

NODES, SIZE = 3, 4000


def record(arrays):
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})


def arrays_of(record):
    return {name: array.numpy() for name, array in record.items()}


def noise(*seed):
    return np.random.default_rng(seed).standard_normal(SIZE, np.float32)


def pull(arrays, node, _round):
    """Training on a quadratic loss whose minimum is near `noise(99)`."""
    return {**arrays, "w": arrays["w"] + (noise(99) + noise(node) / 20 - arrays["w"]) / 10}


class Federation(LocalGrid):
    """`faults[node, round]` takes the grid's own `deliver` and a training message, once."""

    def __init__(self, learn=pull, inner=None, plain=False, faults=None, **options):
        options = {"ratio": 20, **options}
        upload = {name: value for name, value in options.items() if name != "exact"}
        super().__init__(ClientApp(mods=[] if plain else [ThinwireMod(**upload)]), NODES)
        inner = inner or FedAvg()
        self.strategy = inner if plain else ThinwireStrategy(inner, **options)
        self.faults, self.absent = faults or {}, []
        self.held, self.errors, self.configs = {}, [], []

        @self.app.train()
        def train(message, context):
            self.configs.append(dict(message.content["config"]))
            given = arrays_of(message.content["arrays"])
            trained = learn(given, context.node_id, message.content["config"]["server-round"])
            return self.reply(message, arrays=record(trained))

        @self.app.evaluate()
        def evaluate(message, context):
            self.held[context.node_id] = dict(message.content["arrays"])
            return self.reply(message)

    @staticmethod
    def reply(message, **records):
        metrics = MetricRecord({"num-examples": 1, "loss": 0.5})
        return Message(RecordDict({**records, "metrics": metrics}), reply_to=message)

    def get_node_ids(self):
        return [node for node in super().get_node_ids() if node not in self.absent]

    def deliver(self, message):
        when = message.metadata.dst_node_id, message.content["config"]["server-round"]
        fault = self.faults.pop(when, None) if message.metadata.message_type == "train" else None
        replies = fault(super().deliver, message) if fault else super().deliver(message)
        self.errors += [reply.error.reason for reply in replies if reply.has_error()]
        return replies

    def run(self, rounds, initial=None, **keywords):
        if not isinstance(initial, ArrayRecord):
            initial = record(initial or {"w": np.zeros(SIZE, np.float32)})
        self.result = self.strategy.start(self, initial, rounds, **keywords)
        assert not self.faults, "a fault never fired"
        return arrays_of(self.result.arrays)

    def agrees(self):
        return all(self.held[node] == dict(self.result.arrays) for node in self.get_node_ids())

    def whole_models(self):
        return [m["thinwire/whole-models"] for m in self.result.train_metrics_clientapp.values()]
