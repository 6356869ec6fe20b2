"""`quantize=` and `max_error=`: the arithmetic, the layers that it takes, and the error."""

import copy
import json
import math

import pytest
import torch
from support.harness import Parts, build, place, relative_error
from support.quantizable import batches, error_of, layers_of, mlp, quantized, resnet
from torch import nn

import cupola
from cupola.quantize.search import Gauge
from cupola.verify import simulation

MODES = ["int8", "fp8", "int8-weights", "fp8-weights", "int4-weights"]


def by_rows(x, format):
    if format == "int4":
        groups = x.unflatten(1, (-1, 128))
        low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
        step = (high - low) / 15
        zero = (-low / step).round()
        return ((((groups / step).round() + zero).clamp(0, 15) - zero) * step).flatten(1)
    step = x.abs().amax(1, keepdim=True) / (448 if format == "fp8" else 127)
    return (
        (x / step).to(torch.float8_e4m3fn).float() if format == "fp8" else (x / step).round()
    ) * step


@pytest.mark.parametrize("mode", MODES)
def test_a_layer_computes_what_its_mode_says(mode, device):
    layer, x, format = nn.Linear(256, 64), torch.randn(40, 256), mode.removesuffix("-weights")
    weights = by_rows(layer.weight.detach(), format)
    expected = (by_rows(x, format) if mode == format else x) @ weights.T + layer.bias.detach()
    compiled = quantized(copy.deepcopy(layer).to(device), x.to(device), mode)
    assert relative_error(compiled(x.to(device)), expected) < 1e-3
    assert relative_error(expected, layer(x).detach()) > 3e-3
    assert compiled.report.memory.weights < layer.weight.numel() * (0.7 if "4" in mode else 1.15)
    (found,) = compiled.report.quantization.layers
    assert (found.weights, found.activations) == (format, format if mode == format else None)


@pytest.mark.parametrize(
    ("mode", "dtype"),
    [("int8", torch.float16), ("fp8", torch.float32), ("int8-weights", torch.float16)],
)
def test_a_network_of_convolutions_agrees_with_its_simulation(mode, dtype, device):
    model, (x,) = resnet().to(device, dtype), place(batches(2, 3, 16, 16, count=1), device, dtype)
    compiled = quantized(model, x, mode, batches(2, 3, 16, 16), verify=True)
    report, layers = compiled.report, layers_of(compiled)
    error = report.quantization.error
    assert report.comparison.error < 0.7 * error
    assert 0.5 * error < error_of(compiled, model, x) < 2 * error < 0.2
    assert "too few channels" in layers["stem.0"].reason and not layers["stem.0"].weights
    assert "depthwise" in layers["depthwise.0"].reason and not layers["depthwise.0"].weights
    if mode == "int8":
        assert [layers[x].activations for x in ("first.0", "projection.0")] == ["uint8", "int8"]
        assert sum(x.flops > 0 and x.arithmetic == "i8" for x in report.kernels) >= 2


@pytest.mark.parametrize("mode", ["int8", "int4-weights"])
def test_outliers_move_into_the_weights(mode, device):
    sizes = torch.ones(128).index_fill(0, torch.arange(0, 128, 32), 50)
    model = nn.Linear(128, 64).eval()
    model.weight.data /= sizes if mode == "int8" else 1
    calls = [x * sizes for x in batches(32, 128, count=8)]
    model, x = model.to(device), (torch.randn(32, 128) * sizes).to(device)
    plain, smoothed = quantized(model, x, mode), quantized(model, x, mode, calls, verify=True)
    assert "outliers moved" in layers_of(smoothed)[""].reason
    assert error_of(smoothed, model, x) < 0.8 * error_of(plain, model, x)


def test_a_residual_reads_a_smoothed_input_at_its_own_size(device):
    sizes = torch.ones(32, 1, 1).index_fill(0, torch.tensor([3]), 100)
    model = Parts(lambda m, x: m.conv(y := x.relu()) + y, conv=nn.Conv2d(32, 32, 3, padding=1))
    model.conv.weight.data /= sizes
    model, calls = model.to(device), [x * sizes for x in batches(2, 32, 8, 8, count=9)]
    x = calls.pop().to(device)
    compiled = quantized(model, x, "int8", calls, verify=True)
    assert "outliers moved" in layers_of(compiled)["conv"].reason
    assert relative_error(compiled(x)[:, 4:], model(x).detach()[:, 4:]) < 0.05
    assert error_of(compiled, model, x) < 0.05


@pytest.mark.parametrize("has_bias", [False, True])
def test_the_bias_makes_up_for_rounded_weights_after_a_refit_too(has_bias, device):
    model, other = (nn.Linear(128, 64, has_bias).to(device) for _ in range(2))
    x, *calls = (3 + each.to(device) / 4 for each in batches(64, 128, count=5))
    plain = quantized(model, x, "int4-weights")
    corrected = quantized(model, x, "int4-weights", calls, verify=True)
    assert error_of(corrected, model, x) < 0.2 * error_of(plain, model, x)
    corrected.refit(other.state_dict())
    assert error_of(corrected, other, x) < 0.2 * error_of(plain, model, x)


def test_corrected_projections_are_still_merged():
    layers = {name: nn.Linear(64, 64, bias=name != "k") for name in "qkv"}
    model = Parts(lambda m, x: m.q(x) @ m.v(x).T @ m.k(x), **layers)
    x, *calls = (1 + each for each in batches(32, 64, count=5))
    for mode in ("int8", "fp8"):
        kernels = quantized(model, x, mode, calls, verify=True).report.kernels
        assert sum(kernel.flops > 0 for kernel in kernels) == 3


def test_a_depthwise_layer_is_quantised_after_an_int8_convolution(device):
    depthwise = nn.Conv2d(64, 64, 3, padding=1, groups=64)
    layers = [nn.Conv2d(16, 64, 1), nn.BatchNorm2d(64), nn.ReLU6(), depthwise, nn.ReLU6()]
    model = nn.Sequential(*layers, nn.Conv2d(64, 16, 1)).eval().to(device)
    x, calls = torch.randn(2, 16, 8, 8, device=device), batches(2, 16, 8, 8)
    compiled = quantized(model, x, "int8", calls, verify=True)
    assert [x.activations for x in layers_of(compiled).values()] == ["int8", "uint8", "uint8"]
    assert error_of(compiled, model, x) < 0.05
    assert layers_of(quantized(model, x, "int8-weights"))["3"].weights is None


def test_a_convolution_after_a_doubling_keeps_its_summed_taps():
    def formats(factor, window, mode):
        last = nn.Conv2d(32, 32, window, padding="same")
        model = nn.Sequential(nn.Conv2d(32, 32, 1), nn.Upsample(scale_factor=factor), last)
        calls = batches(1, 32, 6, 6)
        return [
            x.weights for x in layers_of(quantized(model.eval(), calls[0], mode, calls)).values()
        ]

    assert formats(2, 3, "fp8") == ["fp8", None]
    assert formats(2, 1, "fp8") == formats(1.5, 3, "fp8") == ["fp8", "fp8"]
    assert formats(2, 3, "int8-weights") == ["int8", "int8"]


def parallel_block(width):
    """A gated layer and attention side by side, which one layer reads together."""

    def forward(m, x):
        up, gate = m.both(x).chunk(2, -1)
        heads = m.heads(x.tanh()).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return m.last(torch.cat([attended, up * nn.functional.gelu(gate)], -1))

    sizes = {"both": (width, 4 * width), "heads": (width, 3 * width), "last": (3 * width, width)}
    return Parts(forward, **{name: nn.Linear(*size) for name, size in sizes.items()})


def test_a_gate_and_the_parts_of_a_concatenation_store_bytes():
    calls = place(batches(4, 500, 384, count=2), "cpu", torch.bfloat16)
    compiled = quantized(parallel_block(384).bfloat16(), calls[0], "fp8", calls, target="sm_90")
    quantizing = [kernel.tactic for kernel in compiled.report.kernels if "quantize" in kernel.ops]
    assert sorted(quantizing) == ["attention", "gated_product", "generated", "generated"]


@pytest.mark.parametrize("mode", ["int8", "fp8"])
def test_a_gate_and_a_concatenation_agree_with_their_simulation(mode, device):
    model, shape = parallel_block(384).to(device), (4, 500 if device == "cuda" else 20, 384)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    x, *calls = place(batches(*shape), device, dtype)
    report = quantized(model.to(dtype), x, mode, calls, verify=True).report
    assert report.comparison.error < 0.7 * report.quantization.error < 0.07


@pytest.mark.parametrize(("mode", "most_bytes"), [("int8-weights", 1.1), ("int4-weights", 0.65)])
def test_a_tied_embedding_reads_the_narrow_weights(mode, most_bytes, device):
    table, head = nn.Embedding(512, 128), nn.Linear(128, 512, bias=False)
    head.weight = table.weight
    sizes = torch.ones(128).index_fill(0, torch.tensor([5]), 30).to(device)
    model = Parts(lambda m, ids: m.head(m.table(ids) * sizes), table=table, head=head).to(device)
    ids, *calls = torch.randint(512, (5, 32), device=device)
    compiled = quantized(model, ids, mode, calls, verify=True)
    assert device == "cuda" or compiled.report.memory.weights < most_bytes * 512 * 128
    assert ("outliers" in layers_of(compiled)["head"].reason) == (mode == "int4-weights")
    assert 1e-3 < error_of(compiled, model, ids) < 0.15


def test_rows_of_unlike_sizes_get_a_scale_each():
    sizes = torch.ones(1024, 1).index_fill(0, torch.tensor([0]), 30)
    even, uneven = batches(1024, 64), [x * sizes for x in batches(1024, 64)]
    reasons = [
        layers_of(quantized(mlp(depth=1), x[0], "int8", x))["0"].reason for x in (even, uneven)
    ]
    assert reasons == ["a fixed scale", "a scale for each row"]


def test_each_way_to_spell_a_layer_is_taken():
    def forward(m, x):
        x = torch.addmm(x, x, m.first.weight.T * 2)
        return m.normed(x @ m.packed.chunk(2, 1)[1]) @ x.T

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))
    packed = nn.Parameter(torch.randn(64, 128) / 8)
    model = Parts(forward, first=nn.Linear(64, 64), packed=packed, normed=normed)
    sizes = torch.ones(64).index_fill(0, torch.tensor([5]), 30)
    model.first.weight.data /= sizes
    x, *calls = (x * sizes for x in batches(24, 64, count=9))
    compiled = quantized(model, x, "int8", calls, verify=True)
    assert [layer.activations for layer in compiled.report.quantization.layers] == ["int8"] * 3
    assert 1e-3 < error_of(compiled, model, x) < 0.05


@pytest.mark.parametrize(
    ("layer", "shape", "weights", "reason"),
    [
        (lambda: nn.Linear(64, 64), (4, 64), "int8", "few rows"),
        (lambda: nn.Linear(72, 64), (32, 72), "int8", "no multiple of 16"),
        (lambda: nn.Linear(64, 8), (32, 64), None, "too few channels"),
        (lambda: nn.ConvTranspose2d(16, 16, 3), (1, 16, 4, 4), None, "transposed"),
        (lambda: nn.Linear(64, 64).double(), (32, 64), None, "float64"),
    ],
)
@pytest.mark.filterwarnings("ignore:No layer is quantised")
def test_what_would_not_gain_stays_in_floats(layer, shape, weights, reason):
    model = layer().eval()
    x = torch.randn(shape, dtype=model.weight.dtype)
    compiled = quantized(model, x, "int8", [x])
    (found,) = compiled.report.quantization.layers
    assert (found.weights, found.activations) == (weights, None) and reason in found.reason
    assert (error_of(compiled, model, x) < 1e-5) == (weights is None)


def test_a_layer_in_pytorch_stays_in_floats():
    model, x = mlp(depth=3), torch.randn(32, 64)
    options = {"torch_executed_modules": ["2"], "fallback": True, "verify": True}
    compiled = quantized(model, x, "int8", batches(32, 64), **options)
    assert [x.weights for x in layers_of(compiled).values()] == ["int8", None, "int8"]
    assert compiled.report.comparison.error < 1e-3 < error_of(compiled, model, x)


def with_a_sensitive_layer(depth):
    """One weight in each row of layer 2 is huge, and reads a channel that is always zero."""
    model = mlp(depth=depth)
    for layer in model[::2]:
        nn.init.normal_(layer.weight, std=0.2)
    model[0].weight.data[0], model[0].bias.data[0], model[2].weight.data[:, 0] = 0, 0, 50
    return model


@pytest.mark.parametrize("trials", [32, 2])
def test_the_most_sensitive_layer_is_kept_with_one_build(trials, monkeypatch):
    monkeypatch.setattr("cupola.quantize.search._MOST_TRIALS", trials)
    builds, compile = [], cupola._core.compile
    monkeypatch.setattr(
        cupola._core, "compile", lambda *a, **k: builds.append(1) or compile(*a, **k)
    )
    model, x, calls = with_a_sensitive_layer(4), torch.randn(32, 64), batches(32, 64, count=8)
    compiled = build(model, x, quantize="int8", calibration=calls)
    found = compiled.report.quantization
    assert [layer.weights for layer in found.layers] == ["int8", None, "int8", "int8"]
    assert "max_error" in found.layers[1].reason and len(builds) == 1
    held_out = [error_of(compiled, model, calls[index]) for index in (3, 7)]
    assert found.error == pytest.approx(math.hypot(*held_out) / 2**0.5, rel=1e-3)
    assert found.error < 0.1 and found.measured_on == "2 held-out calls"
    assert quantized(model, x, "int8", calls).report.quantization.error > 0.1


def test_a_scale_for_each_row_is_tried_before_floats():
    model, calls = mlp(depth=1), batches(4096, 64)
    fixed = quantized(model, calls[0], "int8", calls).report.quantization
    finer = quantized(
        model, calls[0], "int8", calls, max_error=fixed.error * 0.9
    ).report.quantization
    assert [x.layers[0].reason for x in (fixed, finer)] == ["a fixed scale", "a scale for each row"]


def test_max_error_holds_for_the_engine_and_not_only_its_simulation(monkeypatch):
    simulated = Gauge.of_simulation
    monkeypatch.setattr(Gauge, "of_simulation", lambda *args: simulated(*args) / 10)
    model, x = with_a_sensitive_layer(3), torch.randn(32, 64)
    compiled = build(model, x, quantize="int8-weights")
    assert 0 < error_of(compiled, model, x) < 0.1


def test_a_limit_that_no_layer_meets_gives_the_model_in_floats():
    model, x = mlp(), torch.randn(32, 64)
    with pytest.warns(
        UserWarning, match="No layer is quantised, as any would pass max_error=1e-05"
    ):
        compiled = build(model, x, quantize="int8", max_error=1e-5)
    assert error_of(compiled, model, x) < 1e-5


def test_an_engine_that_is_not_its_simulation_is_not_returned(monkeypatch):
    right = simulation.rounded_weights
    monkeypatch.setattr(simulation, "rounded_weights", lambda *args: right(*args) * 1.02)
    model, x = mlp(), torch.randn(32, 64)
    with pytest.raises(cupola.UnsupportedError, match="As quantised.*fallback=True"):
        quantized(model, x, "int8-weights", verify=True)
    with pytest.warns(UserWarning, match="built again in floats"):
        compiled = quantized(model, x, "int8-weights", verify=True, fallback=True)
    assert error_of(compiled, model, x) < 1e-5 and compiled.report.quantization is None


@pytest.mark.parametrize("mode", ["int8", "fp8"])
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_a_row_that_is_not_finite_gives_no_numbers(mode, is_calibrated, device):
    model, x = mlp().to(device), torch.randn(32, 64, device=device)
    compiled = quantized(model, x, mode, batches(1024, 64) if is_calibrated else None)
    assert compiled.report.quantization.has_fixed_scales == is_calibrated
    clean = compiled(x)
    x[3, 5], x[4, 0] = math.nan, math.inf
    result = compiled(x)
    assert not result[3:5].isfinite().any()
    assert torch.equal(result[5:], clean[5:]) and torch.equal(result[:3], clean[:3])


def test_a_pixel_that_is_not_finite_spoils_what_it_does_in_eager(device):
    model, x = resnet().to(device), torch.randn(3, 3, 32, 32, device=device)
    compiled = quantized(model, x, "int8", batches(2, 3, 32, 32))
    x[1, 0, 4, 4], x[2, 1, 30, 9] = math.nan, -math.inf
    ours, theirs = compiled(x).isnan(), ~model(x).isfinite()
    assert ours[theirs].all() and theirs[1:].flatten(1).any(1).all() and not ours[0].any()


@pytest.mark.parametrize("mode", ["int8", "int4-weights"])
def test_zeros_are_quantised_to_zeros(mode):
    model, x = nn.Linear(128, 32, bias=False).half(), torch.randn(32, 128).half()
    model.weight.data[1], x[2] = 0, 0
    result = quantized(model, x, mode)(x)
    assert result.isfinite().all() and not result[:, 1].any() and not result[2].any()


@pytest.mark.parametrize("mode", ["int8", "int4-weights"])
def test_refit_quantises_the_new_weights(mode, device, tmp_path):
    model, other, x = mlp(128).to(device), mlp(128).to(device), torch.randn(32, 128, device=device)
    cupola.save(quantized(model, x, mode), tmp_path / "model.cupola")
    compiled = cupola.load(tmp_path / "model.cupola")
    compiled.refit(other.state_dict())
    assert torch.equal(compiled(x), quantized(other, x, mode)(x))
    assert compiled.report.quantization.error is None and "not known" in str(compiled.report)


def test_refit_keeps_the_calibration_and_says_so():
    model, x = resnet(), torch.randn(2, 3, 8, 8)
    compiled = quantized(model, x, "int8", batches(8, 3, 8, 8))
    for weight in model.parameters():
        weight.data *= 1 + 0.2 * torch.randn_like(weight)
    before = error_of(compiled, model, x)
    with pytest.warns(UserWarning, match="calibrated for the old weights"):
        compiled.refit(model.state_dict())
    assert error_of(compiled, model, x) < 0.08 < 0.2 < before


def test_a_file_keeps_the_bits_and_the_report_and_is_planned_again(tmp_path):
    model, x, calls = resnet(), torch.randn(2, 3, 8, 8), batches(2, 3, 8, 8)
    compiled = quantized(model, x, "int8", calls)
    cupola.save(compiled, tmp_path / "cpu.cupola")
    loaded = cupola.load(tmp_path / "cpu.cupola")
    assert torch.equal(loaded(x), compiled(x))
    assert loaded.report.quantization == compiled.report.quantization
    assert "int8, 4 of 6 layers; error" in str(loaded.report)
    assert all(name in loaded.report.table() for name in layers_of(loaded))
    assert json.loads(loaded.report.to_json())["quantization"]["max_error"] is None

    model, x = mlp(depth=1), torch.randn(32, 64)
    cupola.save(quantized(model, x, "int8", [x], target="sm_80"), tmp_path / "gpu.cupola")
    with pytest.warns(UserWarning, match="planned again"):
        loaded = cupola.load(tmp_path / "gpu.cupola", "cpu")
    assert error_of(loaded, model, x) == pytest.approx(loaded.report.quantization.error, rel=0.02)


def test_dynamic_sizes_and_their_cases_share_one_calibration(device):
    model = Parts(lambda m, x: m.mlp(x) if x.shape[0] > 20 else -m.mlp(x), mlp=mlp()).to(device)
    rows = cupola.Input(min_shape=(2, 64), opt_shape=(32, 64), max_shape=(48, 64))
    calls = [torch.randn(count, 64) for count in (48, 7, 30, 40)]
    compiled = quantized(model, rows, "int8", calls, verify=True)
    assert len(compiled.report.cases) == 2
    for count in (2, 21, 48):
        assert 1e-3 < error_of(compiled, model, torch.randn(count, 64, device=device)) < 0.05


def test_state_is_left_as_it_was():
    model = Parts(lambda m, x: m.total.add_(m.mlp(x)) * 1, mlp=mlp())
    model.register_buffer("total", torch.zeros(32, 64))
    x = torch.randn(32, 64)
    compiled = quantized(model, x, "int8", batches(32, 64), verify=True)
    assert not model.total.any() and not compiled.total.any()
    assert 1e-3 < error_of(compiled, model, x) < 0.05


def test_precision_governs_the_rest(device):
    model, x = resnet().to(device), torch.randn(2, 3, 16, 16, device=device)
    compiled = quantized(model, x, "int8", batches(2, 3, 16, 16), precision="fp16", verify=True)
    assert {"f16", "i8"} <= {kernel.arithmetic for kernel in compiled.report.kernels}
    assert error_of(compiled, model, x) < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int4"}, "quantize must be None or one of 'int8'"),
        ({"quantize": True}, "quantize must be"),
        ({"quantize": "int8", "max_error": 0}, "max_error must be a positive number"),
        ({"quantize": "int8", "max_error": "5%"}, "max_error must be"),
        ({"quantize": "int8", "max_error": math.nan}, "max_error must be"),
        ({"calibration": [torch.ones(1)]}, "no use without quantize"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(cupola.InputError, match=message):
        build(mlp(), torch.randn(32, 64), **options)
