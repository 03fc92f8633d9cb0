"""The public home of the paper's Algorithm 3. Training never loads it."""

lazy from thinwire.paper.staged import Item, StagedRoutes, staged_routes

__all__ = ["Item", "StagedRoutes", "staged_routes"]
