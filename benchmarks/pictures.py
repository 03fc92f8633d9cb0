"""The pictures of the results page."""

from pathlib import Path

import numpy as np
import records
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from records import FAMILIES, NAMES, PAPER, PAPER_METHODS, family, label, runs_of, setting
from scipy.stats import norm


def _frontier(axes: Axes, task: str) -> None:
    """A mark for each setting. A method's line joins those that no cheaper one of its own beats."""
    scale, sign = (1, -1) if task == "language" else (100, 1)
    runs = {m: each[0] for m, each in runs_of(task).items() if "=" not in m.replace("ratio=", "")}
    for number, kind in enumerate(FAMILIES):
        mine = (run for method, run in runs.items() if family(method) == kind)
        if points := sorted((run["sent"], -sign * run["score"], run["score"]) for run in mine):
            sent, lack, score = np.transpose(points)
            x, y, best = sent / 1e6, scale * score, lack == np.minimum.accumulate(lack)
            style = {"marker": "osDv^P<X"[number], "color": f"C{number}"}
            axes.plot(x[best], y[best], label=NAMES[kind], lw=1 + 2 * (kind == "attach"), **style)
            axes.plot(x[~best], y[~best], ls="", alpha=0.5, **style)
    axes.axhline(scale * runs["ddp"]["score"], color="gray", ls=":", lw=1)
    axes.set(xscale="log", xlabel="MB sent by each worker in the whole run")
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.set_ylabel("Held-out loss" if task == "language" else "Test accuracy, %")
    axes.grid(alpha=0.25)


def _convergence(losses: Axes, scores: Axes, task: str) -> None:
    runs = runs_of(task)
    for method in PAPER_METHODS:
        run = runs[method][0]
        steps, accuracy = np.transpose(run["scores"])
        ends = np.linspace(0, steps[-1], len(run["losses"]) + 1)[1:]
        losses.plot(ends, run["losses"], label=label(method))
        scores.plot(steps, 100 * accuracy, marker=".")
    losses.set(title=setting(task), ylabel="Training loss", yscale="log")
    scores.set(xlabel="Step", ylabel="Test accuracy, %")


def _save(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=110, metadata={"Software": None})


def draw(folder: Path) -> None:
    figure = Figure((8, 4), layout="constrained")
    _frontier(figure.subplots(), "short")
    figure.axes[0].set_title("ResNet-8 on CIFAR-10: 4 workers, 1,200 steps")
    figure.legend(loc="outside right center", frameon=False)
    _save(figure, folder / "accuracy.png")

    figure = Figure((10, 3.6), layout="constrained")
    for axes, task in zip(figure.subplots(1, 2), ("skewed", "language"), strict=True):
        _frontier(axes, task)
        axes.set_title(task.capitalize())
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    _save(figure, folder / "accuracy-others.png")

    figure = Figure((13, 5.5), layout="constrained")
    for column, task in zip(figure.subplots(2, len(PAPER), sharex="col").T, PAPER, strict=True):
        _convergence(*column, task)
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
    _save(figure, folder / "paper.png")

    figure = Figure((7, 3), layout="constrained")
    axes, z = figure.subplots(), np.linspace(-5.9, 5.9, 60)
    for name, row in records.latest("gradients", "layer").items():
        axes.plot(z, row["density"], label=name)
    axes.plot(z, norm.pdf(z), "k--", label="normal")
    axes.set(yscale="log", ylim=(1e-4, 6), xlabel="Gradient, in σ", ylabel="Density")
    figure.legend(loc="outside right center", frameon=False)
    _save(figure, folder / "gradients.png")
