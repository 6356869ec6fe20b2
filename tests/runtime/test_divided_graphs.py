"""A divided model's ATen calls and engines, replayed as CUDA graphs."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import harness
from support.harness import Parts, assert_matches
from torch import nn, randn

import cupola
from cupola.runtime import recording, stretches
from cupola.runtime.interpreter import Interpreter

pytestmark = pytest.mark.filterwarnings("ignore:These operations run in PyTorch")
CALLS = []


@torch.library.custom_op("graph_test::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(x)
    return x + 1


@counted.register_fake
def _(x):
    return torch.empty_like(x)


@pytest.fixture(autouse=True)
def _alone(request, monkeypatch):
    """A worker of pytest's has a second thread, which stays away from the GPU."""
    if "thread" not in request.node.name:
        monkeypatch.setattr(recording, "_is_only_thread", lambda: True)


def stages(m, x):
    for layer in m.layers:
        x = torch.special.i0e(layer(x)).cummax(-1)[0]
    return x


def staged(function=stages, device="cuda", **parts):
    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
    return Parts(function, layers=layers, **parts).to(device)


def build(model, inputs, **options):
    left = ["aten.special_i0e", "aten.cummax", *options.pop("left", [])]
    options = {"fallback": True, "precision": "fp32", "torch_executed_ops": left} | options
    return harness.build(model, inputs, **options)


def launches(compiled, *inputs):
    """Of a call that recurs: those of graphs, and those of single kernels."""
    for _ in range(4):
        compiled(*inputs)
    with torch.profiler.profile() as profile:
        compiled(*inputs)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if "Launch" in event.name]
    graphs = sum("Graph" in name for name in names)
    return graphs, len(names) - graphs


def test_which_steps_make_a_stretch(monkeypatch):
    def forward(m, x):
        y = stages(m, counted(stages(m, x)))
        m.total.add_(y.sum())
        return torch.special.i0e(y * torch.rand_like(y))

    found = []

    class Recorder:
        def __init__(self, routine, interpreter, *_):
            found.append([step.get("call", "engine") for step in routine["steps"]])
            self.run = interpreter.prepare(routine)

        def __call__(self, sizes, *inputs):
            return self.run(inputs, sizes)

    monkeypatch.setattr(stretches, "Recorder", Recorder)
    model, x = staged(forward, "cpu", total=nn.Buffer(torch.zeros(()))), randn(4, 16)
    executor = build(model, [x])._executor
    case = executor.cases[0]
    interpreter = Interpreter(case.runners, case.stored, x.device)
    grouped = stretches.with_graphs(case.routine, interpreter, executor.engines, case.runners)
    assert [each.count("engine") for each in found] == [3, 3]
    assert not any("rand" in call or "counted" in call for each in found for call in each)
    results = []
    for run in (grouped, interpreter.prepare(case.routine)):
        torch.manual_seed(0)
        results.append(run([x, torch.zeros(())], {}))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_call_is_one_graph_and_its_results_are_its_own():
    model = staged()
    sizes = cupola.Input(min_shape=(1, 16), opt_shape=(4, 16), max_shape=(64, 16))
    compiled = build(model, [sizes])
    inputs = [randn(rows, 16, device="cuda") for rows in (4, 9, 4, 9)] + [randn(16, 4).cuda().T]
    first = [compiled(x) for x in inputs]
    with torch.inference_mode():
        later = [[compiled(x) for x in inputs] for _ in range(2)]
    later += [[compiled(x) for x in inputs] for _ in range(2)]
    torch.testing.assert_close(later, [first] * 4, rtol=0, atol=0)
    assert_matches(compiled, model, inputs[:1])
    assert launches(compiled, inputs[0]) == (1, 0)


@pytest.mark.gpu
def test_custom_ops_random_ops_and_state_stay_between_graphs():
    def forward(m, x):
        y = stages(m, counted(stages(m, x)))
        m.total.add_(y.sum())
        return y + torch.rand_like(y)

    model, x = staged(forward, total=nn.Buffer(torch.zeros(()))), randn(4, 16, device="cuda")
    compiled = build(model, [x])
    CALLS.clear()
    for call in range(5):
        results = []
        for side in (compiled, model):
            torch.manual_seed(call)
            with torch.no_grad():
                results.append((side(x * call), side.total))
        torch.testing.assert_close(*results)
    torch.testing.assert_close(CALLS[::2], CALLS[1::2])
    assert launches(compiled, x)[0] <= 4


@pytest.mark.gpu
def test_an_op_that_waits_is_not_recorded():
    model = staged(lambda m, x: stages(m, x).masked_fill(x > 0, x.amax()))
    x = randn(4, 16, device="cuda")
    compiled = build(model, [x], left=["aten.masked_fill"])
    for scale in range(1, 6):
        assert_matches(compiled, model, [x * scale])
    assert torch.cuda.get_sync_debug_mode() == 0


@pytest.mark.gpu
def test_a_graph_follows_new_weights():
    model, x = staged(), randn(4, 16, device="cuda")
    frozen = build(model, [x])
    live = build(model, [x], _live=list(model.parameters()))
    assert launches(frozen, x) == launches(live, x) == (1, 0)
    assert not any(engine.is_captured for engine in frozen._executor.engines)
    model.load_state_dict(staged().state_dict())
    frozen.refit(model.state_dict())
    for compiled in (frozen, live, copy.deepcopy(frozen)):
        assert_matches(compiled, model, [x])


@pytest.mark.gpu
def test_a_replay_reports_an_index_out_of_range():
    model = staged(lambda m, ids: stages(m, m.table(ids)), table=nn.Embedding(5, 16))
    ids = torch.tensor([1, 4], device="cuda")
    compiled = build(model, [ids])
    assert launches(compiled, ids) == (1, 0)
    compiled(ids + 1)
    torch.cuda.synchronize()
    with pytest.raises(cupola.InputError, match="out of range"):
        compiled(ids)
    assert_matches(compiled, model, [ids])


@pytest.mark.gpu
def test_within_the_callers_own_capture():
    model, x = staged(), randn(4, 16, device="cuda")
    compiled, graph, stream = build(model, [x]), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        assert launches(compiled, x) == (1, 0)
    with torch.cuda.graph(graph, stream=stream):
        result = compiled(x)
    x.neg_()
    graph.replay()
    assert torch.equal(result, compiled(x))


@pytest.mark.gpu
def test_graphs_serve_many_callers_on_many_streams():
    inputs = list(randn(4, 4, 16, device="cuda"))
    compiled, streams = build(staged(), inputs[:1]), [torch.cuda.Stream() for _ in range(2)]
    expected = [compiled(x) for x in inputs]
    torch.cuda.synchronize()

    def work(index, calls=200):
        with torch.cuda.stream(streams[index % 2]):
            results = [compiled(inputs[index]) for _ in range(calls)]
            return all(torch.equal(each, expected[index]) for each in results)

    assert all(work(index, 3) for index in range(2))
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.setattr(recording, "_is_only_thread", lambda: False)
        assert all(pool.map(work, range(4)))


@pytest.mark.gpu
def test_no_call_makes_another_thread_fail():
    model, x = staged(), randn(4, 16, device="cuda")
    compiled, is_done = build(model, [x]), threading.Event()

    def disturb():
        while not is_done.is_set():
            randn(8, device="cuda")
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(disturb)
        try:
            for _ in range(20):
                assert_matches(compiled, model, [x])
        finally:
            is_done.set()
        other.result()


def test_a_thread_rules_out_a_capture():
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(recording._is_only_thread).result()
        assert not recording._is_only_thread()


def test_a_routines_names_are_never_read_as_python():
    name = "x) or print('run') or (x"
    step = {"call": "aten.neg.default", "args": [], "kwargs": {"self": {"value": name}}}
    routine = {
        "inputs": [name],
        "steps": [step | {"result": "]"}],
        "outputs": [{"value": "]"}, name],
    }
    run = Interpreter([], {}, torch.device("cpu")).prepare(routine)
    assert run([torch.tensor(2)], {}) == [-2, name]
