"""The op graph, and what each op depends on."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from operator import or_
from types import MappingProxyType
from typing import Any

from thinwire.errors import InputError
from thinwire.schedule.checks import amount


@dataclass(frozen=True)
class Op:
    """`seconds` of compute that can start once the transfers and ops in `needs` have ended."""

    name: Hashable
    seconds: float
    needs: Sequence[Hashable] = ()

    def __post_init__(self) -> None:
        if isinstance(self.needs, str) or not isinstance(self.needs, Iterable):
            raise InputError(f"op {self.name!r}: needs must be a list of names, not {self.needs!r}")
        object.__setattr__(self, "needs", tuple(self.needs))
        object.__setattr__(self, "seconds", amount(self.seconds, f"the time of op {self.name!r}"))


class Graph:
    """Transfers (name → seconds on the link) and the ops that wait for them.

    Ops may be listed in any order. A cycle, an unknown name or a name used twice raises
    `InputError`. `masks[i]` is dep(ops[i]) as a bit set, in which bit r is the r-th transfer.
    """

    def __init__(self, transfers: Mapping[Any, float], ops: Sequence[Op]) -> None:
        self.transfers: Mapping[Hashable, float] = MappingProxyType(
            {name: amount(t, f"the time of transfer {name!r}") for name, t in transfers.items()}
        )
        self.ops = tuple(ops)
        self._ops_by_name: dict[Hashable, Op] = {}
        for op in self.ops:
            if op.name in self._ops_by_name or op.name in self.transfers:
                raise InputError(f"the name {op.name!r} is used twice")
            self._ops_by_name[op.name] = op
        self._needs_first = self._depth_first()
        self.masks = self.fold({name: 1 << r for r, name in enumerate(self.transfers)}, or_, 0)

    def __repr__(self) -> str:
        return f"Graph({dict(self.transfers)!r}, {list(self.ops)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, (dict(self.transfers), self.ops)

    def dependencies(self) -> dict[Hashable, frozenset[Hashable]]:
        """dep(op) for each op's name: the transfers that it needs, directly or not."""
        names = list(self.transfers)
        return {
            op.name: frozenset(names[r] for r in members(mask))
            for op, mask in zip(self.ops, self.masks, strict=True)
        }

    def fold[T](self, values: Mapping[Hashable, T], join: Callable[[T, T], T], empty: T) -> list[T]:
        """Join the transfers' `values` over dep(op), for each op. Repeats must not alter a join."""
        known = dict(values)
        for op in self._needs_first:
            known[op.name] = reduce(join, map(known.__getitem__, op.needs), empty)
        return [known[op.name] for op in self.ops]

    def complete(self, indices: Iterable[int]) -> list[Any]:
        """The names of the transfers at `indices`, followed by those of all the others."""
        names = list(self.transfers)
        return [names[r] for r in dict.fromkeys([*indices, *range(len(names))])]

    def _depth_first(self) -> list[Op]:
        """List each op after all that it needs. The stack is ours, so depth has no limit."""
        finished: list[Op] = []
        seen = set(self.transfers)
        for root in self.ops:
            if root.name in seen:
                continue
            path = [(root, iter(root.needs))]
            on_path = {root.name}
            while path:
                op, needs = path[-1]
                for name in needs:
                    if name in seen:
                        continue
                    if name in on_path:
                        raise InputError(f"ops form a cycle, in which {op.name!r} needs {name!r}")
                    if name not in self._ops_by_name:
                        raise InputError(f"op {op.name!r} needs the unknown name {name!r}")
                    needed = self._ops_by_name[name]
                    path.append((needed, iter(needed.needs)))
                    on_path.add(name)
                    break
                else:
                    path.pop()
                    on_path.remove(op.name)
                    seen.add(op.name)
                    finished.append(op)
        return finished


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


def members(mask: int) -> Iterator[int]:
    """The indices in a bit set, ascending."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def least_cost(masks: Sequence[int], costs: Sequence[float]) -> dict[int, float]:
    """For each index in any bit set, the least cost of a set that holds it. Cheapest first."""
    least: dict[int, float] = {}
    seen = 0
    for i in sorted(range(len(masks)), key=costs.__getitem__):
        for r in members(masks[i] & ~seen):
            least[r] = costs[i]
        seen |= masks[i]
    return least
