"""What `finish()` sends after 1,000 steps at ratio 1,000, beside five bits a weight and nothing.

    python benchmarks/finish.py DIR [TASK ...]

One run of each task is saved just before its end, and finished in all three ways.
"""

import copy
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from tasks import TASKS, Images, Language, Task

from thinwire.lab.recipe import Recipe
from thinwire.lab.settings import Settings
from thinwire.lab.simulate import Rank, simulate
from thinwire.route.units import format_size

STEPS, RATIO = 1000, 1000
ENDINGS = {"finish()": nullcontext()} | {
    name: mock.patch("thinwire.rounds.finish.flush_ratio", return_value=ratio)
    for name, ratio in (("five bits", 32 / 5), ("nothing", None))
}


class Steady(Language):
    """Stopped long before its rate decays, which leaves the largest residuals."""

    def __init__(self, task: Task, *args: object) -> None:
        super().__init__(replace(task, settings=replace(task.settings, steps=100 * STEPS)), *args)


class Float32(Images):
    def step(self, number: int) -> torch.Tensor:
        return Recipe.step(self, number)

    def score(self) -> float:
        return Recipe.score(self)


LETTERS = replace(TASKS["language"].settings, steps=STEPS)
CHOSEN = {
    "language": Task(Language, LETTERS),
    "language, steady": Task(Steady, LETTERS),
    "short": Task(Float32, Settings(dataset="cifar10", steps=STEPS), 2),
}


def measure(task: Task, data: Path) -> None:
    def rank(me: Rank, steps: int, saved: list | None) -> tuple:
        learner = task.learner(data, 0, me.rank)
        sync = me.attach(learner.model, learner.optimizer, ratio=RATIO, schedule=False)
        if saved:
            learner.model.load_state_dict(saved[me.rank][0][0])
            sync.load_state_dict(saved[me.rank][0][1])
        for step in range(steps):
            learner.step(step)
        state = copy.deepcopy(learner.model.state_dict()), sync.state_dict()
        before = sync.stats()["bytes_sent"]
        sync.finish()
        return state, sync.stats()["bytes_sent"] - before, saved and not me.rank and learner.score()

    saved = simulate(task.workers, lambda me: rank(me, STEPS, None))
    for name, ending in ENDINGS.items():
        with ending:
            _, sent, score = simulate(task.workers, lambda me: rank(me, 0, saved))[0]
        print(f"  {name:10} {format_size(sent):>9}, score {score:.4f}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[2:] or CHOSEN:
        print(name)
        measure(CHOSEN[name], Path(sys.argv[1]))
