"""The tables of the results page. Each function gives a header, and then the rows."""

from collections.abc import Iterator
from statistics import mean, median

import race
import records
from records import MODELS, PAPER, PAPER_METHODS, family, label, latest, runs_of, setting

Table = Iterator[list]


def _score(runs: list[dict]) -> str:
    if not runs:
        return ""
    if runs[0]["task"] == "language":
        return f"{mean(run['score'] for run in runs):.3f}"
    each = ", ".join(f"{100 * run['score']:.1f}" for run in runs)
    return f"{100 * mean(run['score'] for run in runs):.1f} ({each})" if runs[1:] else each


def _megabytes(runs: list[dict]) -> str:
    if not runs:
        return ""
    size = mean(run["sent"] for run in runs) / 1e6
    return f"{size:,.{0 if size >= 100 else 1 if size >= 2 else 2}f}"


def _side_by_side(columns: dict[str, str]) -> Table:
    found = [runs_of(task) for task in columns]
    yield ["Method", *(cell for title in columns.values() for cell in (title, "MB"))]
    for method in sorted({method for runs in found for method in runs}, key=records.order):
        mine = [runs.get(method, []) for runs in found]
        yield [label(method), *(cell for runs in mine for cell in (_score(runs), _megabytes(runs)))]


def long() -> Table:
    return _side_by_side({"long": "SGD, %", "long-adamw": "AdamW, %"})


def short() -> Table:
    return _side_by_side({"short": "Short, %", "skewed": "Skewed, %", "language": "Language, loss"})


def sixteen() -> Table:
    return _side_by_side({"sixteen": "Accuracy, %"})


def savings() -> Table:
    """Our cheapest run that scores as well as a peer's run, for the peer's best and its closest."""
    tasks = {"short": 1, "skewed": 1, "language": -1}
    yield ["Peer", "Short", "Skewed", "Language"]
    for peer in records.FAMILIES[1:]:
        row = [records.NAMES[peer]]
        for task, sign in tasks.items():
            runs = [each[0] for each in runs_of(task).values()]
            ours = [run for run in runs if family(run["method"]) == "attach"]
            factors = {}
            for run in (run for run in runs if family(run["method"]) == peer):
                sizes = [o["sent"] for o in ours if sign * o["score"] >= sign * run["score"]]
                factors[sign * run["score"]] = run["sent"] / min(sizes) if sizes else 0
            best = f"{factors[max(factors)]:,.1f}" if factors else ""
            row.append(best if len(factors) < 2 else f"{best} ({min(factors.values()):,.1f})")
        yield row


def paper() -> Table:
    yield [
        *("Setting", "Dense, %", "Paper's rule, %", "By count", "By bytes", "Paper reports"),
        *("`attach`, %", "By count", "By bytes"),
    ]
    for task, reported in PAPER.items():
        row, runs = [setting(task)], runs_of(task)
        for method in PAPER_METHODS:
            run = runs[method][0]
            row.append(f"{100 * mean(score for _, score in run['scores'][-3:]):.1f}")
            row += [f"{run[key]:,.1f}" for key in ("count_ratio", "ratio") if key in run]
        yield [*row[:5], reported, *row[5:]]


def gradients() -> Table:
    rows = latest("gradients", "layer").values()
    yield ["", *(row["layer"] for row in rows), "A normal"]
    yield ["Within σ", *(f"{row['within']:.0%}" for row in rows), "68%"]
    yield ["Kurtosis", *(f"{row['kurtosis']:,.0f}" for row in rows), 3]


def _place(cell: dict) -> list[str]:
    model, workers, link = cell["cell"].split(":")
    return [f"{MODELS[model]} × {workers}", link.replace("mbit", " Mbit/s")]


def _step(cell: dict, method: str) -> str:
    seconds = race.step_seconds(cell, method)
    bound = "≈ " * (seconds is not None and race.timed_as(cell, method) in cell["bounds"])
    return f"{bound}{1000 * seconds:,.0f}" if seconds else ""


def steps() -> Table:
    others = "ratio=300", "powersgd:1", "powersgd:4", "fp16", "ddp"
    yield [
        "Model × ranks",
        "Link",
        "Compute",
        "Default",
        "Its ratio",
        "÷ compute",
        *map(label, others),
    ]
    for cell in latest("speed", "cell").values():
        alone, ours = (cell["times"][name] for name in ("compute", "default"))
        spreads = (
            f"{1e3 * median(t):.0f} ({1e3 * min(t):.0f}–{1e3 * max(t):.0f})" for t in (alone, ours)
        )
        share = f"{median(ours) / median(alone):.2f}"
        yield [
            *_place(cell),
            *spreads,
            f"{cell['ratio']:g}{', late' * cell['late']}",
            share,
            *(_step(cell, m) for m in others),
        ]


def races() -> Table:
    yield [
        *("Model × ranks", "Link", "Default, s", "Quickest peer to near dense", "Its time, s"),
        *("Ours ÷ its", "Closest of all peers", "To", "Its step's traffic", "Ours ÷ its"),
    ]
    for cell in latest("speed", "cell").values():
        if heats := race.heats(cell, records.read("accuracy")):
            near = min((heat for heat in heats if heat.is_near_dense), key=lambda h: h.theirs)
            close = max(heats, key=lambda heat: heat.ours / heat.theirs)
            goal = f"{close.goal:.1%}" if close.goal < 1 else f"{close.goal:.2f}"
            yield [
                *(*_place(cell), f"{near.ours:,.0f}", label(near.peer), f"{near.theirs:,.0f}"),
                *(f"{near.ours / near.theirs:.2g}", label(close.peer), goal),
                *(f"{close.talking:.0%}", f"{close.ours / close.theirs:.2f}"),
            ]


def whole() -> Table:
    yield [
        "Predicted for 1,200 steps",
        "Steps 201 to 1,200, scaled",
        "The whole run",
        "Ratio",
        "Accuracy",
    ]
    for name, run in latest("whole", "cell").items():
        predicted = 1200 * median(latest("speed", "cell")[name]["times"]["default"])
        times = predicted, 1.2 * (run["steps"] - run["early"]), run["whole"]
        yield [*(f"{t:.0f} s" for t in times), run["ratio"], f"{run['accuracy']:.1%}"]


def shapes() -> Table:
    rows = latest("shapes", "shape", "way")
    ways = list(dict.fromkeys(way for _, way in rows))
    yield ["Model", *ways, "attach: start, s", "End, s"]
    for shape in dict.fromkeys(shape for shape, _ in rows):
        times = (1000 * rows[shape, way]["step"] for way in ways)
        ends = (f"{rows[shape, 'attach'][key]:.2f}" for key in ("start", "end"))
        yield [shape, *(f"{t:,.{int(t < 20)}f}" for t in times), *ends]


def headline() -> Table:
    runs, cells = runs_of("short"), latest("speed", "cell")
    yield ["Method", "Accuracy, %", "MB sent", "A step at 10 Mbit/s, ms", "At 1 Mbit/s"]
    for method in ("ddp", "powersgd:8", "sparseloco:2:0.1:1.0", "sparseloco:4:0.03:1.0", race.OURS):
        timed = "default" if method == race.OURS else method
        times = (_step(cells[f"resnet8:4:{link}"], timed) for link in ("10mbit", "1mbit"))
        name = "thinwire, ratio 1,000" if method == race.OURS else label(method)
        yield [name, _score(runs[method]), _megabytes(runs[method]), *times]
