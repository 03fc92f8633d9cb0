"""How long an order takes, and how that compares with the bounds."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from thinwire.errors import InputError
from thinwire.schedule.checks import amount
from thinwire.schedule.graph import Graph


@dataclass(frozen=True)
class Efficiency:
    """A makespan `m` between its bounds. `U`, `m` and both Ls are in seconds.

    - `U`: the sum of all times, which is the makespan with no overlap.
    - `L`: the busiest resource's total (TicTac). `paper_L`: the longest single transfer or op.
    - E = (U - m) / (U - L): the share of the possible saving that was made; 1 if U = L.
    - S = (U - L) / L: the most that overlap can add to the speed; 0 if L = 0.

    E is not clamped: a measured m can lie outside [L, U].
    """

    U: float
    m: float
    L: float
    E: float
    S: float
    paper_L: float
    paper_E: float
    paper_S: float


def efficiency(transfers: Sequence[float], ops: Sequence[float], makespan: float) -> Efficiency:
    """U, L, E and S from the seconds of each transfer, of each op and of the whole step."""
    link = [amount(seconds, "a transfer's time") for seconds in transfers]
    work = [amount(seconds, "an op's time") for seconds in ops]
    m = amount(makespan, "the makespan")
    totals = sum(link, 0.0), sum(work, 0.0)
    U = sum(totals)

    def against(L: float) -> tuple[float, float, float]:
        return L, (U - m) / (U - L) if U > L else 1.0, (U - L) / L if L > 0 else 0.0

    return Efficiency(U, m, *against(max(totals)), *against(max(link + work, default=0.0)))


def makespan(graph: Graph, order: Sequence[Hashable]) -> float:
    """The seconds until every transfer and op has ended, on one link and one processor.

    Transfers follow one another in `order`, which names each of them once. The processor never
    idles while an op is ready; which ready op it takes does not change the result.
    """
    if len(order) != len(graph.transfers) or set(order) != graph.transfers.keys():
        raise InputError("the order must name each of the graph's transfers exactly once")
    arrivals = list(accumulate(graph.transfers[name] for name in order))
    ready = graph.fold(dict(zip(order, arrivals, strict=True)), max, 0.0)
    clock = 0.0
    for start, seconds in sorted(zip(ready, (op.seconds for op in graph.ops), strict=True)):
        clock = max(clock, start) + seconds
    return max([clock, *arrivals[-1:]])
