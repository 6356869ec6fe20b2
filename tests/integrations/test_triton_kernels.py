"""A user's Triton kernel as a step of the engine. Without a GPU, these build for an absent one."""

import copy
import io
import json

import pytest
import torch
from support.engine_files import rewrite
from support.harness import Function, Parts, assert_matches, build, place
from torch import nn, randn
from torch.export import Dim

import cupola
from cupola.backend import backend

pytest.importorskip("triton")
from support import triton_kernels as kernels
from support.triton_kernels import axpy, halve, histogram, moments, product


def built(model, inputs, device, **options):
    target = {"target": "sm_90"} if device == "cpu" else {}
    return build(model, inputs, **target, **options)


def steps(compiled):
    return [x.ops[0] if x.tactic == "triton" else "ours" for x in compiled.report.kernels]


def assert_same(compiled, model, inputs):
    """Calls are direct, then recorded, then replayed on other tensors. They may write to those."""
    for _ in range(3 if inputs[0].is_cuda else 0):
        ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
        with torch.no_grad():
            results, expected = compiled(*ours), model(*theirs)
        torch.testing.assert_close((results, ours), (expected, theirs), rtol=0, atol=0)


def whole(*shape, dtype=torch.float32):
    """Their sums are exact in any order."""
    return torch.randint(-8, 9, shape).to(dtype)


def halves_of_one_tensor(x):
    both = x * 2
    axpy(both[0], both[1], out=both[1])
    return both


def old_value_is_still_needed(x):
    old = x + 1
    new = old.clone()
    return axpy(new, out=new), old * 3


def partly_written(x):
    out = x.new_full([2, *x.shape], 7)
    axpy(x, out=out[1])
    return out


def writes_its_input(x):
    halve(x)
    return x + 1


CASES = {
    "between_layers": (lambda x: axpy(x * 2, x).abs(), [3, 100], ["ours", "axpy_kernel", "ours"]),
    "twice": (lambda x: axpy(axpy(x), scale=3), [257], ["axpy_kernel"] * 2),
    "several_results": (moments, [5, 37], ["moments_kernel"]),
    "an_unused_result": (lambda x: moments(x)[1], [5, 37], ["moments_kernel"]),
    "an_odd_slice": (lambda x: moments((x * 2)[1:, 3:20]), [5, 37], ["ours", "moments_kernel"]),
    "transposed": (lambda x: axpy(x.T), [5, 7], ["axpy_kernel", "ours"]),
    "tuples_and_loops": (kernels.walk, [9], ["walk_kernel"]),
    "halves_of_one_tensor": (halves_of_one_tensor, [2, 33], ["ours", "axpy_kernel"]),
    "old_value_is_still_needed": (old_value_is_still_needed, [40], None),
    "partly_written": (partly_written, [40], ["ours", "axpy_kernel"]),
    "writes_its_input": (writes_its_input, [40], ["axpy_kernel", "ours"]),
    "nothing_to_do": (lambda x: axpy(x[:0] * 2), [4], []),
    "descriptors": (kernels.tiles, [20, 32], ["tiles_kernel"]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_is_a_step(name, device):
    function, shape, expected = CASES[name]
    if name == "descriptors" and device == "cuda":
        kernels.allocate_scratch()
    model, inputs = Function(function), place([whole(*shape)], device)
    compiled = built(model, inputs, device)
    assert steps(compiled) == expected if expected is not None else "axpy_kernel" in steps(compiled)
    assert len(compiled._executor.interface.written) == (name == "writes_its_input")
    assert_same(compiled, model, inputs)


def test_state_is_written_in_place(device):
    counts = nn.Buffer(torch.zeros(1000, dtype=torch.int32))
    model = Parts(lambda m, ids: histogram(ids, m.counts).sum(), counts=counts).to(device)
    inputs = [torch.randint(1000, (50,), device=device)]
    compiled = built(model, inputs, device, optimization_level=3, verify=True)
    assert steps(compiled)[0] == "count_kernel"  # No copy comes before it.
    assert_same(compiled, model, inputs)
    assert torch.equal(compiled.counts, model.counts)


def test_grids_and_arguments_follow_dynamic_sizes(device):
    model = Function(lambda x: moments(axpy(x * 2)))
    sizes = cupola.Input(min_shape=(1, 20), opt_shape=(8, 30), max_shape=(99, 64), device=device)
    compiled = built(model, [sizes], device)
    assert len(compiled.report.cases) == 2  # One for each power of 2.
    for shape in ((1, 20), (16, 32), (99, 33), (7, 64)):
        assert_same(compiled, model, place([whole(*shape)], device))


def test_a_size_that_may_need_64_bits_has_them(device, tmp_path, monkeypatch):
    monkeypatch.setenv("CUPOLA_DUMP", str(tmp_path))
    model, inputs = Function(axpy), place([whole(6, 1024)], device)
    for most, kind in ((2**20, "i32"), (2**22, "i64")):
        compiled = built(model, inputs, device, dynamic_shapes=(({0: Dim("n", min=2, max=most)},),))
        assert (
            json.dumps(json.dumps({"type": kind}))[1:-1] in (tmp_path / "00-lowered.ir").read_text()
        )
        assert_same(compiled, model, inputs)


def mixed():
    def forward(m, x):
        return axpy(product(m.first(x).relu(), m.weight)).float().sum(1)

    weight = nn.Parameter(whole(32, 32, dtype=torch.float16))
    model = Parts(forward, first=nn.Linear(32, 32, bias=False).half(), weight=weight)
    model.first.weight.data = whole(32, 32, dtype=torch.float16).sign()
    return model, whole(40, 32, dtype=torch.float16).sign()


@pytest.mark.parametrize("is_exported", [False, True])
def test_an_autotuned_triton_op_with_weights(is_exported, device):
    model, x = mixed()
    model, x = model.to(device), x.to(device)
    kernels.product_kernel.cache.clear()
    if is_exported:
        model = Parts(lambda m, x: product(x, m.weight), weight=model.weight)
    source = torch.export.export(model, (x,)) if is_exported else model
    compiled = built(source, [x], device)
    assert "product_kernel" in steps(compiled)
    assert len(kernels.product_kernel.cache) == (device == "cuda")
    assert_same(compiled, model, [x])
    model.weight.data.neg_()
    compiled.refit(model.state_dict())
    assert_same(compiled, model, [x])


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_pointer_reaches_its_whole_storage_even_in_inference_mode(is_exported, device):
    model, inputs = Function(kernels.add_rows), place([whole(3, 32)], device)
    source = torch.export.export(model, tuple(inputs)) if is_exported else model
    with torch.inference_mode():
        compiled = built(source, inputs, device)
    assert steps(compiled) == ["ours", "add_rows_kernel"]
    assert_same(compiled, model, inputs)


def test_a_file_holds_the_kernel_for_its_own_architecture(device):
    model, inputs = Function(lambda x: axpy(x * 2)), place([whole(70)], device)
    file = io.BytesIO()
    cupola.save(built(model, inputs, device), file)
    with pytest.raises(cupola.EngineFileError, match="kernel 'axpy_kernel' was compiled for sm_"):
        cupola.load(io.BytesIO(file.getvalue()), device="cpu")
    if device == "cuda":
        assert_same(cupola.load(io.BytesIO(file.getvalue())), model, inputs)


@pytest.mark.gpu
def test_a_file_is_planned_again_around_its_kernel(tmp_path):
    model, inputs = Function(lambda x: axpy(x * 2)), [whole(70).cuda()]
    cupola.save(build(model, inputs), tmp_path / "first")
    path = rewrite(
        tmp_path / "first",
        tmp_path / "second",
        lambda engine: engine["plan"]["target"].update(shared_bytes=1 << 20),
    )
    with pytest.warns(match="less shared memory"):
        loaded = cupola.load(path)
    assert_same(loaded, model, inputs)


def test_what_cannot_be_a_step_is_named(device):
    inputs = place([whole(9)], device)
    with pytest.raises(cupola.UnsupportedError, match="'laundered_kernel' at triton_kernels.py"):
        built(Function(kernels.laundered), inputs, device)
    with pytest.raises(cupola.UnsupportedError, match="'axpy_kernel' .* depends on data"):
        built(Function(lambda x: axpy(x[x > 0])), inputs, device)

    model = Function(lambda x: axpy(kernels.laundered_op(x * 2)))
    with pytest.warns(match=r"cupola_tests.laundered \(it makes a pointer from an integer\)"):
        compiled = built(model, inputs, device, fallback=True)
    assert steps(compiled) == ["ours", "axpy_kernel"]
    assert_same(compiled, model, inputs)


@pytest.mark.filterwarnings("error:These operations", "error:torch_executed")
@pytest.mark.parametrize(
    "option",
    [{"torch_executed_ops": ["cupola_tests.halve"]}, {"torch_executed_modules": ["inner"]}],
)
def test_a_triton_op_can_be_left_to_pytorch(option, device):
    model = Parts(lambda m, x: m.inner(x * 2) * 3, inner=Function(writes_its_input))
    inputs = place([whole(9)], device)
    compiled = built(model, inputs, device, fallback=True, **option)
    assert "cupola_tests.halve" in [x.op for x in compiled.report.fallbacks]
    assert_same(compiled, model, inputs)


def test_a_triton_op_within_control_flow_stays_whole():
    model = Function(
        lambda x: torch.cond(x.sum() > 0, lambda x: kernels.add_rows(x), lambda x: -x, (x,))
    )
    with pytest.warns(match="control flow"):
        compiled = built(model, [whole(3, 32)], "cpu", fallback=True)
    assert "cupola_tests.add_rows" in json.dumps(compiled._executor.routine)


def test_on_the_cpu_a_triton_op_runs_its_cpu_kernel():
    model = Function(lambda x: writes_its_input(x * 2))
    with pytest.warns(match="cupola_tests.halve"):
        assert_matches(build(model, [randn(9)], fallback=True), model, [randn(9)])
    with pytest.raises(cupola.UnsupportedError, match="the engine is for the CPU"):
        build(Function(axpy), [randn(9)])


@pytest.mark.gpu
def test_a_call_is_one_graph_launch(tmp_path):
    model, x = mixed()
    model, x = model.cuda(), x.cuda()
    compiled = cupola.compile(model, (x,), fallback=False)
    assert_same(compiled, model, [x])
    with torch.profiler.profile() as profile:
        compiled(x)
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    launches = {x["args"]["correlation"] for x in events if x.get("cat") == "kernel"}
    names = {x["name"] for x in events}
    assert len(launches) == 1
    assert not any("LaunchKernel" in name for name in names)
    assert {"product_kernel", "axpy_kernel"} <= names


@pytest.mark.gpu
def test_a_kernel_overlaps_neither_neighbour():
    """Its neighbours are slow, and would let it start early or would not wait for it."""
    model = Function(lambda x: axpy(axpy(x.cumsum(1).remainder(5)).cumsum(1)).amax(1))
    inputs = [whole(64, 1 << 16).cuda()]
    compiled = build(model, inputs)
    for _ in range(4):
        assert_same(compiled, model, [inputs[0].random_(8)])


@pytest.mark.filterwarnings("ignore:These operations run in PyTorch")
def test_a_call_must_have_the_strides_that_a_kernel_was_given(device):
    model, x = Function(moments), whole(6, 40).to(device)[:, :20]
    compiled = built(model, [x], device, fallback=True)
    assert "moments_kernel" in steps(compiled)
    assert len(compiled._executor.interface.layouts) == 1
    if device == "cuda":
        assert_matches(compiled, model, [x], exact=True)
        with pytest.raises(cupola.InputError):
            compiled(x.contiguous())


@pytest.mark.gpu
def test_under_torch_compile():
    model, x = mixed()
    model, x = model.cuda(), x.cuda()
    torch.compiler.reset()
    options = {"optimization_level": 0, "fallback": False}
    compiled = torch.compile(model, backend=backend, options=options, fullgraph=True)
    for rows in (40, 17, 33):
        assert_same(compiled, model, [x[:rows]])


def test_the_example(device, tmp_path, monkeypatch, capsys):
    from examples import triton_kernel

    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["triton_kernel", str(tmp_path / "snake.cupola")])
    triton_kernel.main()
    output = capsys.readouterr().out
    assert "triton: snake_kernel" in output
    assert (tmp_path / "snake.cupola").exists()
    assert device == "cpu" or float(output.split("at most ")[1].split()[0]) < 1e-4
