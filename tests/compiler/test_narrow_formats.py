"""Layers in FP8 and weights of four bits: what they run as, how they are stored, and their life
after compiling."""

import pytest
import torch
import torch.nn.functional as F
from support import modelopt
from support.harness import Parts, build, relative_error
from support.narrow_layers import FourBits, Fp8Layer, coarse
from support.quantized import assert_exact, check_exact
from torch import nn, randn

import cupola


def arithmetic(compiled):
    return [kernel.arithmetic for kernel in compiled.report.kernels if kernel.arithmetic]


@pytest.mark.parametrize(
    ("shape", "options", "given", "is_fp8"),
    [
        ((40, 96), {}, (2, 7, 96), True),
        ((24, 16, 3, 3), {"padding": 1, "stride": 2}, (2, 16, 9, 8), True),
        ((16, 1, 3, 3), {"padding": 1, "groups": 16}, (2, 16, 9, 8), False),
    ],
    ids=["linear", "convolution", "depthwise"],
)
def test_fp8_layers_keep_nans(shape, options, given, is_fp8, device):
    x = coarse(*given)
    x.view(-1)[100] = torch.nan
    compiled = check_exact(Fp8Layer(*shape, **options), [x], device)
    assert (arithmetic(compiled) == ["e4m3"]) == is_fp8


def test_fp8_layers_are_not_rewritten_as_floats():
    def forward(m, x):
        return (m.first(x) + m.second(x)).mean((2, 3))

    model = Parts(forward, first=Fp8Layer(8, 16, 1, 1), second=Fp8Layer(8, 16, 3, 3, padding=1))
    compiled = check_exact(model, [coarse(1, 16, 8, 8)], "cpu")
    assert arithmetic(compiled) == ["e4m3"] * 2


@pytest.mark.parametrize(
    ("layer", "bytes_each"),
    [
        (lambda: Fp8Layer(64, 256), 1),
        (lambda: FourBits(64, 256, 128), 0.5),
        (lambda: FourBits(64, 256, 256, torch.uint8), 0.5),
    ],
    ids=["fp8", "int4", "uint4"],
)
def test_saving_refitting_and_dynamic_rows(layer, bytes_each, device, tmp_path):
    rows = torch.export.Dim("rows", min=1, max=300)
    compiled = check_exact(layer(), [coarse(5, 256)], device, dynamic_shapes=[{0: rows}])
    assert compiled.report.memory.weights < (bytes_each + 0.1) * 64 * 256
    cupola.save(compiled, tmp_path / "model.cupola")
    loaded, other = cupola.load(tmp_path / "model.cupola"), layer()
    loaded.refit(other.state_dict())
    for count in (1, 130):
        assert_exact(loaded, other, [coarse(count, 256)], device)


def test_a_file_holds_four_bits_a_weight(tmp_path):
    cupola.save(build(FourBits(512, 1024, 128), [coarse(1, 1024)]), tmp_path / "model.cupola")
    assert (tmp_path / "model.cupola").stat().st_size < 0.65 * 512 * 1024


def test_refit_follows_weights_that_outgrow_four_bits():
    model, x = FourBits(8, 64, 32), coarse(3, 64)
    compiled = check_exact(model, [x], "cpu")
    model.values[-1, -1] = 8
    compiled.refit(model.state_dict())
    assert_exact(compiled, model, [x], "cpu")
    assert_exact(build(model, [x]), model, [x], "cpu")


@pytest.mark.parametrize(("depth", "group"), [(33, 11), (30, 5), (2, 2)])
def test_four_bits_of_awkward_sizes(depth, group, device):
    check_exact(FourBits(7, depth, group), [coarse(3, depth)], device)


@pytest.mark.parametrize("rows", [2, 200])
def test_four_bits_in_half_precision(rows, device):
    model, x = FourBits(96, 256, 64).to(device, torch.float16), randn(rows, 256).half().to(device)
    compiled = build(model, [x], optimization_level=int(device == "cuda"))
    assert compiled.report.memory.weights < 0.6 * 96 * 256
    assert relative_error(compiled(x), model(x)) < 2e-3


def test_modelopt_s_four_bits_are_packed(device):
    def forward(m, x):
        return F.linear(x, modelopt.int4(m.weight.view(-1, 128), m.amax).view(m.weight.shape))

    amax = nn.Buffer(7 / 2.0 ** torch.randint(1, 3, (128, 1)))
    model = Parts(forward, weight=nn.Parameter(randn(64, 256)), amax=amax)
    assert check_exact(model, [coarse(5, 256)], device).report.memory.weights < 0.6 * 64 * 256


def test_a_tied_table_of_four_bits_is_stored_once(device):
    def forward(m, ids):
        return m.layer(F.embedding(ids, m.layer.weight()))

    model = Parts(forward, layer=FourBits(200, 128, 128))
    compiled = check_exact(model, [torch.tensor([3, 199])], device)
    assert compiled.report.memory.weights < 0.6 * 200 * 128


def test_refit_takes_no_other_floats_for_fp8():
    weight = nn.Buffer(coarse(8, 16).to(torch.float8_e4m3fn))
    compiled = build(Parts(lambda m, x: F.linear(x, m.weight.float()), weight=weight), [randn(16)])
    with pytest.raises(cupola.InputError, match=r"torch\.float32, not torch\.float8_e4m3fn"):
        compiled.refit({"weight": randn(8, 16)})


def test_a_gpu_without_fp8_is_refused_its_products_alone():
    x = coarse(4, 64)
    with pytest.raises(cupola.UnsupportedError, match=r"sm_89 or later, and the target is sm_80"):
        build(Fp8Layer(16, 64), [x], target="sm_80")
    weight = nn.Buffer(coarse(64, 64).to(torch.float8_e4m3fn))
    model = Parts(lambda m, x: F.linear(x, m.weight.float()), weight=weight)
    assert build(model, [x], target="sm_75").report.memory.weights == 64 * 64
