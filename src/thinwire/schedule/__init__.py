"""Algorithm 2: the order of transfers on one link that feeds one processor. Pure functions."""

from thinwire.schedule.graph import Graph, Op
from thinwire.schedule.metrics import Efficiency, efficiency, makespan
from thinwire.schedule.ordering import order
from thinwire.schedule.packing import pack
from thinwire.schedule.tictac import Properties, paper_order, properties, timing_free_order

__all__ = [
    "Efficiency",
    "Graph",
    "Op",
    "Properties",
    "efficiency",
    "makespan",
    "order",
    "pack",
    "paper_order",
    "properties",
    "timing_free_order",
]
