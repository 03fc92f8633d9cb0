"""Topologies, their files, and the planner that chooses a round's routes. Pure functions."""
