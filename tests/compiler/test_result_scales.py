"""The scalar work after a layer on eight bits: what folds, what merges, and that it stays exact."""

import pytest
import torch
from support import modelopt
from support.harness import Parts, build
from support.quantized import SIGNED, UNSIGNED, Layer, assert_exact, check_exact
from torch import nn, randn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def powers(*shape):
    return nn.Buffer(2.0 ** torch.randint(-1, 2, shape))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_each_term_takes_one_multiplication(dtype, device):
    def forward(m, x, skip, dtype=dtype):
        y = m.layer(SIGNED.dequantize(x)).to(dtype) * m.gain.to(dtype) - m.gain.to(dtype)
        y = (y + (3 * SIGNED.dequantize(skip)).to(dtype)).relu()
        return UNSIGNED.quantize(y.float())

    model = Parts(forward, layer=Layer(48, 64), gain=powers(48)).to(device)
    inputs = [SIGNED.draw(40, 64).to(device), SIGNED.draw(40, 48).to(device)]
    compiled = build(model, inputs)
    ops = [op for kernel in compiled.report.kernels for op in kernel.ops]
    assert sorted(ops) == ["add", "add", "cast", "cast", "matmul", "mul", "mul", "quantize"]
    assert torch.equal(compiled(*inputs), forward(model, *inputs, torch.float32))


def test_only_a_positive_scale_passes_a_relu(device):
    def forward(m, x):
        return SIGNED.quantize(m.layer(SIGNED(x)).relu() * m.gain + m.gain)

    model, x = Parts(forward, layer=Layer(48, 64), gain=powers(48)), randn(40, 64)
    compiled = check_exact(model, [x], device)
    model.gain[::3] *= -1
    compiled.refit(model.state_dict())
    assert_exact(compiled, model, [x], device)


@pytest.mark.parametrize(
    "finish",
    [
        lambda y, x: SIGNED.quantize(y.clamp(-1, 2) / 4 - 0.5),
        lambda y, x: SIGNED.quantize(1 - y.relu() * -2),
        lambda y, x: (UNSIGNED.quantize(y.relu()), y),
        lambda y, x: SIGNED.quantize((y + SIGNED(x).relu()).relu() + y),
        lambda y, x: SIGNED.quantize(y * SIGNED(x)[:, :1] + 1),
    ],
)
def test_other_work_stays_exact(finish, device):
    model = Parts(lambda m, x: finish(m.layer(SIGNED(x)), x), layer=Layer(64, 64))
    check_exact(model, [randn(40, 64)], device)


@pytest.mark.parametrize("by_row", [False, True])
def test_projections_of_one_input_are_one_product(by_row, device):
    def forward(m, x, scales):
        x = x.float() * (scales if by_row else 1 / 32)
        return torch.cat([layer(x).flip(0) for layer in m.layers], 1)

    model = Parts(forward, layers=nn.ModuleList(Layer(width, 64) for width in (64, 16, 16)))
    compiled = check_exact(model, [SIGNED.draw(40, 64), powers(40, 1).data / 32], device)
    assert sum(list(kernel.ops).count("matmul") for kernel in compiled.report.kernels) == 1


def test_merged_projections_pass_a_nan_on(device):
    def forward(m, x):
        x = modelopt.int8(x, m.amax)
        return torch.cat([layer(x).flip(0) for layer in m.layers], 1)

    layers = nn.ModuleList(Layer(32, 64) for _ in range(2))
    model, x = Parts(forward, layers=layers, amax=nn.Buffer(torch.tensor(127 / 32))), randn(40, 64)
    x[7, 3] = torch.nan
    expected = model(x)
    compiled = build(model.to(device), [x.to(device)])
    torch.testing.assert_close(
        compiled(x.to(device)).cpu(), expected, rtol=0, atol=0, equal_nan=True
    )
    assert sum(list(kernel.ops).count("matmul") for kernel in compiled.report.kernels) == 1
