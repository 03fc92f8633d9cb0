"""Runs a rank's script, or the `thinwire` command, as if no extra were installed."""

import runpy
import sys
import tomllib
from importlib.metadata import packages_distributions, requires
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def closure(requirements, found):
    for requirement in map(Requirement, requirements):
        name = canonicalize_name(requirement.name)
        if name not in found and (not requirement.marker or requirement.marker.evaluate()):
            found.add(name)
            closure(requires(name) or [], found)
    return found


def hide_extras():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    base = closure(project["dependencies"], {"thinwire"})
    for module, distributions in packages_distributions().items():
        if module not in sys.modules and base.isdisjoint(map(canonicalize_name, distributions)):
            sys.modules[module] = None


def rank(folder):
    import torch

    import thinwire

    model = torch.nn.Linear(40, 40)
    optimizer = torch.optim.AdamW(model.parameters())
    with thinwire.attach(model, optimizer, ratio=10, topology=f"{folder}/net.toml") as sync:
        for _ in range(3):
            model(torch.randn(40)).sum().backward()
            optimizer.step()
        thinwire.save_checkpoint(f"{folder}/saved", sync, optimizer=optimizer)
        assert thinwire.load_checkpoint(f"{folder}/saved", sync, optimizer=optimizer)
    assert callable(thinwire.register)
    print("trained", model.weight.sum().item(), flush=True)


if __name__ == "__main__":
    hide_extras()
    if sys.argv[1] == "rank":
        rank(sys.argv[2])
    else:
        runpy.run_module("thinwire")
