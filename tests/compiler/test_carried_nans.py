"""ModelOpt's INT8 layers multiply integers, and still give NaN exactly where eager does."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import modelopt
from support.harness import Parts, build
from support.quantized import Layer, assert_exact, check_exact
from torch import nn, randn


class Quantized(nn.Module):
    """Its scales are powers of two, so that eager is exact."""

    def __init__(self, *shape, **options):
        super().__init__()
        self.layer, self.amax = Layer(*shape, **options), nn.Buffer(torch.tensor(127 / 32))

    def forward(self, x):
        return self.layer(modelopt.int8(x, self.amax))


def with_nans(*shape):
    """The first example has none, and the others one each: in a corner, and anywhere."""
    x = randn(3, *shape)
    x[1].view(-1)[-1] = x[2].view(-1)[torch.randint(x[0].numel(), ())] = torch.nan
    return x


def searches(compiled):
    return sum("ne" in kernel.ops for kernel in compiled.report.kernels)


def assert_integers(compiled):
    assert {kernel.arithmetic for kernel in compiled.report.kernels} == {"i8", ""}


def block(draw):
    window, stride = draw.choice([1, 2, 3, 3, 5]), draw.choice([1, 1, 2])
    options = {"stride": stride, "padding": draw.randint(0, 2), "dilation": draw.choice([1, 1, 2])}
    same = Quantized(4, 4, 3, 3, padding=1)
    choices = [
        Quantized(4, 4, window, window, **options),
        Quantized(4, 1, window, window, groups=4, **options),
        Parts(lambda m, x: (m.same(x) + x).relu(), same=same),
        Parts(lambda m, x: F.leaky_relu(m.same(F.pad(x, (0, 1, 2, 0))), 0.25), same=same),
        Parts(lambda m, x: m.same(F.max_pool2d(x, 3, stride, 1, ceil_mode=True)), same=same),
        Parts(lambda m, x: m.same(x) * x.amax((2, 3), keepdim=True).clamp(0, 1), same=same),
        Parts(lambda m, x: m.same(x[:, :, 1:].transpose(2, 3)), same=same),
        Parts(
            lambda m, x: m.after(torch.cat([m.same(x), x], 1)),
            same=same,
            after=Quantized(4, 8, 1, 1),
        ),
    ]
    return draw.choice([*choices, choices[0]])


@pytest.mark.parametrize("seed", range(12))
def test_random_networks(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    first = Quantized(4, 3, 3, 3, stride=draw.choice([1, 2]), padding=draw.randint(0, 1))
    body = nn.Sequential(first, *(block(draw) for _ in range(4)))
    model = Parts(lambda m, x: (y := m.body(x), y.amax((2, 3))), body=body)
    compiled = check_exact(model, [with_nans(3, draw.randint(60, 63), draw.randint(60, 63))], "cpu")
    assert_integers(compiled)
    assert searches(compiled) == 1


def residual_network():
    def forward(m, x):
        x = F.max_pool2d(m.stem(x).relu(), 3, 2, 1)
        x = (m.second(m.first(x).relu()) + x).relu()
        x = (m.halving(x) + m.projection(x)).relu()
        return m.head(x.amax((2, 3)))

    return Parts(
        forward,
        stem=Quantized(16, 3, 7, 7, stride=2, padding=3),
        first=Quantized(16, 16, 3, 3, padding=1),
        second=Quantized(16, 16, 3, 3, padding=1),
        halving=Quantized(32, 16, 3, 3, stride=2, padding=1),
        projection=Quantized(32, 16, 1, 1, stride=2),
        head=Quantized(10, 32),
    )


def test_a_residual_network_marks_each_image_and_no_pixels(device):
    compiled = check_exact(residual_network(), [with_nans(3, 32, 32)], device)
    assert_integers(compiled)
    assert searches(compiled) == 1
    assert sum(kernel.ops.count("pool") for kernel in compiled.report.kernels) == 1


def test_large_windows_and_dynamic_sizes(device):
    model = nn.Sequential(*(Quantized(4, 4, 5, 5, padding=2, stride=n) for n in (2, 1, 1)))
    sizes = {axis: torch.export.Dim(f"size{axis}", min=8, max=99) for axis in (2, 3)}
    compiled = check_exact(model, [with_nans(4, 40, 41)], device, dynamic_shapes=[sizes])
    assert_exact(compiled, model, [with_nans(4, 9, 64)], device)


def test_a_norm_marks_its_own_rows(device):
    def forward(m, x):
        return x + m.down(F.gelu(m.up(F.layer_norm(x, [32]))))

    model, x = Parts(forward, up=Quantized(64, 32), down=Quantized(32, 64)), with_nans(5, 32)
    x[0, 1, 2] = torch.inf
    expected = model(x)
    compiled = build(model.to(device), [x.to(device)])
    assert_integers(compiled)
    assert len(compiled.report.kernels) == 3
    torch.testing.assert_close(
        compiled(x.to(device)).cpu(), expected, rtol=0, atol=0.03, equal_nan=True
    )


class Encoder(nn.Module):
    def __init__(self, is_causal):
        super().__init__()
        self.is_causal, self.norm = is_causal, nn.LayerNorm(32)
        self.heads, self.last = Quantized(96, 32), Quantized(32, 32)

    def forward(self, x, mask):
        heads = self.heads(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(*heads, mask, is_causal=self.is_causal)
        return self.norm(x + self.last(y.transpose(1, 2).flatten(2)))


@pytest.mark.parametrize("is_causal", [False, True])
def test_marks_go_through_attention_and_norms(is_causal, device):
    def forward(m, x, mask):
        x = F.layer_norm(x, [32])
        for block in m.blocks:
            x = block(x, None if is_causal else mask[:, None, None])
        return x

    model = Parts(forward, blocks=nn.ModuleList(Encoder(is_causal) for _ in range(2)))
    x, mask = randn(3, 6, 32), torch.arange(6) < torch.tensor([[4], [5], [6]])
    x[1, 0, 3] = torch.nan
    expected = model(x, mask)
    compiled = build(model.to(device), inputs := [x.to(device), mask.to(device)])
    assert is_causal or searches(compiled) == 1
    actual = compiled(*inputs).cpu()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.1, equal_nan=True)


def test_a_float_layer_before_them_needs_only_its_input_searched():
    def forward(m, x):
        tokens = m.first(x.masked_fill(x.abs() == torch.inf, torch.nan))
        return m.second(torch.cat([m.token.expand(3, 1, 8), tokens], 1))

    first, token = nn.Linear(4, 8, bias=False), nn.Parameter(randn(8))
    first.weight.data = torch.eye(8, 4)
    model, x = Parts(forward, first=first, second=Quantized(8, 8), token=token), with_nans(5, 4)
    x[0, 1, 2] = -torch.inf
    assert searches(check_exact(model, [x], "cpu")) == 1


def test_marks_that_repeat_go_through_a_concatenation_and_a_reshape():
    def forward(m, x):
        y = m.first(x).amax(1, keepdim=True).expand(-1, 4, -1)
        return m.second(modelopt.int8(torch.cat([y, -y], 2), m.first.amax).flatten(0, 1))

    check_exact(Parts(forward, first=Quantized(4, 4), second=Layer(4, 8)), [with_nans(4, 4)], "cpu")


def test_nans_from_between_the_layers():
    def forward(m, x, other):
        return m.second(m.first(x).relu() + other), m.third(m.first(x).sqrt().clamp(0, 0))

    model = Parts(forward, **{name: Quantized(2, 2) for name in ("first", "second", "third")})
    assert_integers(check_exact(model, [with_nans(9, 2), with_nans(9, 2).flip(0)], "cpu"))


@pytest.mark.parametrize("spoilt", ["weight", "bias"])
def test_refit_follows_weights_that_are_nan(spoilt):
    def forward(m, x):
        weight = modelopt.int8(m.weight, m.amax)
        return m.last(F.linear(modelopt.int8(x, m.amax), weight, m.bias))

    weight, bias = nn.Parameter(randn(8, 8)), nn.Parameter(torch.zeros(8))
    amax = nn.Buffer(torch.tensor(127 / 32))
    model = Parts(forward, weight=weight, bias=bias, amax=amax, last=Quantized(4, 8))
    compiled = check_exact(model, [x := with_nans(8)], "cpu")
    assert_integers(compiled)
    getattr(model, spoilt).data[3] = torch.nan
    compiled.refit(model.state_dict())
    assert compiled(x).isnan().all()
