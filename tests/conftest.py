import os

import pytest
import torch

torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def outside_any_run(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "THINWIRE_KEY", "THINWIRE_NODE", "THINWIRE_PORT"):
        monkeypatch.delenv(name, raising=False)
