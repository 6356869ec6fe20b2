"""Folds into weights give way where they would lose accuracy or range."""

import pytest
import torch
from support.harness import Function, assert_matches, build, check
from torch import nn, randn


class Scaled(nn.Module):
    def __init__(self, scale, layer=None):
        super().__init__()
        self.layer = layer or nn.Linear(256, 64, bias=False)
        self.scale = nn.Parameter(torch.ones(64) * scale)

    def forward(self, x):
        return self.layer(x) * self.scale


def normed(variance=1.0):
    model = nn.Sequential(nn.Conv2d(16, 32, 3, bias=False), nn.BatchNorm2d(32), nn.ReLU())
    model[1].running_var.fill_(variance)
    return model.eval().requires_grad_(False)


def is_folded(compiled):
    return all("mul" not in kernel.ops for kernel in compiled.report.kernels)


@pytest.mark.parametrize("narrowed", [False, True], ids=["f16", "narrowed"])
@pytest.mark.parametrize(("scale", "folds"), [(0.1, True), (1e-4, False), (1e-6, False)])
def test_small_scale(scale, folds, narrowed, device):
    options = {"precision": "fp16"} if narrowed else {"dtype": torch.float16}
    assert is_folded(check(Scaled(scale), [randn(16, 256) * 300], device, **options)) == folds


def test_small_channels_that_the_next_layer_magnifies(device):
    model = nn.Sequential(Scaled(torch.tensor([1, 1e-6]).repeat(32)), nn.ReLU(), nn.Linear(64, 8))
    model[2].weight.data[:, ::2], model[2].bias.data[:] = 0, 0
    model[2].weight.data *= 1e4
    check(model, [randn(16, 256) * 300], device, torch.float16)


@pytest.mark.parametrize(
    ("dtype", "large"), [(torch.float16, 1e4), (torch.bfloat16, 1e22), (torch.float32, 1e22)]
)
def test_weights_that_would_overflow(dtype, large, device):
    model = Scaled(large)
    model.layer.weight.data *= large
    check(model, [randn(16, 256) / large], device, dtype)


def test_a_norm_that_does_not_fold_is_in_its_layer_s_kernel(device):
    model, x = normed(6e4), randn(2, 16, 9, 9) * 3000
    model[1].weight.fill_(1e-3)
    compiled = check(model, [x], device, torch.float16)
    assert not is_folded(compiled)
    healthy = build(normed().half(), [x.half()], target="sm_90")
    unfolded = build(model.cpu(), [x.half()], target="sm_90")
    assert len(unfolded.report.kernels) == len(healthy.report.kernels)


def test_a_shift_that_would_overflow(device):
    model = normed(1e-4)
    model[0].weight.fill_(1 / 16)
    model[1].running_mean.fill_(9 * 128)
    x = randn(2, 16, 9, 9).sign() / 8 + 128
    assert check(model, [x], device, torch.float16)(x.to(device).half()).isfinite().all()


@pytest.mark.parametrize("by_bias", [True, False], ids=["by the bias", "by the weights"])
def test_a_layer_that_cancels_an_offset(by_bias, device):
    layer = nn.Linear(256, 64).half().requires_grad_(False)
    if not by_bias:
        layer.weight -= layer.weight.mean(1, keepdim=True)
    layer.bias.copy_(-100 * layer.weight.float().sum(1))
    check(Scaled(0.3, layer), [randn(16, 256) + 100], device, torch.float16)


def test_a_norm_with_dead_channels_folds(device):
    """Training leaves such channels: decayed throughout, or with only a shift."""
    model = normed()
    model[0].weight[:4] *= 1e-4
    model[1].weight[:8] = 1e-5
    model[1].bias[4:8] = -0.02
    model[1].weight[8] = 0
    assert is_folded(check(model, [randn(2, 16, 9, 9)], device, torch.float16))


def test_a_norm_takes_off_a_large_mean_before_it_rounds(device):
    norm = nn.BatchNorm1d(8).eval().to(device)
    norm.running_mean.fill_(1e4)
    norm.running_var.fill_(3)
    x = randn(32, 8, device=device) + 1e4
    torch.testing.assert_close(build(norm, [x])(x), (x - 1e4) / (3 + norm.eps) ** 0.5)


def test_parallel_filters_whose_sum_would_overflow(device):
    model = Function(lambda x: model.wide(x) + model.narrow(x))
    model.wide, model.narrow = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)
    model.wide.weight.data[0, 0, 1, 1] = model.narrow.weight.data[0, 0] = 4e4
    x = randn(2, 8, 6, 6).to(device, torch.float16) / 100
    compiled = build(model.eval().to(device, torch.float16), [x])
    torch.testing.assert_close(compiled(x), model(x), atol=1e-2, rtol=1e-2)


def test_precision_leaves_a_square_its_range(device):
    model = nn.Sequential(nn.Linear(32, 32), Function(lambda y: y / y.norm(dim=-1, keepdim=True)))
    x = randn(4, 32, device=device) * 1000
    compiled = build(model.eval().to(device), [x], precision="fp16")
    torch.testing.assert_close(compiled(x), model(x), atol=2e-3, rtol=0)


def test_random_weights_give_way_to_any_others(device):
    x = (randn(2, 16, 9, 9) * 3000).to(device, torch.float16)
    compiled, trained = build(normed().to(device, torch.float16), [x]), normed(6e4)
    trained[1].weight.fill_(1e-3)
    compiled.refit(trained.to(device, torch.float16).state_dict())
    assert_matches(compiled, trained, [x])


@pytest.mark.gpu
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize(("gain", "spread"), [(2e-3, 1e-3), (200, 400)], ids=["small", "large"])
@pytest.mark.parametrize(("rows", "tactic"), [(1, "gemv"), (33, "normed_product")])
def test_a_norm_that_a_kernel_folds_stays_in_range(norm, gain, spread, rows, tactic):
    """The products of the gains and the weights lie outside float16's normal range."""
    model = nn.Sequential(norm(2048), nn.Linear(2048, 8192, bias=False))
    nn.init.uniform_(model[0].weight, gain / 2, gain)
    nn.init.normal_(model[1].weight, std=spread)
    x = torch.randn(1, 2048).repeat(rows, 1)
    if gain > 1:  # Only the first input is weighted so much, and it is nearly nothing.
        model[1].weight.data[:, 1:] *= 1e-4
        x -= x.mean()
        x[:, 0] = 1e-3
    compiled = check(model, (x,), "cuda", torch.float16)
    assert [kernel.tactic for kernel in compiled.report.kernels] == [tactic]


SPOILERS = {
    "nothing": lambda layer: None,
    "sums that overflow": lambda layer: layer.weight.data[0, 0].fill_(40_000),
    "weights that cancel": lambda layer: layer.weight.sub_(layer.weight.mean((2, 3), True)),
    "a bias that centres": lambda layer: layer.bias.fill_(100),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_taps_on_an_upsampled_image_are_summed(spoiler, device, tmp_path, monkeypatch):
    monkeypatch.setenv("CUPOLA_DUMP", str(tmp_path))
    model = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(16, 16, 3, padding=1))
    SPOILERS[spoiler](model.requires_grad_(False)[1])
    check(model, [randn(1, 16, 9, 9) / 100], device, torch.float16)
    [after] = tmp_path.glob("*allow_summed_taps.ir")
    assert ("sums_taps=1" in after.read_text()) == (spoiler == "nothing")
