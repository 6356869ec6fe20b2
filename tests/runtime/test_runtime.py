"""Calls: graphs, streams, threads and memory."""

import contextlib
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.harness import Function, assert_matches, build, check
from torch import nn, randn

import cupola


def network(device, depth=3):
    layers = [[nn.Linear(256, 256), nn.GELU(), nn.LayerNorm(256)] for _ in range(depth)]
    model = nn.Sequential(*(layer for block in layers for layer in block))
    return model.eval().to(device, torch.float16 if device == "cuda" else torch.float32)


def batch(model):
    return randn(96, 256).to(next(model.parameters()))


def test_the_arena_does_not_grow_with_depth(device):
    models = [network(device, depth) for depth in (3, 6, 12)]
    small, medium, large = (build(model, [batch(model)]).report.memory for model in models)
    assert large.activations == small.activations > 0
    assert large.weights - medium.weights == 2 * (medium.weights - small.weights) > 0


def test_tied_weights_are_held_once(device):
    model = nn.Sequential(nn.Embedding(512, 64), nn.Linear(64, 512, bias=False))
    model[1].weight = model[0].weight
    compiled = check(model, [torch.randint(512, (4, 8))], device, precision="fp32")
    assert compiled.report.memory.weights == 512 * 64 * 4


def test_threads_get_their_own_results(device):
    model = network(device)
    inputs = [batch(model) for _ in range(4)]
    compiled = build(model, inputs[:1])
    expected = [compiled(x).cpu() for x in inputs]

    def work(n):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" and n % 2 else None):
            return all(torch.equal(compiled(inputs[n]).cpu(), expected[n]) for _ in range(30))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_an_index_out_of_range_is_reported_and_then_forgotten(device):
    model = nn.Embedding(10, 16).to(device)
    good, bad = (torch.tensor([3, last], device=device) for last in (9, 10**9))
    compiled = build(model, [good])
    culprit = "this call" if device == "cpu" else "an earlier call"
    with pytest.raises(cupola.InputError, match=f"out of range in {culprit}"):
        compiled(bad).cpu()
        compiled(good)
    assert_matches(compiled, model, [good], exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("index", [-1, 10, 2**40])
def test_an_index_out_of_range_gives_nan(device, dtype, index):
    """The result is written to an input, since on the CPU the faulty call returns nothing."""
    model = Function(lambda out, table, ids: out.copy_(nn.functional.embedding(ids, table)).sum())
    out, table = (randn(rows, 16, device=device, dtype=dtype) for rows in (3, 10))
    compiled = build(model, [out, table, torch.tensor([0, 1, 2], device=device)])
    with contextlib.suppress(cupola.InputError):
        compiled(out, table, torch.tensor([9, index, 0], device=device))
    assert out[1].isnan().all()
    assert torch.equal(out[::2], table[[9, 0]])


@pytest.mark.gpu
def test_an_index_out_of_range_shows_inside_the_caller_s_own_graph():
    model = nn.Sequential(nn.Embedding(10, 64), nn.Linear(64, 8)).cuda().half()
    ids = torch.tensor([3, 9], device="cuda")
    compiled, graph = build(model, [ids]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = compiled(ids)
    ids[1] = 10
    graph.replay()
    assert y.isnan().tolist() == [[False] * 8, [True] * 8]


@pytest.mark.gpu
def test_neither_a_build_nor_a_call_fails_another_thread_s_synchronize():
    """Only cuBLASLt is quick in float64, so the engine has steps that must be captured."""
    model = nn.Sequential(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 512)).cuda().double()
    x, stop = randn(512, 512, device="cuda").double(), threading.Event()

    def synchronize():
        while not stop.wait(1e-4):
            torch.cuda.synchronize()

    with ThreadPoolExecutor(2) as pool:
        others = [pool.submit(synchronize) for _ in range(2)]
        try:
            shapes = ({0: torch.export.Dim("n", max=512)},)
            compiled = build(model, [x], dynamic_shapes=shapes, optimization_level=1)
            results = [(n, compiled(x[:n])) for n in range(400, 512) for _ in range(5)]
        finally:
            stop.set()
    assert [other.exception() for other in others] == [None, None]
    assert "cublaslt" in {kernel.tactic for kernel in compiled.report.kernels}
    for n, result in results:
        torch.testing.assert_close(result, model(x[:n]))


def test_a_call_that_runs_out_of_memory_leaves_the_module_usable(device):
    model, x = Function(lambda x: x[:, None] + x), randn(8, device=device)
    compiled = build(model, [x], dynamic_shapes=(({0: torch.export.Dim("n")},),))
    with pytest.raises(cupola.DeviceError, match="no memory is left") as caught:
        compiled(torch.zeros(2**20, device=device))
    assert isinstance(caught.value, torch.OutOfMemoryError if device == "cuda" else RuntimeError)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), cupola.DeviceError)
    assert_matches(compiled, model, [x])


def test_a_build_that_runs_out_of_memory_leaves_the_process_usable(device):
    x = randn(2**20, device=device)
    model = Function(lambda y: y[:, None] + (y if device == "cuda" else x[:, None].mul(x).tanh()))
    with pytest.raises(cupola.DeviceError, match="no (room|memory)"):
        build(model, [x], optimization_level=1)
    check(torch.tanh, [x], device)


@pytest.mark.gpu
def test_overlapped_graph_gives_the_bits_of_serial_launches():
    model = network("cuda", 6)
    inputs = [batch(model) for _ in range(100)]
    compiled = build(model, inputs[:1])
    results = [compiled(x) for x in inputs]  # All in flight at once, each patched in.
    for x, result in zip(inputs, results, strict=True):
        # A new module has no graph yet, so its first call launches each kernel in turn.
        assert torch.equal(result, copy.deepcopy(compiled)(x))


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "copies"), [(64, 2), (4096, 0)])
def test_a_library_that_is_the_whole_model_needs_no_copies_unless_it_is_small(width, copies):
    model = nn.Linear(256, width, bias=False).eval().double().cuda()
    inputs = [randn(24, 256, device="cuda").double() for _ in range(5)]
    compiled = build(model, inputs[:1])
    tactics = [kernel.tactic for kernel in compiled.report.kernels]
    assert len(tactics) == 1 + copies * ("cublaslt" in tactics)
    for x, result in [(x, compiled(x)) for x in inputs]:
        torch.testing.assert_close(result, model(x))


@pytest.mark.gpu
def test_a_library_reads_and_writes_the_caller_s_large_tensors_in_place():
    """Float64 products are the library's. The middle one is recorded, and the others are direct."""
    layers = [nn.Linear(256, 300), nn.Tanh(), nn.Linear(300, 256), nn.Tanh()]
    model = nn.Sequential(*layers, nn.Linear(256, 4096, bias=False)).eval().double().cuda()
    inputs = [randn(1024, 256, device="cuda").double() for _ in range(5)]
    compiled = build(model, inputs[:1])
    assert all(kernel.ops != ("copy",) for kernel in compiled.report.kernels)
    assert compiled.report.kernels[-1].tactic == "cublaslt"
    for x, result in [(x, compiled(x)) for x in inputs]:
        torch.testing.assert_close(result, model(x))


@pytest.mark.gpu
def test_a_call_inside_the_caller_s_own_graph():
    model = network("cuda")
    x, other = batch(model), batch(model)
    compiled = build(model, [x])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = compiled(x)
    x.copy_(other)
    graph.replay()
    assert torch.equal(y, compiled(other))


@pytest.mark.gpu
def test_the_caller_s_graph_follows_a_refit_and_outlasts_other_sizes():
    model, other = network("cuda", 1), network("cuda", 1)
    x = batch(model)[:7]
    compiled = build(model, [batch(model)], dynamic_shapes=({0: torch.export.Dim("n", max=96)},))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = compiled(x)
    for size in range(8, 96):
        compiled(batch(model)[:size])
    compiled.refit(other.state_dict())
    graph.replay()
    assert torch.equal(y, compiled(x))
    assert_matches(compiled, other, [x])


@pytest.mark.gpu
def test_a_refit_waits_for_a_call_that_is_still_queued():
    model = network("cuda", 1)
    x = batch(model)
    compiled = build(model, [x])
    expected, state = compiled(x), network("cpu", 1).half().state_dict()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        compiled(x), compiled(x)
        torch.cuda._sleep(500_000_000)
        queued = compiled(x)
    compiled.refit(state)
    assert torch.equal(queued, expected)
    assert not torch.equal(compiled(x), expected)


@pytest.mark.gpu
def test_calls_that_write_follow_each_other_across_streams():
    model = Function(lambda total, x: total.mul_(2).add_(x).sum())
    total, *inputs = (torch.full((4,), float(n), device="cuda") for n in range(3))
    compiled = build(model, [total.clone(), inputs[0]])
    streams = [torch.cuda.Stream() for _ in inputs]
    for delay in (0, 0, 200_000_000):
        total.zero_()
        torch.cuda.synchronize()
        for stream, x, cycles in zip(streams, inputs, (delay, 0), strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(cycles)
                compiled(total, x)
        torch.cuda.synchronize()
        assert total.tolist() == [4] * 4


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_it_runs_on_its_own_gpu_whichever_is_current():
    model = network("cuda").to("cuda:1")
    x = batch(model)
    compiled = build(model, [x])
    with torch.cuda.device(0):
        for _ in range(3):
            assert_matches(compiled, model, [x])
        with pytest.raises(cupola.InputError, match="is on cuda:0, but the engine is on cuda:1"):
            compiled(x.to("cuda:0"))


@pytest.mark.gpu
def test_a_call_keeps_its_place_on_the_current_stream():
    model = network("cuda")
    x = batch(model)
    compiled = build(model, [x])
    expected = compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            late = torch.zeros_like(x)
            torch.cuda._sleep(2_000_000)
            assert torch.equal(compiled(late.copy_(x)), expected)


@pytest.mark.gpu
def test_a_recorded_library_call_clears_its_counter_each_time():
    """At this size the fastest are persistent kernels, which take their tiles from a counter."""
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 8))
    model = model.eval().cuda().half()
    inputs = [randn(200_000, 64, device="cuda").half() for _ in range(4)]
    compiled = build(model, inputs[:1], optimization_level=2)
    for x in inputs:
        assert torch.equal(compiled(x), copy.deepcopy(compiled)(x))
