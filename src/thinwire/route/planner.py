"""The default planner: from a topology and a message size to the routes of a round."""

from thinwire.errors import InputError
from thinwire.route.bounds import merge_bound, multicast_bound
from thinwire.route.cost import LARGEST_PIECE
from thinwire.route.fabric import Fabric
from thinwire.route.merge import plan_merge
from thinwire.route.multicast import plan_multicast
from thinwire.route.plan import MANY_WORKERS, PATTERNS, Plan, Tree
from thinwire.route.topology import Topology

# A merge codes each value again, so it needs more bytes than a multicast for the same accuracy.
# With those bytes, it should still win clearly.
MERGE_BYTES, _CLEARLY = 2.0, 1.5
LARGEST_MESSAGE = 10**15


def make_plan(
    topology: Topology, message_bytes: int, pattern: str = "auto", merge_bytes: float = MERGE_BYTES
) -> Plan:
    """Plan a round in which each worker's encoded message has `message_bytes`.

    `pattern` is "multicast", "merge" or "auto", which merges wherever there is a server or
    there are over 256 workers, and elsewhere takes a merge to need `merge_bytes` times the bytes.
    The same arguments give the same plan.
    """
    if pattern not in ("auto", *PATTERNS):
        raise InputError(f"pattern must be auto, multicast or merge, not {pattern!r}")
    if not 1 <= message_bytes <= LARGEST_MESSAGE:
        raise InputError(f"a message must have from 1 to 10^15 bytes, not {message_bytes}")
    fabric = Fabric(topology)
    if fabric.workers == 1:
        alone = (Tree(fabric.names[0], 1.0, ()),)
        return Plan("multicast" if pattern == "auto" else pattern, alone, 0.0, 0.0, LARGEST_PIECE)
    if pattern == "multicast":
        return plan_multicast(fabric, message_bytes, multicast_bound(fabric))

    merged = plan_merge(fabric, message_bytes, merge_bound(fabric))
    if pattern == "merge" or fabric.servers or fabric.workers > MANY_WORKERS:
        return merged
    to_beat, bound = _CLEARLY * merge_bytes * merged.seconds, multicast_bound(fabric)
    if bound * message_bytes > to_beat:
        return merged
    multicast = plan_multicast(fabric, message_bytes, bound)
    return multicast if multicast.seconds <= to_beat else merged
