"""How a step's time compares with its bounds."""

from collections.abc import Sequence
from dataclasses import dataclass

from thinwire.schedule.checks import amount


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
