"""Every error that thinwire raises on purpose."""


class ThinwireError(Exception):
    """The base of all thinwire errors."""


class InputError(ThinwireError, ValueError):
    """An option, a file or a saved state cannot be used. The message names the cause."""


class FrameError(ThinwireError):
    """Received bytes are not a valid message."""


class PeerLost(ThinwireError):
    """Another rank died, left or fell silent. `rank` says which."""

    def __init__(self, rank: int, message: str = "") -> None:
        super().__init__(rank, message)
        self.rank = rank

    def __str__(self) -> str:
        return self.args[1] or f"rank {self.rank} is lost"
