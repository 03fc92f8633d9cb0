"""Train one PyTorch model on many devices over slow links.

sync = thinwire.attach(model, optimizer)
...  # The usual training loop.
sync.finish()
"""

from thinwire.errors import InputError, PeerLost, ThinwireError

# PyTorch takes seconds to import, and `thinwire --help` or `thinwire plan` has no use for it.
lazy from thinwire.compress.rules import EntropyRule, PaperRule, TopKRule
lazy from thinwire.route.topology import Topology
lazy from thinwire.sync.attach import attach
lazy from thinwire.sync.base import Sync
lazy from thinwire.sync.checkpoint import load_checkpoint, save_checkpoint
lazy from thinwire.sync.register import register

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
