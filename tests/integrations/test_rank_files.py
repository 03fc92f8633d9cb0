"""The files beside a framework's checkpoint, with a stand-in that saves rank 0's state alone."""

import copy

import pytest
import torch

from tests.loops import agreed, fit, flat, mlp, sgd
from thinwire.integrations._ranks import RankFiles
from thinwire.lab.simulate import simulate

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def clamp(model, _):
    model[0].weight.data.clamp_(-0.2, 0.2)


def on_one_rank(model, rank):
    model[2 * rank].bias.data.mul_(0.9)


def training(folder, saved, write=None, dtypes=(torch.float32,) * 3, resume=None):
    """Ten steps, with a checkpoint after five. `resume` says when the framework loads it."""

    def script(me):
        model = mlp(seed=bool(resume), width=32).to(dtypes[me.rank])
        optimizer = sgd(model)

        def load(when):
            if resume == when:
                model.load_state_dict(saved["model"])
                optimizer.load_state_dict(copy.deepcopy(saved["optimizer"]))

        load("before attach")
        with me.attach(model, optimizer, ratio=20) as sync:
            files = RankFiles(folder / f"disk-{me.rank}", sync, [optimizer])
            load("after attach")
            if resume:
                files.load()
            for step in range(5 if resume else 0, 10):
                fit(model, optimizer, me.rank, [step])
                if write:
                    write(model, me.rank)
                if step == 4:
                    files.save()
                if (step, me.rank) == (4, 0):
                    states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                    saved.update(copy.deepcopy(states))
        return flat(model).bfloat16() if len(set(dtypes)) > 1 else flat(model)

    return script


@pytest.mark.parametrize("resume", ["before attach", "after attach"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"write": clamp},
        {"write": on_one_rank},
        {"dtypes": [torch.bfloat16] * 2, "write": clamp},
        {"dtypes": [torch.float32, torch.bfloat16]},
    ],
    ids=["plain", "clamp", "one rank writes", "bf16", "two types"],
)
def test_resumes_exactly_from_each_ranks_own_disk(tmp_path, options, resume):
    saved = {}
    unbroken = agreed(simulate(2, training(tmp_path, saved, **options)))
    resumed = agreed(simulate(2, training(tmp_path, saved, **options, resume=resume)))
    assert torch.equal(resumed, unbroken)


@pytest.mark.parametrize("write", [None, clamp])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_new_rank_gets_the_shared_weights(tmp_path, dtype, write):
    saved, options = {}, {"write": write, "dtypes": [dtype] * 3}
    unbroken = agreed(simulate(2, training(tmp_path, saved, **options)))
    resumed = agreed(simulate(3, training(tmp_path, saved, **options, resume="before attach")))
    assert (resumed - unbroken).norm() < 0.5 * (unbroken - flat(mlp(width=32))).norm()
