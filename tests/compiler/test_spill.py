"""The weights of a large model lie on the cache's disk, and it works as any other does."""

import copy
import gc
import re
from pathlib import Path

import pytest
import torch
from support.harness import assert_matches, build
from torch import nn

import cupola

WIDTH, LAYERS = 1024, 3


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPOLA_SPILL_MIB", "1")
    monkeypatch.setenv("CUPOLA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def network(device):
    layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)) for _ in range(LAYERS))
    return nn.Sequential(*(x.append(nn.ReLU()) for x in layers)).eval().to(device)


def resident(folder):
    """The KiB in memory of each mapping of a file in `folder`."""
    maps = Path("/proc/self/smaps").read_text()
    return [int(x) for x in re.findall(rf"(?s){re.escape(str(folder))}/.*?\nRss: +(\d+)", maps)]


def test_weights_leave_memory_and_end_with_the_engine(device, cache, tmp_path):
    model, x = network(device), torch.randn(2, WIDTH, device=device)
    fast = build(model, (x,))
    assert_matches(fast, model, (x,))
    assert resident(cache) == [0] * LAYERS
    assert not list(cache.glob(".*"))

    twin, other = copy.deepcopy(fast), network(device)
    fast.refit(other.state_dict())
    cupola.save(fast, tmp_path / "engine")
    assert_matches(cupola.load(tmp_path / "engine"), other, (x,))
    assert_matches(twin, model, (x,))
    del fast, twin
    gc.collect()
    assert not resident(cache)


def test_they_stay_in_memory_if_the_cache_cannot_be_written(cache):
    cache.write_text("A file is in the way.")
    model, x = network("cpu"), torch.randn(2, WIDTH)
    assert_matches(build(model, (x,)), model, (x,))
    assert not resident(cache)
