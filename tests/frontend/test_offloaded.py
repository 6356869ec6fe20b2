"""A model on the CPU, compiled for inputs on a GPU."""

import copy

import pytest
import torch
from support.harness import assert_matches
from torch import nn

import cupola

pytestmark = pytest.mark.gpu


class Counting(nn.Module):
    """It has a weight, state, and a tensor that it makes."""

    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(256, 256), nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.layer(x).relu() + torch.arange(x.shape[0], device=x.device)[:, None]


@pytest.mark.parametrize("left", [(), ["aten.relu"]], ids=["whole", "divided"])
def test_the_engine_is_on_the_gpu_and_the_model_stays(left):
    model = Counting().eval()
    rows = cupola.Input(min_shape=(2, 256), opt_shape=(4, 256), max_shape=(8, 256), device="cuda")
    fast = cupola.compile(model, [rows], optimization_level=0, torch_executed_ops=left)
    assert model.layer.weight.is_cpu and fast.device.type == "cuda"
    assert "Not verified" in fast.report.notices[0]
    assert_matches(fast, copy.deepcopy(model).cuda(), [torch.randn(7, 256, device="cuda")])
    assert fast.calls.is_cuda and fast.calls > 0 and model.calls == 0


def test_it_is_refused_where_the_cpu_would_show_another_call():
    class Fetching(nn.Linear):
        def forward(self, x):
            return super().forward(x.cpu())

    x = torch.randn(2, 4, device="cuda")
    with pytest.raises(cupola.InputError, match="moves tensors between the two itself"):
        cupola.compile(Fetching(4, 4), [x])
    with torch.autocast("cuda"), pytest.raises(cupola.InputError, match="autocast is on there"):
        cupola.compile(nn.Linear(4, 4), [x])
