"""A rank's state as plain tensors and numbers, keyed by parameter name. See docs/formats.md."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch

from thinwire.compress.compressor import Controller
from thinwire.compress.residual import HostResidual
from thinwire.errors import InputError, ThinwireError
from thinwire.rounds.config import Config
from thinwire.rounds.merge import MergeResidual
from thinwire.rounds.relay import fetch_residuals
from thinwire.rounds.round import Rounds
from thinwire.rounds.transfers import Chunk, merge_plan
from thinwire.weights.pieces import pieces

FORMAT = 1

type State = dict[str, Any]
type States = Mapping[str, Any] | Sequence[Mapping[str, Any]]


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
        for key in entry.keys() & {"shared", "residual", "lead"}:
            if name in tensors and entry[key].shape != tensors[name].shape:
                raise InputError(
                    f"{name} has shape {tuple(entry[key].shape)} in the state, "
                    f"and {tuple(tensors[name].shape)} in the model"
                )
            if not all(piece.isfinite().all() for (piece,) in pieces(entry[key])):
                raise InputError(f"the state is damaged: {key!r} of {name} is not finite")


def owed(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """What a saved rank had yet to add to the shared weights."""
    debts = {
        name: torch.zeros_like(entry["residual"], memory_format=torch.contiguous_format)
        for name, entry in _owing(state).items()
    }
    for name, debt in debts.items():
        add_owed(debt, state, name)
    return debts


def _owing(state: Mapping[str, Any]) -> dict[str, Any]:
    entries = state["tensors"].items() if state["holds"] == "updates" else ()
    return {name: entry for name, entry in entries if "residual" in entry}


def add_owed(
    target: torch.Tensor, state: Mapping[str, Any], name: str, scale: float = 1.0, own: bool = True
) -> None:
    """Add that, for one tensor and times `scale`. Without `own`, add only the merge residuals."""
    entry = state["tensors"].get(name, {})
    if state["holds"] != "updates" or "residual" not in entry:
        return
    for part, residual, lead in pieces(target, entry["residual"], entry["lead"]) if own else ():
        part += ((residual - lead) * (state["share"] * scale)).to(part.device)
    for merge in state["merges"]:
        at = 0
        for other, lo, hi in merge["blocks"]:
            if other == name:
                target.view(-1)[lo:hi] += (merge["residual"][at : at + hi - lo] * scale).to(target)
            at += hi - lo


def controller_state(controller: Controller) -> State:
    return {key: np.asarray(value).item() for key, value in asdict(controller).items()}


def capture(rounds: Rounds, names: Sequence[str], copy: bool) -> State:
    """The weights and residuals of a rank with no round pending, under these names."""
    replica, config, merger = rounds.replica, rounds.config, rounds.exchange.merger
    tensors = {name: replica.entry(t, copy) for t, name in enumerate(names)}
    for name, e in replica.spare.items():
        tensors[name] = {"residual": e, "lead": torch.zeros_like(e), "edits": 0}
    merges = [
        {
            "blocks": _blocks(config, names, chunk),
            "residual": torch.from_numpy(
                held.residual.values.copy() if copy else held.residual.values
            ),
            "controller": controller_state(held.compressor.controller),
        }
        for chunk, held in list(merger.residuals.items())
    ]
    if rounds.mesh.node == config.leader and config.pattern == "merge" and not config.lossless:
        with suppress(ThinwireError):  # What a server held is lost with it.
            for server in merger.servers:
                for chunk, values in fetch_residuals(rounds.mesh, server, config.plan.transfers):
                    merges.append(
                        {
                            "blocks": _blocks(config, names, chunk),
                            "residual": torch.from_numpy(values),
                        }
                    )
    return {"tensors": tensors, "merges": merges}


def restore(
    rounds: Rounds,
    names: Sequence[str],
    first: Mapping[str, Any],
    adopted: Sequence[Mapping[str, Any]],
    loaded: Collection[int],
) -> None:
    """Take the shared weights from `first`, and make the residuals of `adopted` this rank's.

    `loaded` are the tensors that the loop has just given values of its own.
    """
    replica, mesh, share = rounds.replica, rounds.mesh, rounds.config.shares[rounds.mesh.node]
    rounds.exchange.merger.residuals.clear()
    # In the place that it was saved from, a state goes on exactly. Elsewhere, its sum does.
    place = first["rank"], first["world_size"], first["share"]
    exact = bool(adopted) and place == (mesh.node, mesh.workers, share)
    states = [_without_kept_merges(rounds, names, first), *adopted[1:]] if exact else adopted

    def add_debts(name: str, whole: bool, target: torch.Tensor) -> None:
        for number, state in enumerate(states):
            add_owed(target, state, name, 1 / share, own=whole or number > 0)

    for t, name in enumerate(names):
        entry = first["tensors"].get(name, {})
        own = entry if exact and "residual" in entry else None
        replica.restore(t, entry, own, partial(add_debts, name, own is None), t in loaded)
    owing = {name: entry for state in states for name, entry in _owing(state).items()}
    replica.spare = {
        name: torch.zeros_like(owing[name]["residual"]) for name in owing.keys() - names
    }
    for name, residual in replica.spare.items():
        add_debts(name, True, residual)


def _without_kept_merges(rounds: Rounds, names: Sequence[str], state: Mapping[str, Any]) -> State:
    """Give the merger the residuals of those chunks that are still cut as they were."""
    config, rest = rounds.config, []
    chunks = {
        repr(_blocks(config, names, chunk)): chunk
        for chunk in config.chunks
        if config.pattern == "merge"
    }
    for merge in state["merges"]:
        if "controller" in merge and (chunk := chunks.get(repr(merge["blocks"]))):
            held = MergeResidual(HostResidual([hi - lo for _, lo, hi in merge["blocks"]]))
            held.residual.values[:] = merge["residual"].cpu().numpy()
            held.compressor.controller = Controller(**merge["controller"])
            rounds.exchange.merger.residuals[chunk] = held
        else:
            rest.append(merge)
    return {**state, "merges": rest}


def _blocks(config: Config, names: Sequence[str], chunk: Chunk) -> list[list[Any]]:
    blocks = merge_plan(config.sizes.tolist(), [chunk]).transfers[0].blocks
    rows = zip(blocks.tensor.tolist(), blocks.lo.tolist(), blocks.hi.tolist(), strict=True)
    return [[names[t], lo, hi] for t, lo, hi in rows]
