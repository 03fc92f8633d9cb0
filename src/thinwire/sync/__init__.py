"""Rounds: the exchange, the hooks that drive it, and the state that it keeps."""
