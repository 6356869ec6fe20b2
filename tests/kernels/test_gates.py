"""Two layers on one input that meet element by element, as one product."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.harness import Parts, assert_matches, build, check, place, relative_error
from support.tuning import assert_all_right
from torch import nn, randn

import cupola


def swiglu(depth, width, *, bias=False):
    return Parts(
        lambda m, x: F.silu(m.gate(x)) * m.up(x),
        gate=nn.Linear(depth, width, bias),
        up=nn.Linear(depth, width, bias),
    )


def geglu(depth, width):
    def forward(m, x):
        up, gate = m.both(x).chunk(2, -1)
        return up * F.gelu(gate)

    return Parts(forward, both=nn.Linear(depth, 2 * width))


def tactics(model, inputs, target="sm_90"):
    compiled = build(model.half(), place(inputs, "cpu", torch.float16), target=target)
    return [kernel.tactic for kernel in compiled.report.kernels]


@pytest.mark.parametrize(
    ("layer", "rows", "target"),
    [
        (swiglu, 2048, "sm_90"),
        (geglu, 2048, "sm_90"),
        (swiglu, 100, "sm_90"),
        (geglu, 100, "sm_89"),
        (swiglu, 100, "sm_75"),
    ],
)
def test_a_gate_is_one_kernel(layer, rows, target):
    assert tactics(layer(512, 2560), [torch.empty(rows, 512)], target) == ["gated_product"]


def test_halves_are_not_left_to_the_next_layer():
    model = nn.Sequential(geglu(320, 1280), nn.Linear(1280, 320))
    assert tactics(model, [torch.empty(512, 320)], "sm_89") == ["gated_product", "product"]


def test_halves_that_are_scaled_and_read_again(device):
    def forward(m, x, rows):
        up, gate = (m.both(x) * rows + x[:, :1]).chunk(2, -1)
        return up * gate.sigmoid(), gate

    model = Parts(forward, both=nn.Linear(264, 1040))
    check(model, [randn(40, 264), randn(40, 1)], device, torch.float16)


def random_gate(seed):
    """It has a residual, and for odd seeds a second result. Every third input lies transposed."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    depth, width = draw.choice([40, 200, 1000]), draw.choice([24, 50, 136, 264])
    rows = draw.choice([40, 72, 197])

    def forward(m, x, skip):
        x = x.mT if seed % 3 == 0 else x
        gate = F.silu(m.gate(x))
        return (m.up(x) * gate + skip, gate)[: 1 + seed % 2]

    layers = {name: nn.Linear(depth, width, draw.random() < 0.6) for name in ("gate", "up")}
    x = randn(depth, rows) if seed % 3 == 0 else randn(rows, depth)
    return Parts(forward, **layers), [x, randn(rows, width)]


def forms_of_gates(candidates):
    assert_all_right(candidates)
    gates = (each for each in candidates if each["tactic"] == "gated_product")
    return {each["config"]["tilings"][0]["form"] for each in gates}


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2))
def test_every_candidate_is_right(seed, tried):
    check(*random_gate(seed), "cuda", torch.float16, optimization_level=2)
    assert forms_of_gates(tried())


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [200, 6000])
def test_tf32(rows):
    model, x = swiglu(264, 1040).cuda(), randn(rows, 264).cuda()
    compiled = build(model, [x], precision="tf32")
    assert relative_error(compiled(x), model.double()(x.double()).detach()) < 1.5e-3


@pytest.mark.gpu
@pytest.mark.parametrize(("depth", "width"), [(128, 1032), (1032, 1400)])
def test_large_gates_of_any_number_of_rows(depth, width, tried):
    model = Parts(lambda m, x, skip: m.gate(x) + skip, gate=swiglu(depth, width, bias=True))
    model = model.cuda().half()
    specs = [
        cupola.Input(min_shape=(1, size), opt_shape=(9000, size), max_shape=(9000, size))
        for size in (depth, width)
    ]
    compiled = build(model, specs, optimization_level=1)
    assert forms_of_gates(tried())
    for rows in (1, 777):
        inputs = place([randn(rows, depth), randn(rows, width)], "cuda", torch.float16)
        assert_matches(compiled, model, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [swiglu, geglu])
def test_live_weights_are_read_where_they_lie(layer):
    model, x = layer(512, 1024).cuda().half(), randn(300, 512).cuda().half()
    compiled = build(model, [x], _live=list(model.parameters()))
    assert [kernel.tactic for kernel in compiled.report.kernels] == ["gated_product"]
    for _ in range(2):
        assert_matches(compiled, model, [x])
        for parameter in model.parameters():
            parameter.data.neg_()
