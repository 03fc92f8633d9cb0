"""One table of properties that every rule must have."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from thinwire.compress import wire
from thinwire.compress.compressor import Compressor
from thinwire.compress.entries import Blocks
from thinwire.compress.residual import HostResidual, entropy
from thinwire.compress.rules import RULES, PaperRule
from thinwire.errors import InputError

SIZES = [864, 32, 9216, 0, 1, 18432, 64, 73728, 1280, 10]


def filled(arrays):
    residual = HostResidual([len(a) for a in arrays])
    residual.values[:] = np.concatenate(arrays)
    residual.measure()
    return residual


def send(compressor, residual, budget):
    blocks = Blocks.whole(residual.sizes)
    residual.measure()
    quantised = compressor.compress(residual, blocks, budget)
    residual.add(quantised.entries, -1)
    message = wire.encode(quantised, blocks, np.arange(len(blocks)))
    return message, wire.decode(message, blocks)


@pytest.mark.parametrize("rule", RULES)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 2, 31, 33, 1000]), min_size=1, max_size=6),
    scale=st.sampled_from([0, 1e-20, 1e-4, 1, 1e12]),
    ratio=st.sampled_from([1.2, 2, 10, 300, 10_000]),
    shape=st.sampled_from(["normal", "heavy", "equal", "sparse"]),
    seed=st.integers(0, 99),
)
def test_sent_plus_residual_is_what_went_in(rule, sizes, scale, ratio, shape, seed):
    rng, n = np.random.default_rng(seed), sum(sizes)
    residual, received = HostResidual(sizes), HostResidual(sizes)
    compressor, total = Compressor(RULES[rule]), np.zeros(n)
    for _ in range(4):
        update = {
            "normal": rng.normal(size=n),
            "heavy": rng.standard_cauchy(n),
            "equal": np.ones(n),
            "sparse": rng.normal(size=n) * (rng.random(n) < 0.02),
        }[shape]
        update = (update * scale).astype(np.float32)
        total += update
        residual.add(update)
        received.add(send(compressor, residual, 4 * n / ratio)[1])
    tolerance = 1e-5 * np.abs(total).max(initial=0)
    np.testing.assert_allclose(received.values + residual.values, total, atol=tolerance)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("ratio", [1.1, 2, 5, 30, 300, 3000])
def test_mean_size_holds_the_ratio(rule, ratio):
    rng, residual, n = np.random.default_rng(0), HostResidual(SIZES), sum(SIZES)
    compressor, sent = Compressor(RULES[rule]), 0
    for step in range(8):
        residual.add((rng.laplace(size=n) * 1e-3 * 0.7**step).astype(np.float32))
        sent += len(send(compressor, residual, 4 * n / ratio)[0])
    assert 4 * n * 8 / sent == pytest.approx(ratio, rel=0.05)


@pytest.mark.parametrize("values", [np.ones, lambda n: np.resize([1.0, -1.0], n)])
def test_equal_magnitudes_still_hold_the_ratio(values):
    residual = filled([values(n) for n in SIZES])
    message, _ = send(Compressor(RULES["entropy"]), residual, 2000)
    assert len(message) == pytest.approx(2000, rel=0.05)


@pytest.mark.parametrize("density", [0.001, 0.003, 0.01, 0.02, 0.05])
def test_size_is_within_five_percent_of_the_entropy(density):
    def bits(d):
        return -d * math.log2(d) - (1 - d) * math.log2(1 - d)

    n = 1_000_000
    residual = filled([np.random.default_rng(0).normal(size=n)])
    message, entries = send(
        Compressor(RULES["entropy"]), residual, n * (bits(density) + density) / 8
    )
    _, counts = np.unique(entries.value, return_counts=True)
    value_bits = -(counts * np.log2(counts / counts.sum())).sum()
    assert len(entries.index) / n == pytest.approx(density, rel=0.1)
    assert 8 * len(message) <= 1.05 * (n * bits(len(entries.index) / n) + value_bits)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("ratio", [2, 4, 8])
def test_low_ratios_spend_their_bits_on_magnitudes(rule, ratio):
    residual = filled([np.random.default_rng(0).normal(size=50_000)])
    send(Compressor(RULES[rule]), residual, 4 * 50_000 / ratio)
    # No code can leave less than 2^-bits of a normal distribution's deviation.
    lost_bits = 1.75 if (rule, ratio) == ("topk", 2) else 1.5  # That case loses 1.6.
    assert residual.values.std() < 2.0 ** (lost_bits - 32 / ratio)


@pytest.mark.parametrize("rule", RULES)
def test_an_idle_layer_does_not_keep_the_others_from_their_bytes(rule):
    residual = filled([np.zeros(1_000_000), np.random.default_rng(0).normal(size=10_000)])
    assert len(send(Compressor(RULES[rule]), residual, 4000)[0]) == pytest.approx(4000, rel=0.05)


@pytest.mark.parametrize("rule", RULES)
def test_no_rule_touches_the_global_generators(rule):
    residual = filled([np.random.default_rng(0).normal(size=n) for n in SIZES])
    before = torch.get_rng_state(), np.random.get_state()[1:3]
    send(Compressor(RULES[rule]), residual, 5000)
    assert torch.equal(before[0], torch.get_rng_state())
    np.testing.assert_equal(before[1], np.random.get_state()[1:3])


def test_entropy_matches_the_papers_table():
    found = entropy(np.array([1, 0.1, 0.01, 0.001, 0.0001]))
    np.testing.assert_allclose(found, [1.4189, -0.8836, -3.1862, -5.4888, -7.7914], atol=1e-4)


def test_paper_rule_sends_its_share_and_a_sample_of_the_sparse_region():
    rng = np.random.default_rng(0)
    layers = [(rng.normal(size=20_000) * sigma).astype(np.float32) for sigma in (0.1, 0.001)]
    _, entries = send(Compressor(PaperRule(gamma=0.01)), filled(layers), 0)
    assert list(entries.tensor) == [0, 0, 1, 1]
    for t, layer in enumerate(layers):
        key, sample = np.split(entries.index, entries.start[1:-1])[2 * t : 2 * t + 2]
        k = math.ceil(0.01 * abs(0.5 * math.log(2 * math.pi * math.e * layer.var())) * len(layer))
        assert set(key) == set(np.argsort(-np.abs(layer))[:k])
        assert 0 < len(sample) <= 0.03 * k
        assert (np.abs(layer[sample] - layer.mean()) < layer.std()).all()


def test_entropy_shares_a_threshold_and_topk_a_density():
    rng = np.random.default_rng(0)
    layers = [rng.normal(size=20_000) * sigma for sigma in (1, 0.01)]
    assert list(send(Compressor(RULES["entropy"]), filled(layers), 500)[1].tensor) == [0]
    counts = send(Compressor(RULES["topk"]), filled(layers), 500)[1].counts
    assert abs(counts[0] - counts[1]) <= 1


@pytest.mark.parametrize("gamma", [0, -1, math.nan, math.inf])
def test_bad_gamma_is_refused(gamma):
    with pytest.raises(InputError, match="gamma"):
        PaperRule(gamma=gamma)
