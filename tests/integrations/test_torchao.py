"""Models that torchao has quantised: by its tensor subclasses, and by PT2E."""

import pytest
import torch
from support.harness import Function, build, relative_error
from support.quantized import check_exact
from torch import nn, randn

from cupola import torch_tensorrt
from cupola.backend import backend

ao = pytest.importorskip("torchao.quantization")

BOUND = 0.05  # Several times bfloat16's error, and far from that of other weights.
CONFIGS = {
    "weights": ao.Int8WeightOnlyConfig(),
    "dynamic": ao.Int8DynamicActivationInt8WeightConfig(),
    "float8 weights": ao.Float8WeightOnlyConfig(),
    "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(64)),
    "asymmetric int4": ao.IntxWeightOnlyConfig(
        torch.int4, ao.PerGroup(64), ao.MappingType.ASYMMETRIC
    ),
    "dynamic int4": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(64)),
}
GPU_CONFIGS = {
    "float8": ao.Float8DynamicActivationFloat8WeightConfig(),
    "float8 rows": ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
    "tiled int4": ao.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d"),
}


@pytest.fixture(autouse=True)
def _inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def quantized(config, device, dtype=torch.bfloat16):
    model = nn.Sequential(nn.Linear(256, 128), nn.GELU(), nn.Linear(128, 64))
    ao.quantize_(model.eval().to(device, dtype), (CONFIGS | GPU_CONFIGS)[config])
    return model


def arithmetic(compiled):
    return {kernel.arithmetic for kernel in compiled.report.kernels} - {""}


def check_narrow_and_refitted(config, device, product, bytes_each):
    model, x = quantized(config, device), randn(40, 256).to(device, torch.bfloat16)
    compiled = build(model, [x], verify=True)
    assert arithmetic(compiled) == {product}
    assert compiled.report.memory.weights < (bytes_each + 0.1) * (256 * 128 + 128 * 64)
    assert relative_error(compiled(x), model(x)) < BOUND
    other = quantized(config, device)
    compiled.refit(other.state_dict())
    assert relative_error(compiled(x), other(x)) < BOUND


@pytest.mark.parametrize("config", CONFIGS)
def test_tensors_stay_narrow_and_can_be_refitted(config, device):
    product = "i8" if config == "dynamic" else "bf16"
    check_narrow_and_refitted(config, device, product, 0.5 if "int4" in config else 1)


@pytest.mark.gpu
@pytest.mark.parametrize("config", GPU_CONFIGS)
def test_those_that_need_a_gpu(config):
    if "int4" in config:  # It pads both layers to a depth of 1024.
        check_narrow_and_refitted(config, "cuda", "bf16", 2.6)
    else:
        check_narrow_and_refitted(config, "cuda", "e4m3", 1)


def test_float8_activations_on_the_cpu():
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    model, x = nn.Linear(256, 64).bfloat16(), randn(40, 256).bfloat16()
    whole = {"granularity": ao.PerTensor(), "mm_config": Float8MMConfig()}
    activations = QuantizeTensorToFloat8Kwargs(**whole)
    weight = ao.Float8Tensor.from_hp(model.weight, act_quant_kwargs=activations, **whole)
    model.weight = nn.Parameter(weight, requires_grad=False)
    compiled = build(model, [x], verify=True)
    assert arithmetic(compiled) == {"e4m3"}
    assert relative_error(compiled(x), model(x)) < 0.01


def test_pt2e_s_ops_for_float8(device):
    def quantize(x, scales):
        q = torch.ops.torchao.quantize_affine_float8_non_decomposed(x, scales, torch.float8_e5m2)
        return torch.ops.torchao.dequantize_affine_float8_non_decomposed(q, scales, torch.float32)

    for blocks in ([], [6, 1], [2, 4]):
        check_exact(Function(quantize), [randn(6, 16) * 1e4, torch.rand(blocks)], device)


@pytest.mark.parametrize(
    ("config", "freeze"),
    [("weights", False), ("weights", True), ("float8 weights", False), ("int4", False)],
)
def test_torch_compile_follows_other_weights(config, freeze, device):
    x = randn(3, 256).to(device, torch.bfloat16)
    options = {"freeze": freeze, "optimization_level": 0, "verify": False, "fallback": False}
    for model in (quantized(config, device), quantized(config, device)):
        compiled = torch.compile(model, backend=backend, options=options)
        assert relative_error(compiled(x), model(x)) < BOUND
    model.load_state_dict(quantized(config, device).state_dict())
    assert relative_error(compiled(x), model(x)) < BOUND


@pytest.mark.usefixtures("drop_in")
@pytest.mark.parametrize("assign", [False, True])
def test_the_mutable_module_follows_other_weights(assign):
    model, x = quantized("weights", "cpu"), randn(3, 256).bfloat16()
    mutable = torch_tensorrt.MutableTorchTensorRTModule(model, optimization_level=0)
    for _ in range(2):
        assert relative_error(mutable(x), model(x)) < BOUND
        model.load_state_dict(quantized("weights", "cpu").state_dict(), assign=assign)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU())
        self.second, self.head = nn.Conv2d(16, 16, 3, padding=1), nn.Linear(16, 10)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.first(x), 2)
        return self.head((self.second(x) + x).relu().mean((2, 3)))


def test_pt2e(device):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    x, quantizer = randn(2, 3, 32, 32), x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config())
    program = torch.export.export(Residual().eval(), (x,), strict=True)  # The quantiser needs that.
    observed = prepare_pt2e(program.module(), quantizer)
    observed(x)
    model = convert_pt2e(observed)
    expected = model(x)  # On a GPU, eager would round to TF32.
    model, x = model.to(device), x.to(device)
    compiled = build(model, [x], verify=True)
    assert arithmetic(compiled) == {"i8"}
    assert relative_error(compiled(x), expected) < 0.01
