"""From a model and the user's options to a run's first config."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from thinwire.compress.budget import dense_bytes
from thinwire.control.ceilings import ceiling_at
from thinwire.control.routes import Demand, choose_routes
from thinwire.net.collective import Group
from thinwire.net.environment import Rendezvous
from thinwire.rounds.config import Config, Groups
from thinwire.rounds.start import Request, Start, join
from thinwire.route.plan import PATTERNS
from thinwire.sync.options import Options
from thinwire.weights.pieces import storage_of
from thinwire.weights.replica import Replica


@dataclass(frozen=True)
class Cargo:
    """What a method's rounds carry."""

    holds: str  # "updates" or "gradients".
    trained: Mapping[str, torch.Tensor]
    ceilings: Mapping[str, float]
    replica: Callable[[Group, float], Replica]  # For a rank with this share of the mean.
    groups: Callable[[Config], Groups]


def start_run(
    everything: Mapping[str, torch.Tensor], cargo: Cargo, options: Options, rendezvous: Rendezvous
) -> Start:
    options.check_workers(rendezvous.workers)
    terms: dict[str, Any] = options.terms() | {"what is sent": cargo.holds}
    for name, tensor in everything.items():
        narrow = tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)  # All have one x.
        kind = "floats of up to 32 bits" if narrow else tensor.dtype
        terms[name] = f"{tuple(tensor.shape)} {kind}" + ", trained" * (name in cargo.trained)
    size = dense_bytes(sum(storage_of(tensor).numel() for tensor in cargo.trained.values()))
    highest = (
        options.fixed_ratio or ceiling_at(math.inf, cargo.ceilings[p], size) for p in PATTERNS
    )
    ratio, merge_ratio = (max(each / options.sync_every, 1.0) for each in highest)
    demand = Demand(
        size, ratio, merge_ratio, options.pattern, options.adaptive, options.network is not None
    )
    waits = options.timeout, options.stall_timeout
    plan = partial(choose_routes, demand=demand)
    return join(
        rendezvous,
        Request(
            terms,
            float(options.weight),
            *waits,
            options.insecure,
            options.network,
            demand.probe_bytes,
            plan,
        ),
    )


def first_config(start: Start, cargo: Cargo, options: Options) -> Config:
    tensors = [(name, storage_of(tensor).numel()) for name, tensor in cargo.trained.items()]
    ceiling = ceiling_at(
        0, cargo.ceilings[start.routes.pattern], dense_bytes(sum(size for _, size in tensors))
    )
    config = Config(
        members=tuple(range(start.mesh.workers)),
        shares=tuple(start.shares),
        routes=start.routes,
        ratio=options.fixed_ratio or ceiling * (options.sync_every if options.fixed_gamma else 1),
        reason="the safe ceiling, until a step is timed" if options.adaptive else "as asked",
        sync_every=options.sync_every,
        late=options.late is True,
    ).extended(tensors)
    return copy.replace(config, groups=cargo.groups(config))
