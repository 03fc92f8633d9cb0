"""Counts what crosses the links, for Flower's metrics."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from thinwire.compress.entries import Blocks, Entries, Update
from thinwire.compress.feedback import Sent
from thinwire.integrations.flower.broadcast import Broadcast


@dataclass
class Traffic:
    """The bytes in the records of one round's training, or of its evaluation."""

    down: int = 0
    up: int = 0
    whole_models: int = 0

    def metrics(self) -> MetricRecord:
        return MetricRecord(
            {
                "thinwire/bytes-down": self.down,
                "thinwire/bytes-up": self.up,
                "thinwire/whole-models": self.whole_models,
            }
        )


def record_bytes(message: Message) -> int:
    """A message's records as Flower serialises them, without the framing between them."""
    content = message.content if message.has_content() else RecordDict()
    return sum(
        record.count_bytes() if isinstance(record, ArrayRecord) else len(record.deflate())
        for record in content.values()
    )


def layer_metrics(broadcast: Broadcast, sent: Sent, uploads: Sequence[Update]) -> MetricRecord:
    """A list for each figure, with an item for each coded array."""
    blocks = broadcast.model.blocks
    up = sum((_density(update, blocks) for update in uploads), np.zeros(len(blocks)))
    return MetricRecord(
        {
            "thinwire/layer-entropy": broadcast.entropy.tolist(),
            "thinwire/layer-bytes-down": sent.layer_bytes(blocks),
            "thinwire/layer-density-down": _density(sent.update, blocks).tolist(),
            "thinwire/layer-density-up": (up / max(len(uploads), 1)).tolist(),
        }
    )


def _density(update: Update, blocks: Blocks) -> np.ndarray:
    if not isinstance(update, Entries):
        return np.ones(len(blocks))
    return np.bincount(update.tensor, update.counts, len(blocks)) / np.maximum(blocks.hi, 1)
