"""The mod and the wrapper with Flower's strategies, when nothing goes wrong."""

import subprocess
import sys

import numpy as np
import pytest
import torch

pytest.importorskip("flwr")

from flwr.app import Context, RecordDict
from flwr.serverapp.strategy import FedAdam, FedAvg, FedProx

from benchmarks.flower import LocalGrid
from examples.flower import digits_app
from tests.integrations.flower_app.local import NODES, SIZE, Federation, arrays_of, noise, pull
from thinwire.compress.rules import PaperRule
from thinwire.errors import InputError
from thinwire.integrations.flower import ThinwireMod, ThinwireStrategy

STRATEGIES = {
    "FedAvg": FedAvg,
    "FedProx": lambda: FedProx(proximal_mu=0.1),
    "FedAdam": lambda: FedAdam(eta=0.1, beta_1=0.5, tau=0.1),
}


def distance(arrays):
    return np.mean((arrays["w"] - noise(99)) ** 2)


@pytest.mark.parametrize("name", STRATEGIES)
def test_ratio_one_is_the_plain_strategy(name):
    plain = Federation(inner=STRATEGIES[name](), plain=True)
    ours = Federation(inner=STRATEGIES[name](), ratio=1)
    np.testing.assert_allclose(ours.run(5)["w"], plain.run(5)["w"], atol=1e-5)
    assert ours.configs == plain.configs
    assert ours.agrees()


@pytest.mark.parametrize(
    ("name", "rule"),
    [*((name, "entropy") for name in STRATEGIES), ("FedAvg", "topk"), ("FedAvg", PaperRule())],
)
def test_compressed_training_converges_and_nodes_agree(name, rule):
    ours = Federation(inner=STRATEGIES[name](), rule=rule)
    plain = Federation(inner=STRATEGIES[name](), plain=True)
    assert distance(ours.run(25)) < distance(plain.run(25)) + 0.03 < 0.4  # From 1.
    assert ours.agrees()
    assert ours.whole_models() == [NODES] + [0] * 24


def test_bytes_follow_the_ratio_and_the_metrics_report_them():
    size = 200_000
    # They differ because Flower sends equal arrays only once.
    initial = {"loud": np.zeros(size // 2, np.float32), "quiet": np.ones(size // 2, np.float32)}

    def learn(arrays, node, server_round):
        step = np.random.default_rng([node, server_round]).standard_normal(size // 2, np.float32)
        return {"loud": arrays["loud"] + step, "quiet": arrays["quiet"] + step / 100}

    ours = Federation(learn, ratio=50)
    ours.run(4, initial)
    budget = 4 * size / 50
    assert ours.up == pytest.approx(4 * NODES * budget, rel=0.1)
    assert ours.down - NODES * 4 * size == pytest.approx(4 * NODES * budget, rel=0.2)
    trained = [*ours.result.train_metrics_clientapp.values()]
    both = [*trained, *ours.result.evaluate_metrics_clientapp.values()]
    assert 0.9 * ours.up < sum(m["thinwire/bytes-up"] for m in both) < ours.up
    assert 0.9 * ours.down < sum(m["thinwire/bytes-down"] for m in both) < ours.down
    assert all(m["loss"] == pytest.approx(0.5) for m in both)
    assert ours.strategy.layers == ["loud", "quiet"]
    for figure in ("entropy", "density-up", "density-down", "bytes-down"):
        loud, quiet = trained[-1][f"thinwire/layer-{figure}"]
        assert loud > quiet
    assert sum(trained[-1]["thinwire/layer-bytes-down"]) == pytest.approx(budget, rel=0.2)


@pytest.mark.parametrize("name", STRATEGIES)
def test_odd_arrays_keep_their_types_and_values(name):
    initial = {
        "w": np.zeros(SIZE, np.float32),
        "half": np.ones((5, 3), np.float16),
        "double": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        "scalar": np.float32(2),
        "empty": np.zeros((0, 3), np.float32),
        "count": np.int64(2**62 + 1),
        "flags": np.array([True, False]),
        "table": np.arange(100_000, dtype=np.int32),
    }

    def learn(arrays, node, server_round):
        changes = {
            "count": arrays["count"] + 1,
            "flags": ~arrays["flags"],
            "half": arrays["half"] + 1,
        }
        return {**pull(arrays, node, server_round), **changes}

    ours = Federation(learn, STRATEGIES[name](), ratio=3)
    final = ours.run(3, initial)
    assert [(n, a.dtype, a.shape) for n, a in final.items()] == [
        (n, a.dtype, a.shape) for n, a in initial.items()
    ]
    assert (final["count"], final["flags"].tolist()) == (2**62 + 4, [False, True])
    assert (final["half"] > 1).all()
    for constant in ("double", "scalar", "table"):
        np.testing.assert_array_equal(final[constant], initial[constant])
    assert ours.agrees()
    assert ours.up < initial["table"].nbytes
    assert ours.down < (NODES + 1) * initial["table"].nbytes


@pytest.mark.parametrize("name", STRATEGIES)
def test_batch_norm_variance_stays_positive(name):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(40, 50), torch.nn.BatchNorm1d(50, momentum=0.9))
    variances = []

    def learn(arrays, node, _round):
        variances.append(arrays["1.running_var"].min())
        model.load_state_dict({n: torch.from_numpy(a) for n, a in arrays.items()})
        model(torch.randn(8, 40) / 100)  # The variance falls from 1 to nearly 0.
        return {n: t.numpy() for n, t in model.state_dict().items()}

    initial = {n: t.numpy().copy() for n, t in model.state_dict().items()}
    inner = FedAdam(eta=0.5) if name == "FedAdam" else STRATEGIES[name]()
    final = Federation(learn, inner, ratio=100).run(8, initial)
    assert 0 < min(variances) < 1e-3
    assert final["1.num_batches_tracked"] == 8


def test_unnamed_vectors_masks_and_chosen_arrays_are_exact():
    initial = {"0": np.zeros((40, 100)), "1": np.ones(9), "mask": np.array([0, -np.inf])}
    initial["ema.w"] = np.zeros(50)

    def learn(arrays, *_):
        return {name: array + 0.37 for name, array in arrays.items()}

    ours = Federation(learn, ratio=500, exact=["ema.*"])
    final, expected = ours.run(2, initial), Federation(learn, plain=True).run(2, initial)
    assert ours.strategy.layers == ["0"]
    for name in ("1", "mask", "ema.w"):
        np.testing.assert_array_equal(final[name], expected[name])


@pytest.mark.parametrize(("name", "ratio"), [("FedAvg", 100), ("FedAdam", 20)])
def test_auto_is_the_strategys_safe_ratio_in_both_directions(name, ratio):
    auto, fixed = (Federation(inner=STRATEGIES[name](), ratio=r) for r in ("auto", ratio))
    np.testing.assert_allclose(auto.run(2)["w"], fixed.run(2)["w"], atol=1e-5)


def test_a_model_with_nothing_to_compress():
    ours = Federation(lambda arrays, node, _: {"n": arrays["n"] + node + 1})
    assert ours.run(2, {"n": np.arange(3)})["n"].tolist() == [4, 5, 6]
    assert ours.agrees()


def test_starting_again_continues_from_its_own_model_and_restarts_from_another():
    ours = Federation()
    before = distance(ours.run(3))
    ours.run(1, ours.result.arrays)
    assert ours.whole_models() == [0]
    checkpoint = ours.strategy.checkpoint()
    assert distance(ours.run(1, checkpoint)) < distance(arrays_of(checkpoint)) < before
    assert ours.whole_models() == [NODES]
    assert ours.agrees()


def test_the_mod_lets_a_plain_server_through():
    mixed = Federation()
    mixed.strategy = FedAvg()
    np.testing.assert_allclose(mixed.run(2)["w"], Federation(plain=True).run(2)["w"], atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [*({"ratio": r} for r in (0.5, "fast", True, np.nan, np.inf)), {"rule": "best"}, {"rule": 3}],
)
def test_bad_options_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        ThinwireMod(**options)
    with pytest.raises(InputError, match=next(iter(options))):
        ThinwireStrategy(FedAvg(), **options)


def test_misuse_is_named():
    with pytest.raises(InputError, match="expected a strategy"):
        ThinwireStrategy(FedAvg)
    with pytest.raises(InputError, match="start"):
        ThinwireStrategy(FedAvg()).checkpoint()
    with pytest.raises(InputError, match="matches no array"):
        Federation(exact=["typo"]).run(1)


def test_the_example_runs_compressed():
    grid = LocalGrid(digits_app.client, nodes=2)
    for node, context in grid.contexts.items():
        context.node_config = {"partition-id": node, "num-partitions": 2}
    digits_app.server(grid, Context(1, 1, {}, RecordDict(), {"rounds": 2}))
    model_bytes = 4 * sum(weight.numel() for weight in digits_app.build_model().parameters())
    assert 4 * model_bytes / 110 < grid.up < 4 * model_bytes / 50
    assert [c.state["thinwire.counters"]["version"] for c in grid.contexts.values()] == [3, 3]


WITHOUT_DISTRIBUTED = """
import sys, types, torch

del torch._C._c10d_init  # What `is_available` looks for.
torch.distributed = types.ModuleType("torch.distributed")
torch.distributed.is_available = lambda: False
sys.modules.update({name: None for name in sys.modules if name.startswith("torch.distributed.")})
sys.modules["torch.distributed"] = torch.distributed

from flwr.app import ArrayRecord
from tests.integrations.flower_app.local import SIZE, Federation

federation = Federation()
assert federation.run(2, ArrayRecord({"w": torch.zeros(SIZE)}))["w"].any()
assert federation.agrees()
"""


def test_it_works_without_torch_distributed(pytestconfig):
    subprocess.run(
        [sys.executable, "-c", WITHOUT_DISTRIBUTED], check=True, cwd=pytestconfig.rootpath
    )
