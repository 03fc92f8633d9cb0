"""Run any command on a network of kernel-shaped links, on one Linux machine, without root.

`layout` turns a topology into numbered queues and routes. `run` starts `hub` in a user namespace,
where it has `kernel` build them, and `delay` hold back and drop packets.
"""

from thinwire.lab.emulator.layout import switched
from thinwire.lab.emulator.run import emulate, unavailable

__all__ = ["emulate", "switched", "unavailable"]
