"""The cheapest directed spanning tree, on a dense matrix.

NetworkX's takes no root and is far too slow to call a thousand times for one plan.
"""

import numpy as np


def cheapest_parents(cost: np.ndarray, root: int) -> list[int] | None:
    """Each node's parent in the tree from `root` with the least sum of cost[parent, child].

    The root is its own parent. None if a node cannot be reached at a finite cost. This is
    Chu-Liu/Edmonds: follow cheapest incoming edges, and shrink each cycle to one group.
    """
    n = len(cost)
    incoming = np.empty((2 * n, n))  # by group and sender, less what the group already pays
    incoming[:n] = cost.T
    np.fill_diagonal(incoming[:n], np.inf)
    chosen = [0] * (2 * n)  # the sender of each group's edge
    members = [[node] for node in range(n)]
    parts: list[list[int]] = [[] for _ in range(n)]
    group_of = list(range(n))
    rooted = {root}

    for start in range(n):
        trail: list[int] = []
        group = group_of[start]
        while group not in rooted:
            if group in trail:
                cycle = trail[trail.index(group) :]
                del trail[-len(cycle) :]
                group = len(members)
                members.append([node for part in cycle for node in members[part]])
                parts.append(cycle)
                np.minimum(incoming[cycle[0]], incoming[cycle[1]], out=incoming[group])
                for part in cycle[2:]:
                    np.minimum(incoming[group], incoming[part], out=incoming[group])
                incoming[group].put(members[group], np.inf)
                for node in members[group]:
                    group_of[node] = group
            row = incoming[group]
            chosen[group] = sender = int(row.argmin())
            if (price := row.item(sender)) == np.inf:
                return None
            row -= price
            trail.append(group)
            group = group_of[sender]
        rooted.update(trail)

    # An edge into a group replaces the edge of the part that it reaches most cheaply.
    for group in range(len(members) - 1, n - 1, -1):
        sender = chosen[group]
        chosen[min(parts[group], key=lambda part: incoming.item(part, sender))] = sender
    chosen[root] = root
    return chosen[:n]
