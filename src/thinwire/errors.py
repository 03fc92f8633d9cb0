"""Every error that thinwire raises on purpose."""

lazy from importlib.util import find_spec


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


class MissingExtra(ThinwireError, ModuleNotFoundError):
    """A library is not installed. The message names the extra that installs it."""


def require_extra(extra: str, *modules: str) -> None:
    """Raise `MissingExtra` unless these top-level modules can be found. It imports none of them."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise MissingExtra(
            f"this needs {' and '.join(missing)}, from the extra named {extra}: "
            f'run pip install ".[{extra}]" in thinwire\'s folder',
            name=missing[0],
        )
