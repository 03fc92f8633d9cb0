"""One whole run of a task by a method, in one process, on the real rules, codec and hooks.

A method is a peer's name (see peers.py), or "attach" or "register" with its keywords, as in
"attach:ratio=100:late=True". "gamma" stands for the paper's rule with that γ.
"""

import ast
import statistics
import warnings
from pathlib import Path

import peers
import torch
from tasks import Task
from threads import ThreadGroup

from thinwire import PaperRule
from thinwire.lab.simulate import Rank, simulate
from thinwire.route.topology import Topology

OURS = "attach", "register"
_LOSSES = 20  # Points on the curve of the training loss.


def keywords(method: str) -> dict:
    pairs = (word.split("=") for word in method.split(":")[1:])
    options = {k: v if v.islower() else ast.literal_eval(v) for k, v in pairs}
    if "gamma" in options:
        options["rule"] = PaperRule(options.pop("gamma"))
    return options


def train(task: Task, method: str, data: Path, seed: int) -> dict:
    """`sent` is the bytes that a rank put on its links. Ratios are of one rank's own messages."""
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Grad strides do not match|When period is 1")
    groups, steps = ThreadGroup.of(task.workers), task.settings.steps
    judge = task.learner(data, seed, 0)
    sizes = {name: p.numel() for name, p in judge.model.named_parameters()}
    scores, counts = [], []

    def score(step: int, model: torch.nn.Module) -> None:
        judge.model.load_state_dict(model.state_dict())
        scores.append([step, round(judge.score(), 4)])

    def rank(me: Rank) -> dict:
        learner, group, sync = task.learner(data, seed, me.rank), groups[me.rank], None
        forward = model = learner.model
        if method.startswith(OURS):
            even = Topology.uniform([f"rank{r}" for r in range(task.workers)], 10e6)
            # The schedule changes no value, and threads have no transfer to hide.
            options = keywords(method) | {"topology": even, "schedule": False}
        if method.startswith("attach"):
            sync = me.attach(model, learner.optimizer, **options)
        elif method.startswith("register"):
            forward = peers.ddp(model, learner.optimizer, group, steps)
            sync = me.register(forward, **options)
        else:
            forward = peers.wrap(method, model, learner.optimizer, group, steps)
        losses = []
        for step in range(1, steps + 1):
            losses.append(learner.step(step - 1, forward))
            if me.rank == 0 and step in task.scored_at:
                score(step, model)
            if me.rank == 0 and sync and step % 10 == 0:
                layers = sync.stats()["layers"]
                counts.append(sum(layers[name]["density"] * size for name, size in sizes.items()))
        result = {"sent": group.sent, "losses": torch.stack(losses).float().view(_LOSSES, -1)}
        if sync:
            sync.finish()
            result |= {"sent": sync.stats()["bytes_sent"], "ratio": sync.stats()["ratio"]}
        if me.rank == 0:
            score(steps, model)
        return result

    def guarded(me: Rank) -> dict:
        try:
            return rank(me)
        except BaseException:
            groups[me.rank].abandon()
            raise

    ranks = simulate(task.workers, guarded)
    losses = torch.stack([rank["losses"] for rank in ranks]).mean((0, 2)).nan_to_num(99)
    result = {"score": scores[-1][1], "sent": round(statistics.mean(r["sent"] for r in ranks))}
    if counts:
        result["ratio"] = round(statistics.mean(rank["ratio"] for rank in ranks), 1)
        result["count_ratio"] = round(sum(sizes.values()) / statistics.mean(counts), 1)
    return result | {"scores": scores, "losses": [round(loss, 4) for loss in losses.tolist()]}
