"""The tensor-core templates on seeded layers of awkward sizes.

Without a GPU they are chosen and compiled. On one, every candidate that the tuner tries must be
right, not only the winner.
"""

import pytest
import torch
from support import products
from support.harness import assert_matches, build, check, place
from support.tuning import assert_all_right
from torch import nn, randn

import cupola

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
CASES = (
    [(products.convolution, seed) for seed in range(12)]
    + [(products.inverted_residual, seed) for seed in range(12)]
    + [
        (family, seed)
        for family in (products.stem, products.pooled_stem, products.normed, products.gate)
        for seed in range(6)
    ]
    + [
        (family, seed)
        for family in (products.linear, products.batched, products.siblings, products.deep)
        for seed in range(3)
    ]
)


class ChannelsLast(nn.Module):
    def forward(self, image):
        return image.flatten(2).mT


def tactics(model, inputs, target="sm_90", dtype=torch.float16, **options):
    model, inputs = model.eval().to(dtype), place(inputs, "cpu", dtype)
    compiled = build(model, inputs, target=target, precision="tf32", **options)
    return [kernel.tactic for kernel in compiled.report.kernels]


def stem():
    return nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), ChannelsLast())


def mobile_block():
    layers = [nn.Conv2d(24, 144, 1), nn.ReLU6(), nn.Conv2d(144, 144, 3, padding=1, groups=144)]
    return products.Block(*layers, nn.ReLU6(), nn.Conv2d(144, 24, 1))


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_89", "sm_90", "sm_120"])
def test_neighbouring_layers_share_a_kernel(target):
    assert tactics(mobile_block(), [randn(1, 56, 56, 24)], target) == ["inverted_residual"]
    assert tactics(*products.case(products.normed, 1), target) == ["normed_product"]
    assert tactics(*products.case(products.siblings, 0), target) == ["sibling_products"]
    assert tactics(stem(), [randn(1, 3, 224, 224)], target) == ["product"]
    assert tactics(*products.case(products.gate, 1), target) == ["excite"]
    assert tactics(*products.case(products.pooled_stem, 3), target) == ["pooled_stem"]


@pytest.mark.parametrize("seed", [0, 1])
def test_without_clusters_a_second_kernel_adds_up_a_split_depth(seed):
    assert tactics(*products.case(products.deep, seed), "sm_89") == ["split_product", "generated"]


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_other_dtypes_keep_the_templates(dtype):
    assert tactics(mobile_block(), [randn(1, 56, 56, 24)], dtype=dtype) == ["inverted_residual"]
    assert tactics(*products.case(products.siblings, 0), dtype=dtype) == ["sibling_products"]
    assert tactics(stem(), [randn(1, 3, 224, 224)], dtype=dtype) == ["product"]


def test_a_dynamic_batch_keeps_the_templates():
    spec = cupola.Input(
        min_shape=(1, 56, 56, 24), opt_shape=(1, 56, 56, 24), max_shape=(4, 56, 56, 24)
    )
    assert tactics(mobile_block(), [spec]) == ["inverted_residual"]


@pytest.mark.parametrize("columns", [256, 264])
def test_a_float16_norm_folds_into_weights_of_any_width(columns):
    model = nn.Sequential(nn.LayerNorm(768), nn.Linear(768, columns))
    nn.init.uniform_(model[0].weight, 0.5, 2)
    assert tactics(model, [randn(64, 768)]) == ["normed_product"]


def test_tf32_does_not_round_rows_before_they_are_centred():
    assert "normed_product" not in tactics(*products.case(products.normed, 0), dtype=torch.float32)


def test_an_expansion_that_something_else_reads_is_stored():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rest = mobile_block().layers[:2], mobile_block().layers[2:]

        def forward(self, x):
            expanded = self.first(x.movedim(-1, 1))
            return self.rest(expanded).movedim(1, -1), expanded.movedim(1, -1)

    assert tactics(Shared(), [randn(1, 56, 56, 24)]) == ["product", "inverted_residual"]


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "seed"), CASES)
def test_every_candidate_is_right(family, seed, tried):
    model, inputs = products.case(family, seed)
    dtype = DTYPES[seed % 3]
    if dtype == torch.float32:  # Eager may ignore TF32 on small layers, so it sets no bound.
        model, inputs = model.cuda(), place(inputs, "cuda")
        compiled = build(model, inputs, precision="tf32", optimization_level=2)
        expected = model.double()(*place(inputs, "cuda", torch.float64))
        torch.testing.assert_close(
            compiled(*inputs), expected, check_dtype=False, rtol=2e-3, atol=2e-3
        )
    else:
        check(model, inputs, "cuda", dtype, optimization_level=2)
    assert_all_right(tried())


@pytest.mark.gpu
def test_the_widest_candidates_have_registers_enough(tried):
    model = nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 3072))
    check(model, [randn(4096, 768)], "cuda", torch.float16, optimization_level=1)
    model = nn.Sequential(nn.Linear(240, 10), nn.SiLU(), nn.Linear(10, 240))
    check(model, [randn(1, 240)], "cuda", torch.float16, optimization_level=2)
    assert_all_right(tried())


def test_a_norm_is_right_on_rows_far_from_zero(device):
    model = nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 96))
    x = randn(40, 768) + torch.tensor([0, 10, -100, 300]).repeat(10)[:, None]
    x[0, 0], x[1] = 2000, 60000 * x[1].sign() * randn(768).sign()
    check(model, [x], device, torch.float16)


@pytest.mark.parametrize("layer", [mobile_block, lambda: nn.Conv2d(3, 16, 3, 2, 1)])
def test_a_nan_reaches_only_the_windows_that_hold_it(layer, device):
    model = layer()
    x = randn(1, 3, 40, 40) if isinstance(model, nn.Conv2d) else randn(1, 30, 30, 24)
    x[0, 2, 11, 13] = torch.nan
    model, x = model.eval().to(device, torch.float16), x.to(device, torch.float16)
    expected = build(model, [x])(x).isnan().cpu()
    assert torch.equal(expected, model.cpu().double()(x.cpu().double()).isnan())


def test_fused_blocks_are_right_at_every_image_size(device):
    gate = products.case(products.gate, 1)[0].layers
    channels = gate[0].in_channels

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(
                nn.Conv2d(3, 24, 7, 2, 3),
                nn.ReLU(),
                *mobile_block().layers,
                nn.Conv2d(24, channels, 1),
                nn.SiLU(),
                nn.Conv2d(channels, channels, 5, 2, 2, groups=channels),
            )
            self.gate = gate

        def forward(self, image):
            features = self.body(image)
            return features * self.gate(features.mean((2, 3), keepdim=True))

    model = Network().eval().to(device, torch.float16)
    spec = cupola.Input(
        min_shape=(1, 3, 17, 17), opt_shape=(2, 3, 112, 112), max_shape=(3, 3, 130, 130)
    )
    compiled = build(model, [spec])
    for shape in [(1, 3, 17, 130), (3, 3, 61, 18), (2, 3, 112, 112)]:
        assert_matches(compiled, model, [randn(shape).to(device, torch.float16)])


@pytest.mark.gpu
def test_a_wide_range_has_a_variant_for_large_sizes():
    model = nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512))
    model = model.eval().cuda().half()
    spec = cupola.Input(min_shape=(1, 512), opt_shape=(64, 512), max_shape=(4096, 512))
    compiled = build(model, [spec], optimization_level=1)
    for rows in (1, 64, 256, 257, 4096):
        assert_matches(compiled, model, [randn(rows, 512).cuda().half()])


@pytest.mark.gpu
def test_overlapped_kernels_give_the_bits_of_serial_ones():

    model = nn.Sequential(
        nn.Conv2d(3, 24, 7, 2, 3),
        *mobile_block().layers,
        *mobile_block().layers,
        nn.Conv2d(24, 256, 3, 2, 1),
        nn.MaxPool2d(2),
        nn.Conv2d(256, 256, 3, padding=1),
        ChannelsLast(),
        *(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(2)),
    )
    x = randn(1, 3, 96, 96).cuda().half()
    compiled = build(model.eval().cuda().half(), [x])
    compiled(x)
    serial = torch.cuda.CUDAGraph()  # In a caller's graph, kernels are launched one by one.
    with torch.cuda.graph(serial):
        expected = compiled(x)
    for _ in range(500):
        x.normal_()
        serial.replay()
        assert torch.equal(compiled(x), expected)
