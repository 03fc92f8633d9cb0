"""What a run records of its last step, for `thinwire report`."""

from dataclasses import asdict
from typing import Any

import torch

from thinwire.sync.base import Sync

_BINS, _DEVIATIONS = 41, 4


def details(sync: Sync) -> dict[str, Any]:
    """Each layer's distributions, the recent steps' overlap, and the routes."""
    stats, held = sync.stats(), sync.state_dict()["tensors"]
    layers = {}
    for name, layer in stats["layers"].items():
        gradient, residual = sync.model.get_parameter(name).grad, held[name]["residual"]
        layers[name] = layer | {
            "size": residual.numel(),
            "gradient": histogram(0 * residual if gradient is None else gradient),
            "residual": histogram(residual, 1.2 * layer["threshold"]),
        }
    network, plan = sync.routes()
    found = {"layers": layers, "network": asdict(network), "plan": asdict(plan)}
    return found | {key: stats[key] for key in ("reason", "schedule")}


def histogram(values: torch.Tensor, reach: float = 0.0) -> dict[str, Any]:
    """Counts from -reach to reach, which is by default four times the root mean square."""
    values = values.detach().double().cpu()
    reach = reach or _DEVIATIONS * float(values.square().mean().sqrt()) or 1.0
    within = (values - values.mean()).abs() <= values.std(correction=0)
    return {
        "reach": reach,
        "counts": values.histc(_BINS, -reach, reach).long().tolist(),
        "within_sigma": float(within.double().mean()),
    }
