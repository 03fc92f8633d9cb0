"""One table of properties for every back end, against the contract's own formulas."""

import io
import sys
from itertools import count, islice
from operator import call

import numpy as np
import pytest
import torch

from thinwire.compress.entries import Blocks, Entries, starts_of
from thinwire.compress.residual import DITHER, HostResidual
from thinwire.weights import backends
from thinwire.weights.backends.fused import FusedPasses
from thinwire.weights.backends.paged import TorchPasses
from thinwire.weights.backends.passes import TINY

SHAPES = [(4, 31, 5, 5), (), (0,), (33,), (2, 3, 4, 5), (50, 50)]
SIZES = [int(np.prod(shape)) for shape in SHAPES]
BLOCKS = Blocks.whole(SIZES)
RANGES = Blocks(np.array([0, 1, 5, 4]), np.array([7, 0, 100, 0]), np.array([3090, 1, 2222, 61]))
ALPHA = np.float32([0.25, 0.5, 1, 1, 0, 0.125])
COEFFICIENTS = np.float32(
    [[1, 0, 0, 2.7], [1, 0, 0, 0], [1, 0, 0, 0], [2.1, 0.01, 0, 1], [1, 0, 0, 3], [1, 0, 1, 0]]
)
every_type = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str
)


def make(writes):
    for write in writes:
        write()


def flat(tensors):
    return torch.cat([t.cpu().reshape(-1) for t in tensors])


def state(passes, weights):
    return [flat(part) for part in (weights, passes.x, passes.e, passes.lead)]


def assert_same(ours, expected):
    for name, a, b in zip(("w", "x", "e", "lead"), ours, expected, strict=False):
        assert a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8)), name


def zeros(dtype=torch.float32):
    """Two of them are channels-last."""
    weights = [torch.zeros(shape, dtype=dtype) for shape in SHAPES]
    return [w.contiguous(memory_format=torch.channels_last) if w.dim() == 4 else w for w in weights]


def fill(tensors, values):
    for tensor, part in zip(tensors, values.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))


def started(backend, weights):
    """Passes in the middle of a run."""
    (passes, weights), random = backend(weights), torch.Generator().manual_seed(0)
    passes.alpha[:] = ALPHA
    for part, scale in ((passes.x, 1), (passes.e, 0.1), (passes.lead, 0.01)):
        fill(part, scale * torch.randn(BLOCKS.size, generator=random, dtype=part[0].dtype))
    passes.show(range(len(weights)))
    return passes, weights


def by_element(column):
    return torch.from_numpy(np.repeat(column, SIZES))


def view(x, e, dtype):
    return (x + by_element(ALPHA) * e).to(dtype)


def some_entries(seed, scale=1.0):
    """Two runs in each tensor, as the paper's rule makes."""
    rng = np.random.default_rng(seed)
    draws = [rng.integers(0, 5, size) for size in SIZES]
    runs = [np.flatnonzero(draw == run) for draw in draws for run in (0, 1)]
    index = np.concatenate(runs).astype(np.int32)
    value = (scale * rng.normal(size=len(index))).astype(np.float32)
    return Entries(np.repeat(BLOCKS.tensor, 2), starts_of([*map(len, runs)]), index, value)


def places(update):
    if isinstance(update, Entries):
        return update.positions(starts_of(SIZES)), torch.from_numpy(update.value)
    ends = zip(starts_of(SIZES)[RANGES.tensor], RANGES.lo, RANGES.hi, strict=True)
    return np.concatenate([at + np.arange(lo, hi) for at, lo, hi in ends]), torch.from_numpy(update)


def some_updates(scale=1.0, dtype=np.float32):
    dense = (scale * np.random.default_rng(0).normal(size=RANGES.size)).astype(dtype)
    sparse = [(some_entries(seed, scale), share) for seed, share in enumerate((0.3, 0.6, -1.0))]
    return [*sparse[:2], (dense, 0.1), sparse[2]]


def check_accumulate(passes, weights):
    for step in range(2):
        w, x, e, lead = state(passes, weights)
        before = view(x, e, w.dtype)
        assert torch.equal(w, before) and not passes.edited().any()
        fill(weights, w + 0.1 * torch.randn(len(w), generator=torch.Generator().manual_seed(step)))
        assert passes.edited().tolist() == [size > 0 for size in SIZES]
        gain, pull, keep, ahead = map(by_element, COEFFICIENTS.T)
        u = gain * (flat(weights).to(x) - before.to(x)) + pull * before.to(x)
        new = (keep * lead.to(x) + ahead * u).float()
        new = (new.view(torch.int32) & -0x10000).view(torch.float32).bfloat16()
        e = e + (u + (new.to(x) - lead.to(x)))
        assert not passes.accumulate(COEFFICIENTS).any()
        assert_same(state(passes, weights), [view(x, e, w.dtype), x, e, new])
        assert passes.persistence == pytest.approx(float((u.double() * lead).sum()), abs=1e-4)
        moments = [[part.sum(), part.square().sum()] for part in e.double().split(SIZES)]
        np.testing.assert_allclose(passes.residual.moments, moments, 1e-5, 1e-4)


def check_add_and_drain(passes, weights):
    w, x, e, lead = state(passes, weights)
    updates = some_updates(dtype=passes.dense_dtype(RANGES))
    for shared, target in ((True, x), (False, e)):
        for update, scale in updates:
            at, values = places(update)
            target[at] += values.to(x) * scale
        make(passes.add(updates, RANGES, shared))
        assert_same(state(passes, weights), [view(x, e, w.dtype), x, e, lead])
    out = np.empty(RANGES.size, passes.dense_dtype(RANGES))
    make(passes.drain(RANGES, out))
    at, values = places(out)
    assert torch.equal(values, e[at])
    e[at] = 0
    assert_same(state(passes, weights), [view(x, e, w.dtype), x, e, lead])


@every_type
@pytest.mark.parametrize("check", [check_accumulate, check_add_and_drain])
def test_the_passes_give_the_bits_of_their_formulas(backend, check, dtype):
    check(*started(backend, zeros(dtype)))


@pytest.mark.parametrize("page", [16, 1000, None])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_the_torch_passes_take_any_strides_and_float64(dtype, page):
    weights = [torch.zeros(*shape[::-1], 2, dtype=dtype)[..., 0] for shape in SHAPES]
    weights = [w.permute(tuple(range(w.dim()))[::-1]) for w in weights]
    passes, _ = started(lambda weights: (TorchPasses(weights, page), weights), weights)
    assert passes.x[0].dtype == torch.promote_types(dtype, torch.float32)
    check_accumulate(passes, weights)
    check_add_and_drain(passes, weights)


@every_type
def test_what_a_user_wrote_survives_where_nothing_lands(backend, dtype):
    passes, weights = started(backend, zeros(dtype))
    written = 1e-3 * torch.randn(BLOCKS.size, generator=torch.Generator().manual_seed(1)).to(dtype)
    fill(weights, written)
    before, entries = view(flat(passes.x), flat(passes.e), dtype).float(), some_entries(0)
    make(passes.add([(entries, 1), (np.zeros(BLOCKS.size, np.float32), 1)], BLOCKS, shared=True))
    after, at = view(flat(passes.x), flat(passes.e), dtype).float(), places(entries)[0]
    written[at] = torch.where(after == before, written, after + (written - before)).to(dtype)[at]
    assert_same([flat(weights)], [written])
    passes.show([3, 5])
    assert passes.edited().tolist() == [True, True, False, False, True, False]


def test_gathering_gives_what_the_host_would(backend):
    (passes, weights), host = started(backend, zeros()), HostResidual(SIZES)
    residual, rng = passes.residual, np.random.default_rng(0)
    questions = [
        (0.2, 9999, DITHER),
        (0.21, 9999, DITHER),
        (0.2, 9999, 0),
        (0.1, 9, 0),
        (0, 9999, 0),
    ]
    for step in range(3):
        fill(weights, flat(weights) + 0.01)
        passes.accumulate(COEFFICIENTS)
        if step == 1:
            make(passes.add([(some_entries(0), 1)], BLOCKS, shared=False))
        if step == 2:
            passes.e[3].fill_(0.2)
            residual.measure([3])
            assert residual.moments[3] == pytest.approx([6.6, 1.32])
        host.values[:] = flat(passes.e).numpy()
        for floor, limit, dither in (*questions, questions[0]):
            floors = floor + np.array([0, 0, 0, 0, np.inf, 0.01])
            ours, theirs = (r.gather(floors, limit, dither) for r in (residual, host))
            assert (ours is None) == (theirs is None) == (limit == 9)
            np.testing.assert_equal(ours and vars(ours), theirs and vars(theirs))
    positions = np.append(rng.integers(BLOCKS.size, size=99), [3100, 3101])
    np.testing.assert_array_equal(residual.read(positions), host.read(positions))


@every_type
def test_a_change_that_is_not_finite_is_reported_and_dropped(backend, dtype):
    passes, weights = backend(zeros(dtype))
    weights[3][:3] = torch.tensor([torch.nan, torch.inf, 2.0])
    assert np.flatnonzero(passes.edited()).tolist() == [3]
    assert np.flatnonzero(passes.accumulate(np.float32([[1, 0, 0, 0]] * 6))).tolist() == [3]
    assert passes.e[3].tolist() == [0, 0, 2] + [0] * 30
    assert flat(weights).isfinite().all()


def test_checksums_agree_and_see_any_change(backend):
    passes, _ = started(backend, zeros())
    sums = [started(lambda weights: (FusedPasses(weights), weights), zeros())[0].checksum()]
    assert passes.checksum() == sums[0]
    x = passes.x[0].view(-1)
    for change in (
        lambda: x[3099:].view(torch.int32).add_(1),
        lambda: x[:2].neg_(),
        lambda: x[:2].copy_(x[:2].flip(0)),
        lambda: x[::2048].copy_(x[::2048].flip(0)),
        lambda: passes.x[1].zero_(),
    ):
        change()
        sums.append(passes.checksum())
    assert len(set(sums)) == len(sums)


def test_x_is_the_same_whether_or_not_a_rank_flushes_subnormals(backend):
    def shared(backend, flush):
        passes, _ = backend(zeros())
        fill(passes.x, 2 * TINY * torch.randn(BLOCKS.size, generator=torch.manual_seed(0)))
        updates = some_updates(4 * TINY)
        # Its product lies just under TINY, and rounds up to it only if subnormals exist.
        updates.append((np.full(RANGES.size, 2 * TINY, np.float32), 0.5 - 2.0**-25))
        updates.append((np.full(RANGES.size, TINY / 2, np.float32), 8.0))
        torch.set_flush_denormal(flush)
        try:
            make(passes.add(updates, RANGES, shared=True))
            return flat(passes.x).numpy().tobytes(), passes.checksum()
        finally:
            torch.set_flush_denormal(False)

    numba = shared(lambda weights: (FusedPasses(weights), weights), False)
    assert shared(backend, False) == shared(backend, True) == numba


class Interrupted(BaseException):
    pass


def interrupt(work, line):
    """Whether `work` came to so many lines of the back ends' code, where it is then ended."""
    lines, previous = count(), sys.gettrace()

    def trace(frame, event, argument):
        path = frame.f_code.co_filename
        if not path.startswith(backends.__path__[0]) or path.endswith("kernels.py"):
            return None
        if event in ("line", "return") and next(lines) == line:
            raise Interrupted
        return trace

    sys.settrace(trace)
    try:
        work()
    except Interrupted:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("what", ["accumulate", "add", "drain"])
def test_work_that_an_exception_ends_can_be_taken_up_again(backend, what):
    passes, weights = started(backend, zeros())
    fill(weights, flat(weights) + (what == "accumulate"))
    start, out, made = state(passes, weights), np.zeros(RANGES.size, np.float32), []
    updates, holding = some_updates()[1:3], np.float32([[1, 0, 1, 0]] * 6)

    def work():
        if what == "accumulate":
            return passes.accumulate(holding)
        writes = passes.drain(RANGES, out) if what == "drain" else passes.add(updates, RANGES, True)
        return made.extend(map(call, islice(writes, len(made), None)))

    work()
    expected, sent = state(passes, weights), out.copy()
    for line in count(0, 151 if backend.name == "triton" else 1):
        for part, values in zip((weights, passes.x, passes.e, passes.lead), start, strict=True):
            fill(part, values)
        made.clear(), out.fill(0)
        if not interrupt(work, line):
            break
        work()
        assert_same(state(passes, weights), expected)
        assert (out == sent).all()
    assert line > 2


def test_a_write_that_is_python_code_is_safe_to_repeat(backend):
    results = []
    for repeat in (False, True):
        passes, weights = started(backend, zeros())
        for write in passes.add(some_updates(), RANGES, shared=True):
            write()
            if repeat and hasattr(write.func, "__func__"):
                write()
        results.append(state(passes, weights))
    assert_same(*results)


def test_a_tensor_that_has_moved_is_followed(backend):
    passes, weights = started(backend, zeros())
    old = [weights[0], weights[5]]
    for t in (0, 5):
        weights[t] = weights[t].clone()
        passes.rebind(t, weights[t])
    left = flat(old)
    check_accumulate(passes, weights)
    check_add_and_drain(passes, weights)
    assert torch.equal(flat(old), left)


def test_tensors_with_no_elements_are_no_special_case(backend):
    (passes, _), blocks = backend([torch.zeros(0), torch.zeros(3, 0)]), Blocks.whole([0, 0])
    assert not passes.edited().any() and not passes.accumulate(COEFFICIENTS[:2]).any()
    entries, dense = passes.residual.gather(np.ones(2), 9, DITHER), np.zeros(0, np.float32)
    make(passes.drain(blocks, dense))
    make(passes.add([(entries, 1), (dense, 1)], blocks, shared=True))
    passes.show([0, 1])
    assert entries.counts.tolist() == passes.checksums().tolist() == [0, 0]


def test_saving_one_tensors_state_saves_no_others(backend):
    passes, _ = backend(zeros())
    torch.save(
        [part[t] for part in (passes.x, passes.e, passes.lead) for t in (2, 3)],
        file := io.BytesIO(),
    )
    assert file.tell() < 4000
