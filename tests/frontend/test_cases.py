"""A declared range works throughout: a model that branches on its sizes is compiled in cases."""

import copy
import io
import itertools
import pickle
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from support.harness import Function, assert_matches, build
from torch import nn
from torch.export import Dim

import cupola
from cupola import coverage
from cupola.build import cases

pytestmark = pytest.mark.filterwarnings("error:Some of the declared sizes")


def ranged(low, usual, high, **rest):
    return cupola.Input(min_shape=low, opt_shape=usual, max_shape=high, **rest)


class Net(nn.Module):
    """A function of the module itself and of the inputs."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, torch.Tensor):
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, *args):
        return self.function(self, *args)


def serves(function, spec, device, shapes=None, exact=False, **options):
    """Compiles for a range, and checks some shapes, or else all of them."""
    model = function if isinstance(function, nn.Module) else Function(function)
    model = model.eval().to(device)
    compiled = build(model, [ranged(*spec, device=device)], precision="fp32", **options)
    every = itertools.product(*map(range, spec[0], (size + 1 for size in spec[2])))
    for shape in shapes or every:
        x = torch.randn(shape, device=device)
        assert_matches(compiled, model, [x], exact=exact, precision="fp32")
    return compiled


# What only PyTorch asks


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, ::2] * 2,
        lambda x: x[:, 1:].t().contiguous().relu().flatten(),
        lambda x: F.max_pool1d(F.pad(x, (0, 1)), 2, ceil_mode=False).t().reshape(-1),
        lambda x: F.avg_pool1d(x[None], 3, 2, 1).mT.softmax(-1),
        lambda x: torch.addcmul(x, x, x.t().contiguous().t())[:, ::3].add_(1),
        lambda x: x @ x.new_ones(9, 9).tril()[: x.shape[1], : x.shape[1]],
    ],
)
def test_questions_of_strides_make_no_case(function, device):
    compiled = serves(function, ((1, 1), (2, 6), (2, 9)), device)
    assert not compiled.report.cases and not compiled._executor.interface.conditions


def test_same_padding_is_one_case_with_short_sizes(device):
    def same(m, x):
        for _ in range(5):
            pad = max((-(-x.shape[-1] // 2) - 1) * 2 + 3 - x.shape[-1], 0)
            x = m.conv(F.pad(x, (pad // 2, pad - pad // 2)))
        return x

    shapes = [(1, 2, n) for n in (1, 2, 31, 32, 33, 200)]
    model = Net(same, conv=nn.Conv1d(2, 2, 3, 2))
    compiled = serves(model, ((1, 2, 1), (1, 2, 64), (1, 2, 200)), device, shapes)
    assert not compiled.report.cases and len(str(compiled._executor.interface.output_shapes)) < 400


# The model's own branches


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: x + 1 if x.shape[0] % 2 else x - 1, 2),
        (lambda x: x if x.shape[0] == 1 else x - x.mean(0), 2),
        (lambda x: x * 2 if x.shape[0] == 4 else x * 3, 2),
        (lambda x: x.cumsum(0) if x.shape[0] > 5 else x.flip(0), 2),
        (lambda x: x.squeeze(), 2),
        (lambda x: x[:3].relu(), 2),
        (lambda x: (x, None) if x.shape[0] < 3 else {"rows": x.shape[0], "x": x.long()}, 2),
        (lambda x: sum(chunk.sum(0) * n for n, chunk in enumerate(x.split(3))), 3),
        (lambda x: x.contiguous() + 1 if x.shape[0] > 5 else x + 1, 0),
    ],
)
def test_every_branch_is_served(function, count, device):
    compiled = serves(function, ((1, 3), (4, 3), (8, 3)), device)
    assert len(compiled.report.cases) == count


def test_padding_only_where_needed(device):
    def forward(m, x):
        rows, columns = -x.shape[2] % 4, -x.shape[3] % 4
        return m.conv(F.pad(x, (0, columns, 0, rows), "reflect") if rows or columns else x)

    model = Net(forward, conv=nn.Conv2d(1, 2, 3))
    serves(model, ((1, 1, 4, 4), (1, 1, 7, 7), (1, 1, 8, 9)), device, verify=True)


def test_padding_to_whole_windows(device):
    def windows(x):
        x = F.pad(x, (0, (3 - x.shape[1] % 3) % 3, 0, -x.shape[0] % 2))
        return x.view(x.shape[0] // 2, 2, x.shape[1] // 3, 3).sum((1, 3))

    assert not serves(windows, ((1, 1), (3, 5), (4, 7)), device).report.cases


def test_anchors_that_are_cached_for_the_usual_shape(device):
    def forward(m, x):
        x = x[:, ::2]
        if m.shape != x.shape:
            m.grid, m.shape = torch.arange(x.shape[1], device=x.device), x.shape
        return x + m.grid

    for cached in (4, 5):
        model = Net(forward, shape=None)
        model(torch.ones(1, 2 * cached, device=device))
        serves(model, ((1, 6), (1, 8), (2, 12)), device, exact=True)


def test_example_on_the_rare_branch_is_the_one_reported(device):
    model = Net(lambda m, x: m.linear(x) if x.shape[0] == 1 else x.sin(), linear=nn.Linear(3, 3))
    x, shapes = torch.randn(1, 3, device=device), (({0: Dim("rows", min=1, max=8)},),)
    compiled = build(model.to(device), [x], dynamic_shapes=shapes, verify=True)
    assert compiled.report.cases == ["args[0].shape[0] is 1", "args[0].shape[0] is 2 to 8"]
    assert "Case 2" in str(compiled.report) and compiled.report.comparison.error < 1e-3
    assert any("matmul" in kernel.ops for kernel in compiled.report.kernels)
    other = compiled.profile(torch.randn(5, 3, device=device))
    assert not any("matmul" in kernel.ops for kernel in other.kernels)


def test_named_sizes_on_two_inputs(device):
    model = Function(lambda q, k: (q @ k.t()).tril() if q.shape[0] == k.shape[0] else q @ k.t())
    shapes = (({0: Dim("q", min=1, max=5)}, {0: Dim("k", min=1)}),)
    rows = [torch.randn(n, 2, device=device) for n in range(1, 6)]
    compiled = build(model, [rows[3], rows[3]], dynamic_shapes=shapes, precision="fp32")
    for pair in itertools.product(rows, rows):
        assert_matches(compiled, model, pair, precision="fp32")


def test_inputs_that_must_agree_are_no_gap():
    def forward(ids, mask, scale):
        assert ids.shape == mask.shape
        return ids * mask + scale

    compiled = build(Function(forward), [ranged((1, 1), (2, 3), (4, 9)) for _ in range(3)])
    assert not compiled.report.cases
    assert_matches(compiled, Function(forward), [torch.randn(1, 9) for _ in range(3)])


# Sizes of 0


def test_sizes_of_zero(device):
    def forward(m, x):
        y = m.linear(x)
        return y, y.sum(0), y.sum(1) if x.numel() else y.new_ones(1)

    model = Net(forward, linear=nn.Linear(2, 3))
    serves(model, ((0, 0, 2), (2, 3, 2), (2, 3, 2)), device, verify=True)


def test_an_empty_example_and_a_named_size(device):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3, 2)).to(device)
    x = torch.randn(0, 2, 3, 3, device=device)
    compiled = build(model, [x], dynamic_shapes=({0: Dim("batch", min=0)},), precision="fp32")
    for rows in (0, 1, 5):
        assert_matches(compiled, model, [x.new_ones(rows, 2, 3, 3)], precision="fp32")


# What cannot be served


def test_sizes_that_the_model_fails_on_are_named():
    model = Function(lambda x: x + F.interpolate(F.avg_pool1d(x, 4), scale_factor=4.0))
    with pytest.warns(match=r"args\[0\].shape\[2\] is 5 to 7, 9 to 11: the model fails with"):
        compiled = build(model, [ranged((1, 1, 4), (1, 1, 8), (1, 1, 12))])
    assert_matches(compiled, model, [torch.randn(1, 1, 12)])
    assert "cannot be served" in compiled.report.notices[0]
    with pytest.raises(cupola.InputError, match="is 9"):
        compiled(torch.randn(1, 1, 9))


def test_an_example_that_the_model_fails_on():
    with pytest.raises(cupola.InputError, match="examples' own sizes.*IndexError"):
        build(Function(lambda x: x[1]), [ranged((1,), (1,), (8,))])


def test_a_size_that_broadcasts_is_no_failure():
    model = Function(lambda x: x[::2] + x[1::2])
    with pytest.warns(match=r"shape\[0\] is 5, 7: the model fails"):
        compiled = build(model, [ranged((2,), (6,), (8,))])
    assert_matches(compiled, model, [torch.randn(3)])


def test_the_cases_are_bounded(monkeypatch):
    monkeypatch.setattr(cases, "MOST_CASES", 3)
    model = Function(lambda x: x * [1, 2, 3, 5, 7, 11, 13, 17, 19, 23][x.shape[0] % 10])
    with pytest.warns(match=r"shape\[0\] is \d+.*more branches than 3 cases"):
        compiled = build(model, [ranged((3,), (7,), (12,))])
    served = 0
    for x in map(torch.ones, range(3, 13)):
        try:
            assert torch.equal(compiled(x), model(x))
            served += 1
        except cupola.InputError as error:
            assert f"has shape [{len(x)}]" in str(error)
    assert served == len(compiled.report.cases) == 3


def test_a_size_as_a_python_integer():
    serves(lambda x: x * len(x), ((1,), (2,), (3,)), "cpu")
    with pytest.raises(cupola.InputError, match=r"Python integer at test_cases.py:\d+"):
        build(Function(lambda x: x * len(x)), [ranged((1,), (4,), (99,))])


@pytest.mark.parametrize(
    ("other", "reason"),
    [(torch.special.i0e, "special_i0e"), (lambda x: x if x.sum() > 0 else -x, "tensor's value")],
)
def test_a_branch_that_cannot_be_compiled_is_named(other, reason):
    model = Function(lambda x: other(x) if x.shape[0] > 6 else x + 1)
    with pytest.warns(match=rf"shape\[0\] is 7 to 9: .*{reason}"):
        compiled = build(model, [ranged((1,), (4,), (9,))])
    assert_matches(compiled, model, [torch.randn(6)])
    with pytest.raises(cupola.InputError):
        compiled(torch.randn(7))


@pytest.mark.parametrize(("usual", "lost"), [(4, "6 to 9"), (8, "1 to 5")])
def test_python_state_that_one_case_leaves_for_another(usual, lost):
    def forward(m, x):
        if x.shape[0] > 5:
            m.scale = 2
        return x * m.scale

    with pytest.warns(match=rf"shape\[0\] is {lost}: .*earlier calls"):
        compiled = build(Net(forward, scale=1), [ranged((1,), (usual,), (9,))])
    assert_matches(compiled, Net(forward, scale=1), [torch.randn(usual)])


def test_a_dry_run_sees_every_case():
    model = Function(lambda x: torch.special.i0e(x) if x.shape[0] > 6 else x + 1)
    assert "special_i0e" in str(coverage.of(model, [ranged((1,), (4,), (9,))]))


def test_an_exported_program_says_what_it_lacks():
    model = Function(lambda x: x + 1 if x.shape[0] % 4 else x.squeeze())
    shapes = (({0: Dim.AUTO},),)
    program = torch.export.export(model, (torch.ones(5),), dynamic_shapes=shapes)
    with pytest.warns(match=r"shape\[0\] is 4, 8: the program was exported"):
        build(program, [ranged((2,), (5,), (9,))])


# One module


def branching(device):
    """Its two biases are equal, until a refit."""

    def forward(m, x):
        y = m.second(m.first(x).relu())
        return y + m.first.bias if x.shape[0] > 3 else y.sin() + m.second.bias

    model = Net(forward, first=nn.Linear(256, 256), second=nn.Linear(256, 256))
    nn.init.zeros_(model.first.bias), nn.init.zeros_(model.second.bias)
    return model.to(device)


def assert_both_match(compiled, model):
    for rows in (2, 6):
        x = torch.randn(rows, 256, device=model.first.bias.device)
        assert_matches(compiled, model, [x], precision="fp32")


def through_a_file(compiled):
    file = io.BytesIO()
    cupola.save(compiled, file)
    assert len(file.getvalue()) < 1.2 * 2 * 256 * 256 * 4 + 200_000
    return cupola.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "again", [lambda x: x, through_a_file, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_cases_share_weights_and_are_refitted_together(again, device):
    model = branching(device)
    first = build(model, [ranged((1, 256), (4, 256), (8, 256))], precision="fp32")
    compiled, old = again(first), copy.deepcopy(model)
    assert compiled.report.cases == first.report.cases and len(first.report.cases) == 2
    assert compiled.report.memory == first.report.memory
    if device == "cpu":  # A GPU's cases may be tuned to pack a weight differently.
        assert compiled.report.memory.weights < 1.1 * 2 * 256 * 256 * 4
    assert_both_match(compiled, model)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1)
    compiled.refit(model.state_dict())
    assert_both_match(compiled, model)
    assert_both_match(first, model if compiled is first else old)


def test_no_call_sees_half_a_refit():
    weights = {name: torch.ones(9) for name in "abc"}
    model = Net(lambda m, x: x * m.a - (m.b if x.shape[0] > 3 else m.c), **weights)
    compiled = build(model, [ranged((1, 9), (4, 9), (8, 9))])
    states = [dict.fromkeys("abc", torch.full((9,), float(n))) for n in range(60)]
    refitting = threading.Thread(target=lambda: [compiled.refit(each) for each in states])
    refitting.start()
    while refitting.is_alive():
        assert not compiled(torch.ones(2, 9)).any() and not compiled(torch.ones(5, 9)).any()


def test_cases_share_state_that_only_one_writes(device):
    def step(m, x):
        if x.shape[0] == 1:
            m.steps += 1
            return x + m.memory
        m.memory.copy_(x.sum(0))
        return x * m.steps

    model = Net(step, memory=torch.zeros(3), steps=torch.ones(())).to(device)
    compiled = through_a_file(build(model, [ranged((1, 3), (4, 3), (8, 3))], verify=True))
    for rows in (4, 1, 1, 2, 1):
        x = torch.randn(rows, 3, device=device)
        torch.testing.assert_close(compiled(x), model(x))
    torch.testing.assert_close(compiled.state_dict(), model.state_dict())


def test_cases_that_leave_ops_and_constants_to_pytorch(device):
    def forward(m, x):
        table = torch.tensor([1.0, 2] if x.shape[0] > 3 else [3.0, 4], device=x.device)
        return torch.special.xlog1py(m.linear(x), table) + torch.special.zeta(m.order, 2.0)

    model = Net(forward, linear=nn.Linear(2, 2), order=torch.tensor([2.0, 3]))
    ops = ["aten.special_xlog1py", "aten.special_zeta"]
    options = {"fallback": True, "torch_executed_ops": ops}
    compiled = through_a_file(serves(model, ((2, 2), (4, 2), (5, 2)), device, **options))
    model.order += 1
    compiled.refit(model.state_dict())
    for x in (torch.randn(rows, 2, device=device) for rows in (2, 5)):
        assert_matches(compiled, model, [x], precision="fp32")


def test_cases_run_on_arrays_without_pytorch(tmp_path):
    model = Function(lambda x: x + 1 if x.shape[0] % 2 else x * 3)
    cupola.save(build(model, [ranged((1,), (4,), (8,))]), tmp_path / "model.cupola")
    program = (
        f"import sys, numpy, cupola; f = cupola.load({str(tmp_path / 'model.cupola')!r})\n"
        "print(*(f(numpy.ones(n, 'float32')).sum() for n in (3, 4)), 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["6.0", "12.0", "False"], done.stderr


def test_cases_inside_torch_compile(device):
    model = Function(lambda x: (x + 1 if x.shape[0] % 2 else x * 3).repeat(2))
    compiled = build(model, [ranged((1,), (4,), (8,), device=device)])
    outer = torch.compile(
        lambda x: compiled(x).sin(), backend="eager", dynamic=True, fullgraph=True
    )
    for x in (torch.randn(n, device=device) for n in (3, 4)):
        torch.testing.assert_close(outer(x), model(x).sin())


def test_many_sizes_that_vary_apart(device):
    def function(*parts):
        first = parts[0] * 2 if parts[0].shape[0] > 20 else parts[0]
        return [(x.T.contiguous() + 1).flatten() for x in (first, *parts[1:])]

    model = Function(function)
    compiled = build(model, [ranged((1, 1), (5, 6), (30, 30), device=device) for _ in range(8)])
    assert len(compiled.report.cases) == 2
    for rows in (1, 21):
        assert_matches(
            compiled, model, [torch.randn(rows + i, 1 + i, device=device) for i in range(8)]
        )


READERS = {
    "a pointwise op": lambda y: y * 2,
    "a layer": lambda y: F.linear(y, torch.eye(4)),
    "a write through contiguous": lambda y: y.contiguous().mul_(2),
    "a write through reshape": lambda y: y.reshape(-1).mul_(2),
    "a write through to": lambda y: y.to(memory_format=torch.contiguous_format).mul_(2),
    "a question": lambda y: y + y.is_contiguous(),
}


@pytest.mark.parametrize("usual", [8, 10])
@pytest.mark.parametrize("name", READERS)
def test_a_slice_that_is_whole_at_some_sizes(name, usual):
    """Only there is it contiguous, which must not make the two lengths one size."""
    model = Function(lambda x, whole: READERS[name](whole[:, : x.shape[1]]) + 0)
    specs = [ranged((2, 2, 4), (2, length, 4), (2, 16, 4)) for length in (8, usual)]
    compiled = build(model, specs)
    for part, whole in ((8, 8), (5, 9), (9, 9), (9, 5)):
        x, ours = torch.randn(2, part, 4), torch.randn(2, whole, 4)
        theirs = ours.clone()
        torch.testing.assert_close((compiled(x, ours), ours), (model(x, theirs), theirs))
