"""Sizes that depend on data, which the engine holds at their bounds."""

import contextlib
import copy
import io
import math
import pickle

import pytest
import torch
from support.harness import Function, assert_matches, build, place
from torch import nn
from torch.nn import functional as F

import cupola

ROWS = 9
NEWER = pytest.mark.skipif(torch.__version__ < "2.12", reason="PyTorch 2.11 cannot trace it")


def rows(kept, size=ROWS):
    """A matrix with `kept` rows that start with a positive number, at random places."""
    x = torch.randn(size, 4)
    x[:, 0] = x[:, 0].abs() * torch.where(torch.randperm(size) < kept, 1, -1)
    return x


def chosen(x):
    return x[x[:, 0] > 0]


def others(x):
    return x[x[:, 1] > 0]


def selections(x):
    mask, small = x > 0, (x * 2).round()
    return (
        (x.nonzero(), mask.nonzero(), torch.where(mask), mask[0, 0].nonzero(), mask.argwhere()),
        (x[mask], x.T[:, mask[:, 0]], x[mask[:, 0], 1:3], x[mask[:, 0], 2], x[None][:, mask]),
        (x.masked_select(mask[:, :1]), torch.nonzero_static(mask, size=20, fill_value=-7)),
        torch.unique(small, return_inverse=True, return_counts=True),
        torch.unique(small[:, :2].sign(), dim=0, return_inverse=True, return_counts=True),
        torch.unique_consecutive(small.sign(), return_inverse=True, return_counts=True),
        (chosen(small).unique(), others(chosen(x)), torch.unique_consecutive(mask[:, :2], dim=0)),
    )


def views(x):
    y, z = chosen(x), others(x)
    return (
        (y[:3], y[1:], y[-2:], y[::2], y.flip(0), y.T, y.flatten(), y.T.flatten(), y.view(-1, 2)),
        (torch.cat([y, z]), torch.cat([x, y]), torch.cat([y.T, x.T, z.T], 1), y.repeat(2, 1)),
        (F.pad(y, (0, 0, 1, 2), value=5), y[:, None] + z, torch.stack([y, y * 2]), y.tril()),
        (y * y.shape[0], torch.arange(y.shape[0], device=x.device)),
    )


def reductions(x):
    y, z = chosen(x), others(x)
    return (
        (y.sum(0), y.mean(), y.prod(0), y.softmax(0), y.cumsum(0), (y > 0).all(0), y.log().sum(0)),
        (y.T @ y, y @ z.T, (y @ z.T).softmax(-1) @ z, y.norm(dim=0), (1 / y).softmax(1)),
        (y.sort(0), y.sort(dim=0, descending=True), (y > 0).int().sort(dim=0, stable=True)),
        F.scaled_dot_product_attention(
            x[None], torch.cat([y, x[:1]])[None], torch.cat([y, x[:1]])[None]
        ),
        F.max_pool2d(torch.cat([y, x])[None], 3, 2, 1),
        torch.searchsorted(y[:, 1].sort().values, x),
    )


def writes(x):
    mask, (index,) = x[:, 0] > 0, torch.where(x[:, 1] > 0)
    doubled, column = x.clone(), x.clone()
    doubled[mask] = x[mask] * 2
    column[mask, 1] = 7
    return doubled, column, x.index_add(0, index, x[index].exp()), x.index_fill(0, index, 3)


@pytest.mark.parametrize("function", [selections, views, reductions, writes])
def test_every_count_from_none_to_all(function, device):
    model = Function(function)
    compiled = build(model, [rows(4).to(device)])
    for kept in (0, 1, 2, 5, ROWS):
        assert_matches(compiled, model, [rows(kept).to(device)])


def test_what_is_left_out_has_no_effect(device):
    def function(x):
        y = chosen(x)
        return y.sum(0), y.T @ y, y.softmax(0), y.sort(0), x[y[:, 1].abs().long() % ROWS]

    x = rows(3)
    x[x[:, 0] <= 0, 1:] = torch.tensor([1e30, math.nan, -math.inf])
    x = x[x[:, 0].argsort()].to(device)  # Padding tends to repeat the first row.
    assert_matches(build(Function(function), [x]), Function(function), [x])


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.linear = nn.Conv1d(4, 3, 3, padding=1), nn.Linear(4, 5)

    def forward(self, x):
        y = chosen(x)
        return {"rows": self.linear(y).relu(), "line": self.convolution(torch.cat([y, x]).T)}


def test_layers_follow_with_a_dynamic_bound_and_after_loading(device):
    model = Head().eval().to(device)
    sizes = cupola.Input(min_shape=(2, 4), opt_shape=(9, 4), max_shape=(40, 4))
    compiled, file = build(model, [sizes], verify=True, precision="fp32"), io.BytesIO()
    cupola.save(compiled, file)
    file.seek(0)
    for each in (compiled, cupola.load(file), copy.deepcopy(compiled)):
        for kept, size in ((0, 2), (3, 9), (40, 40)):
            assert_matches(each, model, [rows(kept, size).to(device)])
    result = compiled(rows(1, 40).to(device))["rows"]
    assert result.untyped_storage().nbytes() == result.nbytes


@pytest.mark.filterwarnings("error:Dynamo")
def test_arrays_and_torch_compile_get_the_real_sizes():
    compiled, x = build(Function(lambda x: chosen(x).T), [rows(4)]), rows(2)
    assert compiled(x.numpy()).tolist() == chosen(x).T.tolist()
    outer = torch.compile(lambda x: compiled(x) + 1, backend="eager")
    assert torch.equal(outer(x), chosen(x).T + 1)


def asserts_a_range(x):
    y = chosen(x)
    torch._check(y.shape[0] >= 2)
    torch._check(y.shape[0] <= 5)
    return y.sum(0)


def asserts_a_size(x):
    y = chosen(x)
    torch._check(y.shape[0] == 3)
    return y * 2


@pytest.mark.parametrize(
    ("function", "good", "bad", "message"),
    [
        (asserts_a_range, [2, 5], [1, 6], r"asserts \(u\d [<>]= \d\), where u\d is .*aten.index"),
        (asserts_a_size, [3], [2, 4], "sizes that do not match|asserts"),
        (lambda x: chosen(x) + x[:3], [3], [2, 4], "sizes that do not match|asserts"),
        (lambda x: chosen(x).max(0), [1, 9], [0], "the extreme of no elements"),
    ],
)
def test_a_call_that_fails_in_eager_fails(function, good, bad, message, device):
    model = Function(function)
    compiled = build(model, [rows(good[0]).to(device)])
    for kept in bad:
        with pytest.raises(RuntimeError, match=message):
            compiled(rows(kept).to(device))
    for kept in good:
        assert_matches(compiled, model, [rows(kept).to(device)])


def test_an_index_into_the_padding_is_out_of_range():
    compiled = build(Function(lambda x, i: chosen(x)[i]), [rows(4), torch.tensor([1])])
    assert compiled(rows(4), torch.tensor([-4])).shape == (1, 4)
    with pytest.raises(cupola.InputError, match="out of range"):
        compiled(rows(4), torch.tensor([4]))


def test_a_call_waits_only_if_it_must():
    """The engine's extra output is what a call waits for."""
    outputs = [
        len(build(Function(function), [rows(4)])._executor.cases[0].runners[0](rows(4)))
        for function in (lambda x: others(chosen(x))[:3].mean(0), chosen)
    ]
    assert outputs == [1, 2]


def pairs(x):
    y = x[x > 0]
    return (y[:, None] - y).abs().sum(1)


def as_channels(x):
    rows = x.view(4, -1)
    return F.conv_transpose1d(rows[rows[:, 0] < 9], rows[:, None, :3])


def few_pairs(x):
    y = x[x > 0]
    torch._check(y.shape[0] <= 100)
    return (y[:, None] - y).abs().sum(1)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (pairs, "bound it with torch._check"),
        (few_pairs, None),
        (lambda x: torch.special.i0e(x[x > 0]), "i0e"),
        (lambda x: torch.special.i0e(x[x > 0]).exp(), "crosses a division"),
        (lambda x: x[x > 0].shape[0], "crosses a division"),
        (lambda x: (x > 0).nonzero().squeeze(), "this use of a size"),
        pytest.param(as_channels, "this use of a size", marks=NEWER),
    ],
)
def test_what_cannot_be_bounded_is_left_to_pytorch(function, reason, device):
    x = place(torch.randn(20_000) - 3, device)
    warns = pytest.warns(match=reason) if reason else contextlib.nullcontext()
    with warns:
        compiled = build(Function(function), [x], fallback=True)
    assert bool(compiled.report.fallbacks) == bool(reason)
    assert_matches(compiled, Function(function), [x])


def test_one_engine_of_a_divided_model_counts(device):
    def function(x):
        y = chosen(x * torch.special.i0e(x))
        return y.T, y.amax(0)

    with pytest.warns(match="i0e"):
        compiled = build(Function(function), [rows(4).to(device)], fallback=True, verify=True)
    assert [each.op for each in compiled.report.fallbacks] == ["aten.special_i0e"]
    compiled = pickle.loads(pickle.dumps(compiled))
    assert_matches(compiled, Function(function), [rows(2).to(device)])
    with pytest.raises(RuntimeError, match=r"asserts \(u0 >= 1|no elements"):
        compiled(rows(0).to(device))


def test_ops_with_no_tensor_inputs_are_weights(device):
    def function(x):
        i, j = torch.tril_indices(4, 4, -1, device=x.device)
        inverse = torch.linalg.matrix_exp(torch.eye(4, device=x.device) * 0.5)
        return (x.T @ x)[i, j], x * torch.kaiser_window(4, device=x.device), x[:4] + inverse

    x = rows(4).to(device)
    assert_matches(build(Function(function), [x]), Function(function), [x])
