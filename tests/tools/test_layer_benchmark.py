"""The benchmark of single layers: what it draws, and what it counts as falling short."""

import pytest
import torch
from torch import nn

from benchmarks.layers import run
from benchmarks.layers.layer import layer
from benchmarks.layers.measure import Built, line, shortfall
from benchmarks.layers.sweep import FAMILIES

PASSED = {"time_us": 106, "eager_us": 100, "error": 1e-4, "tolerance": 3e-4, "build_seconds": 2}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_seed_draws_one_layer_that_takes_its_inputs(family):
    """On the meta device, which computes only shapes, if it has the ops."""
    device = "cpu" if family in ("compaction", "fake_quantization") else "meta"
    (module, inputs), drawn = run.make(f"{family}/1", device)
    assert drawn == run.make(f"{family}/1", device)[1]
    result = module(*inputs)
    assert (result[0] if isinstance(result, tuple) else result).numel() > 0


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, ""),
        ({"time_us": 106.5}, "slower"),
        ({"error": float("inf"), "build_seconds": 11}, "wrong, slow to build"),
        ({"failure": "UnsupportedError"}, "failed"),
    ],
)
def test_what_falls_short(change, expected):
    assert shortfall(PASSED | change) == expected


def test_a_family_stands_for_its_draws():
    arguments = run.parse(["--sweep", "2", "--seed", "5", "pool", "median", "scan/0"])
    assert arguments.names == ["pool/5", "pool/6", "median", "scan/0"]
    with pytest.raises(SystemExit):
        run.parse(["pools"])


@torch.no_grad()
def test_a_layer_is_measured_beside_eager(device):
    with torch.device(device):
        module, inputs = layer(nn.Linear(8, 8), torch.randn(4, 8))
    record = Built(module, inputs).record()
    assert record["error"] <= record["tolerance"] and record["kernels"]
    assert line("linear", record).startswith("linear")
