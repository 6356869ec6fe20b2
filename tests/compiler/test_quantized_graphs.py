"""What the passes make of quantised layers: integer products, and nothing stored wide."""

import pytest
import torch
import torch.nn.functional as F
from support import quantized
from support.harness import Parts, assert_matches, build, check
from support.quantized import SIGNED, Grid, Layer, assert_exact, check_exact, ops
from torch import nn, randn

import cupola


def arithmetic(compiled):
    return [kernel.arithmetic for kernel in compiled.report.kernels if kernel.arithmetic]


def int8(*shape):
    return nn.Buffer(torch.randint(-127, 128, shape, dtype=torch.int8))


def fake_quantized(weight):
    def forward(m, x):
        x = torch.fake_quantize_per_tensor_affine(x, m.scale, m.zero, -128, 127)
        weight = torch.fake_quantize_per_channel_affine(m.weight, m.scales, m.zeros, 0, -128, 127)
        return F.conv2d(x, weight, padding=1)

    return Parts(
        forward,
        weight=nn.Parameter(weight),
        scale=nn.Buffer(torch.tensor([1 / 32])),
        zero=nn.Buffer(torch.zeros(1, dtype=torch.int32)),
        scales=nn.Buffer(torch.full([len(weight)], 1 / 64)),
        zeros=nn.Buffer(torch.zeros(len(weight), dtype=torch.int32)),
    )


def test_float_weights_that_are_fake_quantised_are_stored_narrow(device):
    model = fake_quantized(randn(64, 32, 3, 3) / 2)
    compiled = check_exact(model, [randn(1, 32, 8, 8)], device)
    assert arithmetic(compiled) == ["i8"]
    assert compiled.report.memory.weights < 2.1 * model.weight.numel()  # A filter may be padded.


@pytest.mark.parametrize("changed", ["zero", "zeros"])
def test_refit_follows_zero_points_that_were_zero(changed, device):
    model, x = fake_quantized(randn(8, 16, 3, 3)), randn(1, 16, 8, 8)
    compiled = check_exact(model, [x], device)
    model.weight.data.normal_()
    getattr(model, changed).fill_(9)
    compiled.refit(model.state_dict())
    assert_exact(compiled, model, [x], device)


def test_layers_with_equal_scales_share_their_input_until_a_refit_parts_them(device):
    def forward(m, x):
        inputs = (
            ops.quantize_per_tensor.tensor(x, scale, m.zero, -128, 127, torch.int8)
            for scale in (m.first, m.second)
        )
        return [layer(SIGNED.dequantize(q)) for layer, q in zip(m.layers, inputs, strict=True)]

    scales = {name: nn.Buffer(torch.tensor(1 / 32)) for name in ("first", "second")}
    layers = nn.ModuleList([Layer(8, 16), Layer(8, 16)])
    model = Parts(forward, layers=layers, zero=nn.Buffer(torch.tensor(0)), **scales)
    compiled = check_exact(model, [x := randn(5, 16)], device)
    assert sum(kernel.ops.count("quantize") for kernel in compiled.report.kernels) == 1
    model.second.fill_(1 / 8)
    compiled.refit(model.state_dict())
    assert_exact(compiled, model, [x], device)


def test_a_batch_norm_joins_the_scales_of_the_sums():
    norm = nn.BatchNorm1d(8)
    norm.running_var.uniform_(), norm.running_mean.normal_()
    model = Parts(lambda m, x: m.norm(m.layer(SIGNED(x))), layer=Layer(8, 16), norm=norm)
    compiled = build(model, [x := randn(5, 16)])
    assert compiled.report.kernels[-1].ops == ("matmul", "cast", "mul", "add")
    torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize(
    ("grid", "kept"),
    [
        (Grid(6 / 255, -128), set()),
        (Grid(6 / 255, 0, torch.uint8), set()),
        (Grid(6 / 254, -128), {"max", "min"}),
        (Grid(1 / 64, 3), {"max"}),
        (Grid(1 / 16), {"max", "min"}),
    ],
)
def test_clamps_that_quantising_repeats_are_dropped(grid, kept, device):
    model = Parts(lambda _, x: grid.quantize(F.relu6(x)))
    compiled = check_exact(model, [torch.linspace(-8, 8, 9999)], device)
    assert {"max", "min"} & {*compiled.report.kernels[0].ops} == kept


def test_a_dropped_clamp_comes_back_with_a_scale_that_needs_it(device):
    def forward(m, x):
        return (F.relu6(x).float() * m.inverse).round().clamp(0, 255).byte()

    model, x = Parts(forward, inverse=nn.Buffer(torch.tensor(64.0))), torch.arange(-80, 80) / 8
    compiled = check_exact(model, [x.half()], device)
    assert "min" not in compiled.report.kernels[0].ops
    model.inverse.fill_(16)
    compiled.refit(model.state_dict())
    assert_exact(compiled, model, [x.half()], device)


def test_unsigned_weights_are_centred(device):
    def forward(m, x):
        weight = ops.dequantize_per_tensor(m.weight, 1 / 64, 128, 0, 255, torch.uint8)
        return F.linear(SIGNED(x), weight)

    weight = nn.Buffer(torch.randint(0, 256, (24, 48), dtype=torch.uint8))
    assert arithmetic(check_exact(Parts(forward, weight=weight), [randn(5, 48)], device)) == ["i8"]


def test_a_scale_and_a_zero_point_for_each_row(device):
    def forward(m, q, scales, zeros):
        x = ops.dequantize_per_token(q, scales, zeros, -128, 127, torch.int8, torch.float32)
        return m.layer(x)

    rows = 2.0 ** torch.randint(-6, -3, (2, 24, 1)), torch.randint(-20, 20, (2, 24, 1))
    model = Parts(forward, layer=Layer(24, 24))
    assert arithmetic(check_exact(model, [SIGNED.draw(2, 24, 24), *rows], device)) == ["i8"]


@pytest.mark.parametrize(("grid", "expected"), [(SIGNED, "i8"), (Grid(zero=9), "f32")])
def test_a_pad_between_dequantising_and_a_layer(grid, expected):
    model = Parts(lambda m, x: m.layer(F.pad(grid(x), (0, 1, 2, 1))), layer=Layer(8, 4, 3, 3))
    assert arithmetic(check_exact(model, [randn(2, 4, 7, 7)], "cpu")) == [expected]


@pytest.mark.parametrize("window", [2, 3])
def test_a_transposed_convolution_keeps_its_weights_narrow(window):
    def forward(m, x):
        return F.conv_transpose2d(SIGNED(x), m.weight * m.scales, stride=2)

    scales = nn.Buffer(2.0 ** torch.randint(-9, -6, (48, 1, 1)))
    model = Parts(forward, weight=int8(64, 48, window, window), scales=scales)
    compiled = check_exact(model, [randn(1, 64, 5, 6)], "cpu")
    assert compiled.report.memory.weights < 1.2 * model.weight.numel()


def test_a_scale_along_the_depth_keeps_a_layer_in_floats():
    scales = nn.Buffer(2.0 ** torch.randint(-2, 2, [48]))
    model = Parts(lambda m, x: m.layer(SIGNED(x) * m.scales), layer=Layer(8, 48), scales=scales)
    assert arithmetic(check_exact(model, [randn(5, 48)], "cpu")) == ["f32"]


def test_sums_that_could_overflow_stay_in_floats():
    model = Parts(lambda m, x: m.layer(quantized.UNSIGNED(x)), layer=Layer(2, 2**17))
    model.layer.weight.fill_(-128)
    x = torch.full((1, 2**17), 9.0)
    torch.testing.assert_close(build(model, [x])(x), model(x), rtol=1e-3, atol=0)


@pytest.mark.parametrize("scale", [0.25, -0.25])
def test_a_max_pool_of_integers_keeps_their_order(scale, device):
    model = Parts(lambda m, q: F.max_pool2d(Grid(scale, 3).dequantize(q), 3, 2, 1))
    check_exact(model, [SIGNED.draw(2, 16, 9, 9)], device)


def test_activations_stay_narrow_through_residuals_and_pools():
    model, x = quantized.Network().eval(), randn(1, 3, 64, 64)
    kernels = build(model, [x], target="sm_90").report.kernels
    assert all("quantize" in kernel.ops for kernel in kernels)
    # The widest layer reads 32 channels and a residual of 64, and writes 64.
    weights = 64 * (32 + 2 * 4)
    assert kernels[-2].bytes == 16 * 16 * (32 + 64 + 64) + weights


WEIGHT_ONLY = {
    "scale after": lambda m, x: (x @ m.weight.t().to(x.dtype)) * m.scales[:, 0],
    "scale before": lambda m, x: F.linear(x, m.weight.to(x.dtype) * m.scales[:, :1]),
    "groups": lambda m, x: F.linear(
        x, (m.weight.view(256, 2, 128).to(x.dtype) * m.scales[..., None]).view(256, 256)
    ),
    "convolution": lambda m, x: F.conv1d(
        x[..., None], (m.weight.to(x.dtype) * m.scales[:, :1])[..., None]
    ),
}


@pytest.mark.parametrize("form", WEIGHT_ONLY)
@pytest.mark.parametrize("rows", [1, 200])
def test_narrow_weights_stay_narrow(form, rows, device, tmp_path):
    scales = nn.Buffer(torch.rand(256, 2) / 100)
    model = Parts(WEIGHT_ONLY[form], weight=int8(256, 256), scales=scales)
    level = 1 if device == "cuda" and form == "scale after" else 0
    compiled = check(model, [randn(rows, 256)], device, torch.float16, optimization_level=level)
    assert compiled.report.memory.weights < 70_000
    cupola.save(compiled, tmp_path / "model.cupola")
    x = randn(rows, 256).to(device, torch.float16)
    assert torch.equal(cupola.load(tmp_path / "model.cupola")(x), compiled(x))


def test_a_table_that_is_tied_to_a_layer_is_stored_once_and_narrow(device):
    def forward(m, ids):
        table = m.table.float() * m.scales
        return F.linear(F.embedding(ids, table), table)

    model = Parts(forward, table=int8(1000, 64), scales=nn.Buffer(torch.rand(1000, 1)))
    compiled = check(model, [torch.tensor([3, 999])], device)
    assert compiled.report.memory.weights < 70_000


def test_a_mask_of_bytes_is_folded_into_its_weights():
    mask = nn.Buffer(torch.randint(0, 2, (64, 64), dtype=torch.uint8))
    weight = nn.Parameter(randn(64, 64))
    model = Parts(lambda m, x: F.linear(x, m.mask * m.weight), mask=mask, weight=weight)
    compiled = build(model, [randn(3, 64)])
    assert [kernel.ops for kernel in compiled.report.kernels] == [("matmul",)]
    assert_matches(compiled, model, [randn(3, 64)])


def test_verify_allows_for_values_near_a_tie(device):
    grid = Grid(0.0123)
    layers = nn.ModuleList(Layer(512, 512) for _ in range(3))
    for layer in layers:
        layer.scales *= 1 + torch.rand(512) / 9

    def forward(m, x):
        for layer in m.layers:
            x = layer(grid(x))
        return x

    model = Parts(forward, layers=layers).to(device)
    compiled = build(model, [randn(64, 512, device=device)], verify=True)
    assert arithmetic(compiled) == ["i8"] * 3
    assert not compiled.report.notices
