"""A rank's state as plain tensors and numbers, keyed by parameter name. See docs/formats.md."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from thinwire.compress.compressor import Controller
from thinwire.compress.residual import HostResidual
from thinwire.errors import InputError
from thinwire.rounds.broadcast import checksum
from thinwire.rounds.merge import Leftover
from thinwire.rounds.round import Rounds
from thinwire.rounds.transfers import Chunk, merge_program
from thinwire.weights.replica import Replica

FORMAT = 1

State = dict[str, Any]


def empty(rank: int, world_size: int, share: float, steps: int) -> State:
    """A state with nothing waiting to be sent."""
    return {
        "format": FORMAT,
        "rank": rank,
        "world_size": world_size,
        "share": share,
        "steps": steps,
        "holds": "updates",
        "tensors": {},
        "merges": [],
        "controllers": [],
        "gain": {},
    }


def sort_out(given: Any, rank: int) -> tuple[Mapping[str, Any], list[Mapping[str, Any]]]:
    """The state to go on from, and those whose residuals this rank takes."""
    states = list(given) if isinstance(given, list | tuple) and given else [given]
    for state in states:
        if not isinstance(state, Mapping) or "format" not in state:
            raise InputError("this is not a state that sync.state_dict() made")
        if state["format"] != FORMAT:
            raise InputError(
                f"the state has format {state['format']}, and this release reads {FORMAT}: "
                "upgrade thinwire"
            )
        if absent := [key for key in empty(0, 0, 0, 0) if key not in state]:
            raise InputError(f"the state is damaged: it has no {absent[0]!r}")
    own = isinstance(given, list | tuple) or states[0]["rank"] == rank
    return states[0], states if own else []


def check_fits(state: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
    """Refuse a state of another model, before any of it is loaded."""
    for name, entry in state["tensors"].items():
        if name not in tensors and not name.startswith("<"):
            raise InputError(f"the state has {name}, but the model does not")
        shape = entry["residual"].shape
        if name in tensors and shape != tensors[name].shape:
            raise InputError(
                f"{name} has shape {tuple(shape)} in the state, "
                f"and {tuple(tensors[name].shape)} in the model"
            )
        if not (entry["residual"].isfinite().all() and entry["lead"].isfinite().all()):
            raise InputError(f"the state is damaged: the residual of {name} is not finite")


def owed(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """What a saved rank had yet to add to the shared weights."""
    if state["holds"] != "updates":
        return {}
    total = {
        name: ((entry["residual"] - entry["lead"]) * state["share"]).contiguous()
        for name, entry in state["tensors"].items()
    }
    for merge in state["merges"]:
        parts = merge["residual"].split([hi - lo for _, lo, hi in merge["blocks"]])
        for (name, lo, hi), part in zip(merge["blocks"], parts, strict=True):
            total[name].view(-1)[lo:hi] += part
    return total


def capture(rounds: Rounds) -> State:
    """The residuals of a rank with no round in flight."""
    replica, tensors = rounds.replica, {}
    for t, name in enumerate(replica.names):
        w, x = replica.weights[t], replica.x[t]
        tensors[name] = {
            "residual": replica.e[t].to("cpu", copy=True),
            "lead": replica.lead[t].to("cpu", copy=True),
            "edits": int(replica.edits[t]),
            "checksum": checksum([x.to(w.dtype)]),
        }
        if w.dtype.itemsize < 4:  # The model's own state has only the rounded values.
            tensors[name]["shared"] = x.to("cpu", copy=True)
    merges = [
        {
            "blocks": _blocks(replica, chunk),
            "residual": torch.from_numpy(leftover.residual.values.copy()),
            "controller": controller_state(leftover.compressor.controller),
        }
        for chunk, leftover in list(rounds.exchange.merger.leftovers.items())
    ]
    return {"tensors": tensors, "merges": merges}


def controller_state(controller: Controller) -> State:
    return {key: np.asarray(value).item() for key, value in asdict(controller).items()}


def restore(rounds: Rounds, states: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
    """Make these states' residuals this rank's. Returns those of tensors not being trained."""
    replica, mesh = rounds.replica, rounds.mesh
    share, leftovers = rounds.exchange.shares[mesh.node], rounds.exchange.merger.leftovers
    torch._foreach_zero_(replica.e)
    torch._foreach_zero_(replica.lead)
    leftovers.clear()
    chunks = {
        repr(_blocks(replica, transfer.chunk)): transfer.chunk
        for transfer in rounds.agenda.program.transfers
        if transfer.chunk is not None
    }
    spare: dict[str, torch.Tensor] = {}
    for state in states:
        # In the place that it was saved from, a state goes on exactly. Elsewhere, its sum does.
        place = state["rank"], state["world_size"], state["share"]
        exact = state is states[0] and place == (mesh.node, mesh.workers, share)
        kept = [m for m in state["merges"] if exact and repr(m["blocks"]) in chunks]
        for merge in kept:
            residual = HostResidual([hi - lo for _, lo, hi in merge["blocks"]])
            residual.values[:] = merge["residual"].cpu().numpy()
            leftover = leftovers[chunks[repr(merge["blocks"])]] = Leftover(residual)
            leftover.compressor.controller = Controller(**merge["controller"])
        rest = {name: dict(entry) for name, entry in state["tensors"].items()}
        for name, entry in rest.items():
            if (t := replica.number.get(name)) is None:
                continue
            if "shared" in entry and fits(replica, t, entry):
                replica.x[t].copy_(entry["shared"])
            replica.set_edits(t, max(replica.edits[t], entry["edits"]))
            if exact:
                replica.e[t].copy_(entry["residual"])
                replica.lead[t].copy_(entry["lead"])
                entry["residual"] = entry["lead"]
        merges = [m for m in state["merges"] if not any(m is k for k in kept)]
        for name, value in owed({**state, "tensors": rest, "merges": merges}).items():
            if (t := replica.number.get(name)) is None:
                spare[name] = spare.get(name, 0) + value / share
            else:
                replica.e[t] += (value / share).to(replica.e[t])
    replica.show(range(len(replica.names)))
    return spare


def fits(replica: Replica, t: int, entry: Mapping[str, Any]) -> bool:
    """Whether a tensor's shared weights are those beside which `entry` was saved."""
    return entry["checksum"] == checksum([replica.x[t].to(replica.weights[t].dtype)])


def _blocks(replica: Replica, chunk: Chunk) -> list[list[Any]]:
    blocks = merge_program(0, replica.sizes.tolist(), [chunk]).transfers[0].blocks
    rows = zip(blocks.tensor.tolist(), blocks.lo.tolist(), blocks.hi.tolist(), strict=True)
    return [[replica.names[t], lo, hi] for t, lo, hi in rows]
