"""Train one PyTorch model on many devices over slow links.

sync = thinwire.attach(model, optimizer)
...  # The usual training loop.
sync.finish()
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from thinwire.errors import InputError, PeerLost, ThinwireError

if TYPE_CHECKING:
    from thinwire.compress.rules import EntropyRule, PaperRule, TopKRule
    from thinwire.route.topology import Topology
    from thinwire.sync.attach import attach
    from thinwire.sync.base import Sync
    from thinwire.sync.checkpoint import load_checkpoint, save_checkpoint
    from thinwire.sync.register import register

__all__ = [
    "EntropyRule",
    "InputError",
    "PaperRule",
    "PeerLost",
    "Sync",
    "ThinwireError",
    "TopKRule",
    "Topology",
    "attach",
    "load_checkpoint",
    "register",
    "save_checkpoint",
]

# PyTorch takes seconds to import, and `thinwire --help` or `thinwire plan` has no use for it.
_HOMES = {
    **dict.fromkeys(["EntropyRule", "PaperRule", "TopKRule"], "compress.rules"),
    **dict.fromkeys(["load_checkpoint", "save_checkpoint"], "sync.checkpoint"),
    "Topology": "route.topology",
    "attach": "sync.attach",
    "Sync": "sync.base",
    "register": "sync.register",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'thinwire' has no attribute {name!r}")
    return getattr(import_module(f"thinwire.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
