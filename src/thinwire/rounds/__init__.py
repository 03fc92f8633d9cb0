"""A round among members: its config, notes, exchange and merge, and a run's start and finish."""
