"""Random graphs, and slow, plain arithmetic that shares nothing with the library's."""

import itertools
import random

from thinwire.schedule import Graph, Op


def random_graph(seed, *, size=None, single=False):
    """Half the graphs have small whole times, which bring ties and zeros."""
    rng = random.Random(seed)
    n = size or rng.randint(2, 7)

    def draw():
        return rng.randint(0, 6) if seed % 2 else rng.uniform(0.1, 10)

    ops = []
    for i in range(rng.randint(n // 2 + 1, n + 2)):
        needs = rng.sample(range(n), 1 if single else rng.randint(0, min(n, 3)))
        if ops and not single and rng.random() < 0.4:
            needs.append(rng.choice(ops).name)
        ops.append(Op(f"op{i}", draw(), needs))
    rng.shuffle(ops)
    # A transfer that nothing needs can mask a bad order, so only one graph in five keeps them.
    kept = [r for r in range(n) if seed % 5 == 0 or any(r in op.needs for op in ops)]
    return Graph({r: draw() for r in kept}, ops)


def pairs(*jobs):
    """Transfer i, counted from 1, takes M and feeds one op that takes P."""
    numbered = list(enumerate(jobs, start=1))
    return Graph({i: M for i, (M, _) in numbered}, [Op(f"op{i}", P, [i]) for i, (_, P) in numbered])


def dependencies(graph):
    needs = {op.name: op.needs for op in graph.ops}

    def reach(name):
        return set().union(*map(reach, needs[name])) if name in needs else {name}

    return {name: reach(name) for name in needs}


def simulate(graph, order):
    """Run the ops one by one, each time the one that can start first."""
    ended, link = {}, 0
    for name in order:
        ended[name] = link = link + graph.transfers[name]
    clock, left = 0, list(graph.ops)
    while left:
        starts = {
            op: max([clock, *(ended[name] for name in op.needs)])
            for op in left
            if all(name in ended for name in op.needs)
        }
        op = min(starts, key=starts.get)
        ended[op.name] = clock = starts[op] + op.seconds
        left.remove(op)
    return max(clock, link)


def brute_force(graph):
    """The least makespan over every permutation."""
    dep = dependencies(graph)
    released = {
        frozenset(sent): sum(op.seconds for op in graph.ops if dep[op.name] <= set(sent))
        for count in range(len(graph.transfers) + 1)
        for sent in itertools.combinations(graph.transfers, count)
    }

    def best(sent, link, clock):
        ends = []
        for name in graph.transfers.keys() - sent:
            more, arrival = sent | {name}, link + graph.transfers[name]
            ends.append(best(more, arrival, max(clock, arrival) + released[more] - released[sent]))
        return min(ends, default=clock)

    return best(frozenset(), 0, released[frozenset()])
