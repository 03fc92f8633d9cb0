"""What works with no extra installed, and what is loaded when."""

import subprocess
import sys
from pathlib import Path

import pytest

import thinwire
from thinwire.cli import main
from thinwire.lab import launch
from thinwire.route.topology import Link, Node, Topology

BASE = [sys.executable, str(Path(__file__).with_name("base_install.py"))]
ROOT = Path(__file__).parents[2]
HOME, RUN = ROOT / "examples/topologies/home.toml", ROOT / "tests/stored/run-1"


def test_ranks_and_a_server_train_with_no_extra(tmp_path, monkeypatch, capfd):
    # With over a dozen nodes the planner needs SciPy, and the file needs pydantic.
    line = ["rank0", *(f"switch{i}" for i in range(12)), "server", "rank1"]
    roles = ["worker", *["switch"] * 12, "server", "worker"]
    links = [Link(line[i + j], line[i + 1 - j], 1e7) for i in range(14) for j in (0, 1)]
    network = Topology(list(map(Node, line, roles, strict=True)), links)
    (tmp_path / "net.toml").write_text(network.to_toml())
    monkeypatch.setattr(launch, "RELAY", [*BASE, "relay"])
    assert launch.run_local([*BASE, "rank", str(tmp_path)], 2, relays=["server"]) == 0
    words = capfd.readouterr().out.split()
    assert words.count("trained") == 2 and len(set(words)) == 2


@pytest.mark.parametrize(
    ("words", "code", "says"),
    [
        (["plan", HOME], 0, "direct sends"),
        (["plan", HOME, "--picture", "a.png"], 1, 'pip install ".[plot]"'),
        (["report", RUN], 1, 'pip install ".[plot]"'),
        (["train"], 1, 'pip install ".[lab]"'),
        (["demo"], 1, 'pip install ".[lab]"'),
    ],
)
def test_a_command_works_with_no_extra_or_names_the_one_that_it_needs(words, code, says, tmp_path):
    run = subprocess.run([*BASE, *words], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == code and "Traceback" not in run.stderr
    assert says in run.stdout + run.stderr
    assert not list(tmp_path.iterdir())


def test_digits_name_their_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(SystemExit, match="needs sklearn, from the extra named lab"):
        main(["train"])


@pytest.mark.parametrize(
    ("code", "unloaded"),
    [
        ("import thinwire; assert 'attach' in dir(thinwire)", "torch numpy"),
        ("main(['--help'])", "torch numpy pydantic rich"),
        ("main(['train', '--help'])", "torch numpy pydantic rich"),
        (f"main(['plan', {str(HOME)!r}])", "torch numba scipy matplotlib"),
        ("from thinwire.schedule import pack; import thinwire.route.planner", "thinwire.paper"),
    ],
)
def test_heavy_libraries_load_only_when_used(code, unloaded):
    script = f"import sys\nfrom thinwire.cli import main\ntry: {code}\nfinally: print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "thinwire.errors" in loaded and not set(loaded) & set(unloaded.split())


def test_every_public_name_is_the_thing_itself():
    names = {}
    exec("from thinwire import *", names)
    assert all(callable(names[name]) for name in thinwire.__all__)
    assert names["attach"] is thinwire.attach is sys.modules["thinwire.sync.attach"].attach
