"""Time to accuracy: steps from accuracy.py's whole runs, times a step's seconds from speed.py."""

import statistics
from dataclasses import dataclass
from itertools import pairwise

TASK_OF = {"resnet8": "short", "letters": "language"}
NEAR = {"short": 0.01, "language": 0.02}  # Of dense: a point of accuracy, or so much loss.
OURS = "attach:ratio=1000"  # The most that the default compresses, whatever it chose in a cell.
PERIODIC = "local", "diloco", "sparseloco"


@dataclass(frozen=True)
class Heat:
    """The default against one peer, to the best score that both reach, or to near dense."""

    peer: str
    goal: float
    is_near_dense: bool
    ours: float
    theirs: float
    talking: float  # The share of the peer's step that is not compute.


def timed_as(cell: dict, method: str) -> str:
    """The name under which speed.py timed a method. An outer optimizer's settings cost no time."""
    kind, *numbers = method.split(":")
    if kind not in PERIODIC:
        return method
    prefix = ":".join([kind, "1", *numbers[1:2] * (kind == "sparseloco"), ""])
    return next((n for n in cell["times"] | cell["bounds"] if f"{n}:".startswith(prefix)), "")


def step_seconds(cell: dict, method: str) -> float | None:
    """A method's step in a cell of speed.py, or None if it was not timed there."""
    period = int(method.split(":")[1]) if method.startswith(PERIODIC) else 1
    method = timed_as(cell, method)
    alone = statistics.median(cell["times"]["compute"])
    if method in cell["bounds"]:
        return alone + cell["bounds"][method] / period
    if method in cell["times"]:
        return alone + (statistics.median(cell["times"][method]) - alone) / period
    return None


def steps_to(curve: list[tuple[int, float]], goal: float) -> float:
    """Where a rising curve first reaches `goal`, between the steps at which it was scored."""
    if curve[0][1] >= goal:
        return curve[0][0]
    (a, low), (b, high) = next(pair for pair in pairwise(curve) if pair[1][1] >= goal)
    return a + (b - a) * (goal - low) / (high - low)


def heats(cell: dict, runs: list[dict]) -> list[Heat]:
    model, workers, _ = cell["cell"].split(":")
    if model not in TASK_OF or workers != "4":
        return []
    task, sign = TASK_OF[model], -1 if model == "letters" else 1
    curves = {
        run["method"]: [(step, sign * score) for step, score in run["scores"]]
        for run in runs
        if (run["task"], run["seed"]) == (task, 0)
    }
    best = {method: max(score for _, score in curve) for method, curve in curves.items()}
    near, alone = best["ddp"] - NEAR[task], statistics.median(cell["times"]["compute"])
    found, us = [], OURS + ":late=True" * cell["late"]
    for peer, curve in curves.items():
        if step := step_seconds(cell, peer):
            goal = min(near, best[peer], best[us])
            ours = steps_to(curves[us], goal) * statistics.median(cell["times"]["default"])
            theirs = steps_to(curve, goal) * step
            found.append(Heat(peer, sign * goal, goal == near, ours, theirs, 1 - alone / step))
    return found
