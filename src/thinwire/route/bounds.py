"""Times that no plan can beat, in seconds for each byte of the message.

They count payload against capacity, and leave out headers and latency.
"""

from functools import cache

import numpy as np
lazy from scipy.sparse import csr_array
lazy from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from thinwire.route.fabric import Fabric

_FEW_NODES = 12  # up to here, trying every set is quicker than importing SciPy
_FLOW_UNITS = 1 << 29  # SciPy's max-flow takes 32-bit integers


def multicast_bound(fabric: Fabric) -> float:
    """The cut bound, or what a limit forces if that is more.

    The cut bound is the largest, over sets S of nodes that leave a worker out, of the workers in
    S ÷ the capacity of the links that leave S.
    """
    n = fabric.workers
    if n == 1:
        return 0.0
    capacity = _link_capacity(fabric)
    known = _shared_bound(fabric, received=n - 1, transfers=n * (n - 1))
    return _cut_bound(capacity, np.arange(len(capacity)) < n, n, known)


def merge_bound(fabric: Fabric) -> float:
    """One message must cross each cut between workers, each way, and 2(N - 1) must be sent."""
    n = fabric.workers
    if n == 1:
        return 0.0
    capacity = _link_capacity(fabric)
    bound = _shared_bound(fabric, received=1, transfers=2 * (n - 1))
    for direction in [capacity] if (capacity == capacity.T).all() else [capacity, capacity.T]:
        bound = _cut_bound(direction, np.arange(len(capacity)) == 0, n, bound)
    return bound


def _link_capacity(fabric: Fabric) -> np.ndarray:
    """Bytes a second between all nodes, switches included, with the workers first."""
    topology = fabric.topology
    index = {name: i for i, name in enumerate(topology.hosts + topology.named("switch"))}
    capacity = np.zeros((len(index), len(index)))
    for link in topology.links:
        capacity[index[link.source], index[link.target]] = link.rate / 8
    return capacity


def _shared_bound(fabric: Fabric, received: int, transfers: int) -> float:
    """Each worker sends one message and takes in `received`; all hosts send `transfers`."""
    bound = 0.0
    sides = (
        (fabric.uses, fabric.joined, 1),
        (fabric.uses.swapaxes(0, 1), fabric.joined.T, received),
    )
    for uses, joined, messages in sides:
        forced = np.zeros(len(fabric.capacity))
        total = 0.0
        for host in range(fabric.size):
            hops = uses[host][joined[host]]
            common = [r for r in set(hops[0].tolist()) if (hops == r).any(axis=1).all()]
            reach = min([fabric.capacity[hops].min(axis=1).sum(), *fabric.capacity[common]])
            total += reach
            if host < fabric.workers:
                forced[common] += messages
                bound = max(bound, messages / reach)
        bound = max(bound, transfers / total, (forced / fabric.capacity).max())
    crossings = np.bincount(fabric.uses[fabric.joined].ravel(), minlength=len(fabric.capacity))
    for limit in np.flatnonzero(crossings[1:] >= fabric.joined.sum()) + 1:
        if (fabric.uses[fabric.joined] == limit).any(axis=1).all():
            bound = max(bound, transfers / fabric.capacity[limit])
    return float(bound)


def _cut_bound(capacity: np.ndarray, sends: np.ndarray, workers: int, bound: float) -> float:
    """The largest senders(S) ÷ capacity(S) over sets that leave a worker out, if over `bound`.

    A set beats `bound` just when some worker cannot get a flow of 1 / bound from every sender,
    and then the least cut is such a set.
    """
    if len(capacity) <= _FEW_NODES:
        sets = (np.arange(1 << len(capacity))[:, None] >> np.arange(len(capacity))) & 1
        sets = sets[(sets @ sends > 0) & ~sets[:, :workers].all(axis=1)]
        return float(
            (sets @ sends / ((sets @ capacity) * (1 - sets)).sum(axis=1)).max(initial=bound)
        )

    links = cache(lambda: csr_array(capacity))  # Many networks never need SciPy.
    # Once a worker has been the sink, only sets that hold it are left to try.
    settled = np.zeros(len(capacity), bool)
    from_settled = np.zeros(len(capacity))
    for sink in range(workers):
        while True:
            need = sends.sum() / bound
            supply = np.where(settled, need, sends / bound)
            in_two_hops = np.minimum(supply + from_settled * ~settled, capacity[:, sink]).sum()
            if supply[sink] + in_two_hops >= need * (1 - 1e-9):
                break
            inside = _least_cut(links(), supply, need, sink)
            if not sends[inside].any():
                break
            found = sends[inside].sum() / capacity[inside][:, ~inside].sum()
            if found <= bound:
                break
            bound = float(found)
        settled[sink] = True
        from_settled += capacity[sink]
    return bound


def _least_cut(links: csr_array, supply: np.ndarray, need: float, sink: int) -> np.ndarray:
    """The nodes on the supply's side of the least cut; none, if a flow of `need` gets through."""
    # Node n feeds the supplies, and node n + 1 feeds it no more than is needed.
    n = len(supply)
    capacity = np.concatenate([links.data, supply, [need]])
    units = np.ceil(np.minimum(capacity / need, 1) * _FLOW_UNITS).astype(np.int32)
    ends = np.concatenate([links.indices, np.arange(n + 1, dtype=np.int32)])
    starts = np.concatenate([links.indptr, links.nnz + np.array([n, n + 1], np.int32)])
    graph = csr_array((units, ends, starts), (n + 2, n + 2))
    result = maximum_flow(graph, n + 1, sink)
    inside = np.zeros(n + 2, bool)
    if result.flow_value < _FLOW_UNITS:
        spare = graph - result.flow
        spare.eliminate_zeros()
        inside[breadth_first_order(spare, n + 1, return_predecessors=False)] = True
    return inside[:n]
