"""Models that write to their inputs and buffers. `traps/aliasing.py` has more."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.harness import Function, Parts, build
from torch import nn

import cupola

pytestmark = pytest.mark.filterwarnings("ignore:These operations run in PyTorch")


class Cache(nn.Module):
    """Has room for four tokens, and fails on a fifth."""

    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(4, 256))
        self.register_buffer("length", torch.zeros(1, dtype=torch.int64))
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, token):
        self.keys.index_copy_(0, self.length, token * self.scale)
        self.length += 1
        return self.keys.sum(0).relu()


@pytest.fixture(params=[(), ("relu",)], ids=["whole", "divided"])
def divide(request):
    return {"fallback": True, "torch_executed_ops": request.param}


@pytest.fixture
def cached(device, divide):
    model, token = nn.Sequential(Cache()).to(device), torch.ones(1, 256, device=device)
    compiled = build(model, [token], verify=True, **divide)
    assert compiled.report.comparison.error == 0
    assert not model[0].keys.any() and model[0].length == 0
    return compiled, token


def test_state_shows_as_buffers_and_is_written_in_place(cached):
    compiled, token = cached
    buffers = dict(compiled.named_buffers())
    assert list(buffers) == list(compiled.state_dict()) == ["0.keys", "0.length"]
    assert [compiled(token)[0].item() for _ in range(3)] == [2, 4, 6]
    assert buffers["0.keys"][:, 0].tolist() == [2, 2, 2, 0]
    assert compiled.report.memory.activations < buffers["0.keys"].nbytes

    for buffer in compiled.buffers():
        buffer.zero_()
    assert compiled(token)[0] == 2
    compiled.get_submodule("0").keys = torch.ones_like(buffers["0.keys"])
    assert compiled(token)[0] == 5
    compiled.load_state_dict(buffers)
    assert compiled(token)[0] == 4


def test_copies_start_from_the_current_state_and_go_their_own_way(cached, tmp_path):
    compiled, token = cached
    compiled(token)
    cupola.save(compiled, tmp_path / "model.cupola")
    copies = [copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))]
    for each in [*copies, cupola.load(tmp_path / "model.cupola"), compiled]:
        assert [each(token)[0].item() for _ in range(2)] == [4, 6]


def test_calls_from_many_threads_take_turns(device, divide):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(4096))

        def forward(self, step):
            self.count.copy_(self.count.relu() + step)
            return self.count[-1]

    step = torch.ones((), device=device)
    compiled = build(Counter().to(device), [step], **divide)

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return torch.stack([compiled(step) for _ in range(50)]).tolist()

    with ThreadPoolExecutor(4) as pool:
        counts = [count for counts in pool.map(work, range(4)) for count in counts]
    assert sorted(counts) == list(range(1, 201))


@pytest.mark.gpu
def test_a_new_module_is_ready_on_any_stream(divide):
    """Its state and weights are copied on the current stream, which here is far behind."""

    def forward(self, step):
        return self.count.copy_(self.count.relu() + step * self.gain) + 0

    parts = {"count": nn.Buffer(torch.full([64], 37.0)), "gain": nn.Buffer(torch.full([64], 5.0))}
    step, other = torch.ones((), device="cuda"), torch.cuda.Stream()
    compiled = build(Parts(forward, **parts).cuda(), [step], **divide)
    assert compiled(step).tolist() == [42] * 64
    torch.cuda._sleep(1_000_000_000)
    twin = copy.deepcopy(compiled)
    with torch.cuda.stream(other):
        assert twin(step).tolist() == [47] * 64


def test_written_inputs(device, divide):
    model = Function(lambda x, y: (x.add_(y) * y).relu())
    base = torch.ones(2, 8, device=device, requires_grad=True)
    compiled = build(model, list(base.detach()), **divide)
    with pytest.raises(cupola.InputError, match=r"args\[0\].*args\[1\]"):
        compiled(base.view(-1)[:8], base.view(-1)[4:12])
    with pytest.raises(cupola.InputError, match=r"args\[0\]"):
        compiled(base[0, :1].expand(8), base[1])

    square = base * base
    compiled(base[0], base[1])  # They share a storage, but no element.
    assert base[:, 0].tolist() == [2, 1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        square.sum().backward()


def test_cache_that_is_an_argument(device):
    def step(cache, token, position):
        cache[:, position] = token
        return cache.sum(1)

    cache, token = torch.zeros(2, 64, 8, device=device), torch.ones(2, 1, 8, device=device)
    positions = torch.arange(3, device=device)[:, None]
    compiled = build(Function(step), [cache, token, positions[0]], verify=True)
    assert [compiled(cache, token, at)[0, 0].item() for at in positions] == [1, 2, 3]
    assert compiled.report.memory.activations < cache.nbytes


def test_buffers_that_share_memory_are_refused():
    model = Cache()
    model.scale = model.keys[0, 0]
    with pytest.raises(cupola.UnsupportedError, match="'keys'.* 'scale'"):
        build(model, [torch.ones(1, 256)])


def test_a_write_through_data_is_a_write(device):
    model = Function(lambda x: model.total.data.add_(x.data.mul_(2)) + 1)
    model.register_buffer("total", torch.zeros(2, device=device))
    compiled, x = build(model, [torch.ones(2, device=device)]), torch.ones(2, device=device)
    assert [compiled(x)[0].item() for _ in range(2)] == [3, 7] and x[0] == 4


def test_buffer_that_grows_is_refused():
    class Growing(Cache):
        def forward(self, token):
            self.keys = torch.cat([self.keys, token])
            return self.keys.sum(0)

    model = nn.Sequential(Growing())
    with pytest.raises(
        cupola.UnsupportedError, match=r"'0.keys' from .*\[4, 256\] to .*\[5, 256\]"
    ):
        build(model, [torch.ones(1, 256)], fallback=True)
    assert len(model[0].keys) == 4
