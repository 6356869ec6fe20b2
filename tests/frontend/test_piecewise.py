"""Models that export cannot capture, whose Python is kept around engines for their submodules."""

import copy
import inspect
import io
import pickle
import threading
import warnings

import pytest
import torch
from support import harness
from support.harness import Parts, assert_matches
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import cupola
from cupola import coverage, torch_tensorrt

pytestmark = [
    pytest.mark.filterwarnings("ignore:The model cannot be captured as a whole"),
    pytest.mark.filterwarnings("error:A call of"),
]


def build(*args, **options):
    return harness.build(*args, fallback=True, precision="fp32", **options)


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())


def branching(m, x):
    y = m.body(x)
    return m.head(y) if y.sum() > -100 else y


def branchy(device="cpu", function=branching, **parts):
    return Parts(function, **{"body": layers(), "head": layers()} | parts).to(device)


def in_engines(compiled):
    return [piece.path for piece in compiled._pieces]


def reasons(compiled):
    return {each.module: each.reason for each in compiled.report.fallbacks}


@pytest.mark.parametrize("name", ["faster", "mask", "retina", "ssd"])
def test_detectors_compile_quietly_with_every_layer_in_an_engine(name, device, capfd):
    pytest.importorskip("torchvision")
    from support import detectors

    model = detectors.lively(getattr(detectors, name), device)
    images = [[torch.rand(3, 48, 64, device=device) * scale] for scale in (1, 1, 2)]
    with warnings.catch_warnings(record=True, action="always") as caught:
        compiled = build(model, [images[0]], verify=device == "cpu")
    assert len(caught) == (compiled.report.engines > 1)  # Export may take those of one stage whole.
    assert capfd.readouterr().err == ""
    for image in images:
        with torch.no_grad(), harness.eager_precision("fp32", device):
            expected = model(image)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            actual = compiled(image)
        assert len(expected[0]["boxes"])
        assert_close(actual, expected, atol=1e-3, rtol=1e-3)
        assert not {"aten::convolution", "aten::linear"} & {x.name for x in profile.events()}


@pytest.mark.parametrize("name", ["faster", "retina"])
def test_a_detector_takes_every_size_in_its_range(name):
    pytest.importorskip("torchvision")
    from support import detectors

    model = detectors.lively(getattr(detectors, name), "cpu")
    sizes = cupola.Input(min_shape=(3, 30, 30), opt_shape=(3, 48, 48), max_shape=(3, 90, 90))
    compiled = build(model, [[sizes]])
    for shape in ((3, 30, 90), (3, 77, 41), (3, 50, 50)):
        image = [torch.rand(shape)]
        with torch.no_grad():
            assert_close(compiled(image), model(image), atol=1e-3, rtol=1e-3)


def test_one_warning_and_the_report_say_what_stayed_and_why(device):
    model, x = branchy(device, unused=layers()), torch.randn(3, 4, device=device)
    line = f"test_piecewise.py:{branching.__code__.co_firstlineno + 2}"
    with pytest.warns(UserWarning, match=f"(?s)'body', 'head'.*branches .* at {line}") as caught:
        compiled = build(model, [x], verify=device == "cpu")
    assert [each.filename for each in caught] == [harness.__file__]
    assert isinstance(compiled, cupola.CompiledModule)
    assert_matches(compiled, model, [x])
    assert reasons(compiled)["unused"] == "the examples do not call it"

    report = compiled.profile(x)
    assert report.engines == 2
    assert {x.modules[0].partition(".")[0] for x in report.kernels} == {"body", "head"}
    assert len(report.rows()) == len(report.kernels) + 2
    assert "Parts.forward" in str(report)
    assert device != "cpu" or compiled.report.comparison.error < 1e-5
    found = coverage.of(model, [x])
    assert (found.engines, found.fallbacks) == (2, compiled.report.fallbacks)


@pytest.mark.parametrize("example", [0, 1, 6])
def test_a_count_that_depends_on_data_is_dynamic(example, device):
    def forward(m, x):
        rows = x[x[:, 0] > 0]
        return m.head(rows) if x.sum() > -100 else x

    def with_rows(count):
        x = torch.rand(6, 4, device=device)
        return x * torch.where(torch.arange(6, device=device) < count, 1, -1)[:, None]

    model = Parts(forward, head=layers()).to(device)
    compiled = build(model, [with_rows(example)])
    for count in (0, 1, 2, 6):
        assert_matches(compiled, model, [with_rows(count)])


@pytest.mark.parametrize("by_input", [True, False])
def test_declared_ranges_reach_the_submodules(by_input, device):
    model = branchy(device)
    if by_input:
        sizes = cupola.Input(min_shape=(2, 1, 4), opt_shape=(2, 3, 4), max_shape=(2, 9, 4))
        compiled = build(model, [sizes])
    else:
        shapes = {"args": ({1: Dim("n", max=9)},)}
        compiled = build(model, [torch.randn(2, 3, 4, device=device)], dynamic_shapes=shapes)
    for size in (1 if by_input else 2, 4, 9):
        assert_matches(compiled, model, [torch.randn(2, size, 4, device=device)])


def test_a_call_that_no_engine_fits_runs_in_pytorch_and_warns_once(device):
    model = branchy(device, head=nn.Identity())
    compiled = build(model, [torch.randn(3, 4, device=device)])
    with pytest.warns(UserWarning, match=r"'body' runs in PyTorch: .* shape \[5, 4\]"):
        assert_matches(compiled, model, [torch.randn(5, 4, device=device)])
    assert_matches(compiled, model, [torch.randn(6, 4, device=device)])


def test_an_index_out_of_range_is_not_taken_for_a_misfit():
    compiled = build(branchy(body=nn.Embedding(5, 4)), [torch.tensor([1, 2])])
    with pytest.raises(cupola.InputError, match="out of range"):
        compiled(torch.tensor([1, 5]))


def scaled():
    return Parts(lambda m, x: m.inner(x) * m.scale, inner=layers(), scale=1.0)


def sets_an_attribute(m, x):
    m.body.scale = x.sum().item()
    return branching(m, x)


def keeps_a_value(m, x):
    m.last = m.inner(x)
    return m.last + 1


def writes_to_a_weight(m, x):
    m.body.gain.data.copy_(x[0])
    return branching(m, x)


def writes_to_a_result(m, x):
    whole, row = m.body(x)
    row.zero_()
    return whole if x.sum() > -100 else x


def with_a_view(m, x):
    y = m.inner(x)
    return y, y[0]


def differentiates(m, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(m.body(x).sum(), x)
    return m.head(slope) if slope.sum() > -100 else x


@pytest.mark.parametrize(
    ("function", "make", "reason"),
    [
        (sets_an_attribute, scaled, "a call changes 'scale'"),
        (
            lambda m, x: branching(m, x) + m.body.last,
            lambda: Parts(keeps_a_value, inner=layers()),
            "a call changes 'last'",
        ),
        (
            writes_to_a_weight,
            lambda: Parts(
                lambda m, x: m.inner(x) * m.gain, inner=layers(), gain=nn.Parameter(torch.ones(4))
            ),
            "writes to its tensors",
        ),
        (writes_to_a_result, lambda: Parts(with_a_view, inner=layers()), "shares memory"),
        (
            lambda m, x: m.body(x, x.sum().item()) if x.sum() > -100 else x,
            lambda: Parts(lambda m, x, scale: m.inner(x) * scale, inner=layers()),
            "vary in more than their tensors",
        ),
        (differentiates, layers, "needs its gradients"),
        (lambda m, x: m.head(y) if (y := torch.vmap(m.body)(x)).any() else x, layers, "torch.func"),
    ],
    ids=["set", "read", "written", "aliased", "number", "gradient", "vmap"],
)
def test_a_submodule_that_an_engine_could_not_stand_for(function, make, reason):
    model = branchy(function=function, body=make())
    compiled = build(model, [torch.randn(3, 4)])
    assert reason in reasons(compiled)["body"]
    for _ in range(2):
        x = torch.randn(3, 4)
        with torch.no_grad():
            assert_close(compiled(x), model(x))


def changed_off_the_examples_path(change):
    def forward(m, x):
        if x.sum() > 100:
            change(m.body)
        return m.body(x)

    body = Parts(
        lambda m, x: m.inner(x) * m.scale + m.shift.tolist()[0],
        inner=layers(),
        scale=1.0,
        shift=torch.zeros(1),
    )
    model = Parts(forward, body=body)
    compiled, x = build(model, [torch.randn(3, 4)]), torch.full((3, 4), 10.0)
    assert in_engines(compiled) == ["body"]
    with torch.no_grad():
        assert_close(compiled(x), model(x))
        assert_close(copy.deepcopy(compiled)(x * 0), model(x * 0))


@pytest.mark.parametrize(
    "change",
    [
        lambda body: setattr(body, "scale", 3.0),
        lambda body: body.shift.numpy().fill(1),
        lambda body: setattr(body.inner[0].bias, "data", torch.ones(4)),
    ],
    ids=["attribute", "plain tensor", "other memory"],
)
def test_a_change_that_an_engine_cannot_follow(change):
    with pytest.warns(UserWarning, match="has changed"):
        changed_off_the_examples_path(change)


@pytest.mark.parametrize(
    "change",
    [lambda body: body.inner[0].bias.add_(1), lambda x: x.inner[0].bias.detach().numpy().fill(1)],
    ids=["counted", "numpy"],
)
def test_engines_follow_a_write_to_a_weight(change):
    changed_off_the_examples_path(change)


def test_engines_read_the_one_copy_of_the_weights(device):
    body = nn.Sequential(nn.Conv1d(3, 3, 3, padding=1), nn.BatchNorm1d(3))
    head = nn.Sequential(nn.Linear(4, 512), nn.Linear(512, 512))
    model, x = branchy(device, body=body, head=head), torch.randn(2, 3, 4, device=device)
    compiled = build(model, [x])
    if device == "cpu":  # A GPU's engine may pack a matrix that it cannot read fast as it lies.
        assert compiled.report.memory.weights < 1.1 * sum(x.nbytes for x in model.parameters())
    twin, before = copy.deepcopy(compiled), copy.deepcopy(model)
    for _ in range(3):
        for each in (model, compiled):
            for weight in (each.body[0].weight.data, each.head[1].weight.data):
                weight.copy_(weight.roll(1, 0))
            each.body[1].running_var.data.mul_(2)
        assert_matches(compiled, model, [x])
    assert_matches(twin, before, [x])


def test_results_keep_the_strides_that_a_view_needs(device):
    def forward(m, x):
        return m.body(x).t().view(-1) if x.sum() > -100 else x

    model = Parts(forward, body=Parts(lambda m, x: m.inner(x).t(), inner=layers())).to(device)
    x = torch.randn(3, 4, device=device)
    compiled = build(model, [x])
    assert in_engines(compiled) == ["body"]
    assert_matches(compiled, model, [x])


def test_the_model_stays_as_it_was_and_the_result_has_its_own_state():
    def forward(m, x):
        m.calls += 1
        m.total.add_(x.sum())
        return branching(m, x) + m.total + m.calls

    model, x = (
        branchy(function=forward, calls=0, total=nn.Buffer(torch.zeros(()))),
        torch.rand(3, 4),
    )
    compiled = build(model, [x], verify=True)
    results = [compiled(x) for _ in range(2)]
    assert (model.calls, model.total) == (0, 0)
    assert "forward" not in vars(model.body)
    with torch.no_grad():
        assert_close(results, [model(x) for _ in range(2)])


def test_a_hook_fills_the_users_own_object():
    class Recorder:
        def __init__(self):
            self.seen = []

        def hook(self, module, args, result):
            self.seen.append(result)

    model, x, recorder = branchy(), torch.randn(3, 4), Recorder()
    model.body[1].register_forward_hook(recorder.hook)
    compiled = build(model, [x])
    assert not recorder.seen
    compiled(x)
    assert_close(recorder.seen, [model.body[0](x).tanh()])


def test_a_hook_on_a_compiled_submodule_runs_once():
    model, x = branchy(), torch.randn(3, 4)
    model.body.register_forward_hook(lambda module, args, result: result * 2)
    compiled = build(model, [x])
    assert in_engines(compiled) == ["body", "head"]
    assert_matches(compiled, model, [x])


def test_autocast_is_that_of_the_time_of_compiling(device):
    def forward(m, x):
        y = m.body(x)
        with torch.autocast(device, enabled=False):
            return y, m.head(x) if y.sum() > -100 else x

    model, x = branchy(device, forward), torch.randn(3, 4, device=device)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        compiled, expected = build(model, [x]), model(x)
    assert_close(compiled(x), expected, atol=2e-2, rtol=2e-2)


def test_refit_and_deepcopy(device):
    def forward(m, x):
        return branching(m, x) * m.gain

    model, other = (branchy(device, forward, gain=nn.Parameter(torch.rand(4))) for _ in range(2))
    x = torch.randn(3, 4, device=device)
    with torch.inference_mode():
        compiled = build(model, [x])
    twin = copy.deepcopy(compiled)
    for wrong in ({"gain": torch.ones(5)}, {"extra": torch.ones(1)}):
        with pytest.raises(cupola.InputError, match=f"nothing has changed.*'{next(iter(wrong))}'"):
            compiled.refit(other.state_dict() | wrong)
    assert_matches(compiled, model, [x])
    compiled.refit(other.state_dict())
    assert_matches(compiled, other, [x])
    assert_matches(twin, model, [x])


@pytest.mark.parametrize(
    "save", [lambda x: cupola.save(x, io.BytesIO()), pickle.dumps], ids=["save", "pickle"]
)
def test_saving_says_why_it_cannot(save):
    with pytest.raises(cupola.UnsupportedError, match="cannot be saved.*branches.*: body, head"):
        save(build(branchy(), [torch.randn(3, 4)]))


class Box:
    def __init__(self, tensor):
        self.tensor = tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [(Box, lambda x: x.tensor), (lambda x: {(0, 1): x}, lambda x: x[0, 1])],
    ids=["object", "keys"],
)
def test_arguments_and_results_that_an_engine_cannot_describe(pack, unpack):
    model, x = Parts(lambda m, x: pack(m.body(unpack(x))), body=layers()), pack(torch.randn(3, 4))
    compiled = build(model, [x])
    assert in_engines(compiled) == ["body"]
    assert_close(unpack(compiled(x)), unpack(model(x)))


def test_it_stands_in_for_its_model():
    model = branchy(config={"width": 4})
    compiled = build(model, [torch.randn(3, 4)])
    assert inspect.signature(compiled.forward) == inspect.signature(model.forward)
    assert (compiled.config, compiled.dtype) == (model.config, torch.float32)
    assert not compiled.to("cpu").train().body.training
    with pytest.raises(cupola.UnsupportedError, match="cannot change"):
        compiled.half()


def test_inside_torch_compile_and_before_backward():
    model, x = branchy(), torch.randn(3, 4)
    compiled = build(model, [x])
    assert_matches(torch.compile(lambda x: compiled(x), backend="eager"), model, [x])
    with pytest.raises(cupola.UnsupportedError, match="backward reached"):
        compiled(x.requires_grad_()).sum().backward()


@pytest.mark.usefixtures("drop_in")
def test_the_drop_in(tmp_path):
    model, x = branchy(), torch.randn(3, 4)
    compiled = torch_tensorrt.compile(model, inputs=[x], torch_executed_modules=["head"])
    assert in_engines(compiled) == ["body"]
    assert_matches(copy.deepcopy(compiled).module(), model, [x])
    with pytest.raises(cupola.UnsupportedError, match="cannot be saved"):
        torch_tensorrt.save(compiled, tmp_path / "model.ep", inputs=[x])


def test_torch_executed_modules_within_a_piece_and_around_what_export_refuses():
    model = Parts(lambda m, x: m.tail(m.odd(x)), odd=branchy(), tail=layers())
    x = torch.randn(3, 4)
    compiled = build(model, [x], torch_executed_modules=["odd", "tail.1"])
    assert in_engines(compiled) == ["tail"]
    assert reasons(compiled).keys() == {"", "odd", "tail.1"}
    assert_matches(compiled, model, [x])


def test_refusals():
    x = torch.randn(3, 4)
    with pytest.raises(cupola.UnsupportedError, match="(?s)branches.*With fallback=True"):
        harness.build(branchy(), [x])
    with pytest.raises(cupola.UnsupportedError, match="branches"):
        build(branchy(), [x], target="sm_90")
    with pytest.raises(cupola.UnsupportedError, match="(?s)branches.*cannot be copied.*lock"):
        build(branchy(lock=threading.Lock()), [x])
    model = branchy(function=lambda m, x: branching(model, x))
    with pytest.raises(cupola.UnsupportedError, match="the original's tensors"):
        build(model, [x])
