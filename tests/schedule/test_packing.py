import itertools
import math
import random

import pytest

from thinwire.errors import InputError
from thinwire.schedule import pack


def finish(ends, sizes, compute, rate, overhead):
    link = clock = 0
    for start, end in itertools.pairwise([0, *ends]):
        link += sum(sizes[start:end]) / rate
        clock = max(clock, link) + sum(compute[start:end])
    return clock + len(ends) * overhead


def test_against_brute_force():
    counts = set()
    for seed in range(300):
        rng = random.Random(seed)
        n = rng.randint(1, 8)
        draw = rng.randint if seed % 2 else rng.uniform
        sizes, compute = ([draw(0, 4) for _ in range(n)] for _ in range(2))
        case = sizes, compute, rng.choice([0.3, 1, 1, 3]), rng.choice([0, 0.03, 0.3, 3])
        best = {
            k: min(finish([*cuts, n], *case) for cuts in itertools.combinations(range(1, n), k - 1))
            for k in range(1, n + 1)
        }
        ends = pack(*case)
        assert ends == sorted(set(ends)) and ends[0] > 0 and ends[-1] == n
        assert len(ends) == min(k for k in best if best[k] <= 1.01 * min(best.values())), seed
        assert finish(ends, *case) == pytest.approx(best[len(ends)]), seed
        counts.add(len(ends))
    assert counts >= {1, 2, 3, 4, 5}


def test_a_small_model_is_one_group():
    assert pack([100] * 6, [1e-4] * 6, rate=1e6, overhead=1e-3) == [6]


@pytest.mark.parametrize("rate", [1e9, math.inf])
def test_a_fast_link_gets_one_group_even_with_no_overhead(rate):
    assert pack([1000] * 50, [0.01] * 50, rate, overhead=0) == [50]


def test_many_blocks_make_at_most_32_groups_and_hide_most_of_the_link():
    case = [1000] * 2000, [0.001] * 2000, 1e6, 0
    ends = pack(*case)
    assert len(ends) <= 32
    assert finish(ends, *case) <= 1.01 * (2 + 63 * 0.001)


def test_no_blocks_make_no_groups():
    assert pack([], [], 1, 1) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 1], [1], 1, 0), "2 sizes but 1"),
        (([1], [1], 0, 0), "rate"),
        (([1], [1], math.nan, 0), "rate"),
        (([1], [1], 1, -1), "overhead"),
        (([-1], [1], 1, 0), "size"),
        (([1], [math.inf], 1, 0), "compute"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(InputError, match=message):
        pack(*arguments)
