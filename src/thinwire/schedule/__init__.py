"""Transfers on one link that feeds one processor: how to group and order them. Pure functions."""

from thinwire.schedule.metrics import Efficiency, efficiency
from thinwire.schedule.packing import pack

# Algorithm 2 is for graphs that users build. Training never loads it.
lazy from thinwire.paper.graph import Graph, Op, makespan
lazy from thinwire.paper.ordering import order
lazy from thinwire.paper.tictac import Properties, paper_order, properties, timing_free_order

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
