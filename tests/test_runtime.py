"""Calls: graphs, streams, threads and memory."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import assert_matches, build, check
from torch import nn, randn

import cupola


def network(device, depth=3):
    layers = [[nn.Linear(256, 256), nn.GELU(), nn.LayerNorm(256)] for _ in range(depth)]
    model = nn.Sequential(*(layer for block in layers for layer in block))
    return model.eval().to(device, torch.float16 if device == "cuda" else torch.float32)


def batch(model):
    return randn(96, 256).to(next(model.parameters()))


def test_the_arena_does_not_grow_with_depth(device):
    shallow, deep = network(device, 3), network(device, 12)
    small, large = (build(model, [batch(model)]).report.memory for model in (shallow, deep))
    assert large.activations == small.activations > 0
    assert large.weights == 4 * small.weights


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
    with pytest.raises(cupola.InputError, match="out of range"):
        compiled(bad).cpu()
        compiled(good)
    assert_matches(compiled, model, [good], exact=True)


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
