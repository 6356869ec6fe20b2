"""What export alone would refuse: conversions, packed sequences and gradients."""

import io
import subprocess
import sys
import types

import pytest
import torch
from support import harness
from support.harness import Parts, assert_matches, build, check
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import cupola

pytestmark = pytest.mark.filterwarnings("ignore:These operations run in PyTorch")


def reloaded(compiled):
    cupola.save(compiled, file := io.BytesIO())
    return cupola.load(io.BytesIO(file.getvalue()))


def moves_its_tensors(m, x):
    m.table, m.shift = m.table.to(x), m.shift.to(x.device)
    m.layer.weight.data = m.layer.weight.data.to(x.device)
    return m.layer(x) * m.table + m.shift


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.layer.to(x.device)(x),
        lambda m, x: m.to(x).layer(x),
        lambda m, x: m.layer.type(x.dtype).eval()(x),
        lambda m, x: m.rnn.to(x.device, x.dtype)(x)[0],
        moves_its_tensors,
    ],
    ids=["device", "self", "type", "recurrent", "tensors"],
)
def test_a_conversion_that_changes_nothing(forward, device):
    tensors = {"table": torch.randn(4, device=device), "shift": nn.Buffer(torch.randn(4))}
    model = Parts(forward, layer=nn.Linear(4, 4), rnn=nn.GRU(4, 2), **tensors)
    assert not list(check(model, [torch.randn(3, 4)], device).buffers())


def test_a_conversion_that_changes_the_model_is_refused():
    model = Parts(lambda m, x: m.layer.double()(x.double()), layer=nn.Linear(4, 4))
    with pytest.raises(cupola.UnsupportedError, match="test_capture.py"):
        build(model, [torch.randn(3, 4)], fallback=True)
    assert model.layer.weight.dtype == torch.float32


def packing(m, x, lengths, initial=None):
    first = m.rnn.batch_first
    packed = pack_padded_sequence(x, lengths.cpu(), first, enforce_sorted=False)
    assert isinstance(packed, PackedSequence)
    y, last = m.rnn(packed, initial)
    return nn.utils.rnn.pad_packed_sequence(y, first, -1.0, total_length=5)[0], last


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (nn.GRU, {"bidirectional": True}),
        (nn.LSTM, {"bidirectional": True, "num_layers": 2, "dropout": 0.5}),
        (nn.LSTM, {"proj_size": 2, "bias": False, "batch_first": True}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
    ids=["gru", "deep", "projected", "relu"],
)
def test_packed_sequences_run_in_one_engine(cls, settings, device):
    model = Parts(packing, rnn=cls(3, 4, **settings)).to(device)
    x = torch.randn(4, 4, 3, device=device)
    initial = [model.rnn(x)[1]] if "proj_size" in settings or cls is nn.GRU else []
    initial = torch.utils._pytree.tree_map(torch.detach, initial)
    compiled = reloaded(check(model, [x, torch.tensor([4, 1, 3, 2]), *initial], device))
    x[(slice(None), 3) if "batch_first" in settings else 3] = torch.nan
    assert_matches(compiled, model, [x, torch.tensor([1, 3, 3, 2], device=device), *initial])
    assert nn.utils.rnn.pack_padded_sequence is pack_padded_sequence
    assert pack_padded_sequence.__module__ == "torch.nn.utils.rnn"


def test_a_sequence_is_padded_to_its_longest_over_a_range(device):
    def forward(m, x, lengths):
        y, lengths = pad_packed_sequence(m.rnn(pack_padded_sequence(x, lengths.cpu()))[0])
        return m.head(y), lengths

    model = Parts(forward, rnn=nn.LSTM(3, 4), head=nn.Linear(4, 2)).to(device)
    steps = cupola.Input(min_shape=(1, 2, 3), opt_shape=(4, 2, 3), max_shape=(6, 2, 3))
    compiled = reloaded(build(model, [steps, torch.tensor([3, 2], device=device)], fallback=True))
    for count, lengths in ((6, [4, 1]), (6, [6, 6]), (1, [1, 1])):
        call = torch.randn(count, 2, 3), torch.tensor(lengths)
        assert_matches(compiled, model, harness.place(call, device))


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_recurrent_layer_is_traced_to_the_users_line(is_packed):
    def forward(m, x, lengths):
        if is_packed:
            return pad_packed_sequence(m.rnn(pack_padded_sequence(x, lengths))[0], total_length=4)
        return m.rnn(x)[0]

    model = Parts(forward, rnn=nn.GRU(3, 4))
    report = build(model, [torch.randn(4, 2, 3), torch.tensor([4, 1])]).report
    files = {source.split(":")[0] for kernel in report.kernels for source in kernel.sources}
    assert files == {"test_capture.py"}


@pytest.mark.parametrize("length", [0, -1, 5])
def test_a_length_that_eager_refuses(length):
    compiled = build(Parts(packing, rnn=nn.GRU(3, 4)), [torch.randn(4, 2, 3), torch.tensor([4, 1])])
    with pytest.raises(cupola.InputError, match="out of range"):
        compiled(torch.randn(4, 2, 3), torch.tensor([2, length]))


def test_a_model_that_looks_into_a_packed_sequence_keeps_its_python():
    def forward(m, x, lengths):
        return m.rnn(pack_padded_sequence(m.embed(x), lengths))[0].data.mean(0)

    model = Parts(forward, embed=nn.Linear(3, 3), rnn=nn.GRU(3, 4))
    with pytest.warns(UserWarning, match="looks into a packed sequence at test_capture.py"):
        check(model, [torch.randn(4, 2, 3), torch.tensor([4, 1])], "cpu", fallback=True)


def forces(m, positions):
    energy = m.mlp((positions[:, None] - positions).square().sum(-1, True).add(1).sqrt()).sum()
    (slope,) = torch.autograd.grad(energy, positions, create_graph=m.training)
    return {"energy": energy, "forces": -slope}


@torch.enable_grad()
def enabling(m, positions):
    return forces(m, positions.detach().requires_grad_())


@pytest.mark.parametrize(
    ("forward", "requires_grad"),
    [(enabling, False), (lambda m, x: forces(m, x.requires_grad_()), False), (forces, True)],
    ids=["enabled inside", "enabled by the caller", "input requires grad"],
)
def test_autograd_grad_inside_forward(forward, requires_grad, device):
    def make():
        mlp = [nn.Linear(1, 8), nn.SiLU(), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 1)]
        return Parts(forward, mlp=nn.Sequential(*mlp)).to(device)

    model, x = make(), torch.randn(5, 3, device=device, requires_grad=requires_grad)
    shapes = {"args": ({0: torch.export.Dim("atoms", max=16)},)} if forward is enabling else None
    compiled = reloaded(build(model, [x], dynamic_shapes=shapes, precision="fp32", verify=True))
    assert x.requires_grad == requires_grad
    files = {line.partition(":")[0] for each in compiled.report.kernels for line in each.sources}
    assert files & {"harness.py", "test_capture.py"}
    for each in (model, make()):
        compiled.refit(each.state_dict())
        x = torch.randn(7 if shapes else 5, 3, device=device)
        assert_close(compiled(x), each(x.clone().requires_grad_()), atol=1e-4, rtol=1e-4)


def test_backward_inside_forward_is_refused():
    @torch.enable_grad()
    def forward(m, x):
        x = x.detach().requires_grad_()
        m.layer(x).sum().backward()
        return x.grad

    model = Parts(forward, layer=nn.Linear(3, 3))
    with pytest.raises(cupola.UnsupportedError, match=r"(?s)backward\(\) at test_.*autograd.grad"):
        build(model, [torch.randn(3)], fallback=True)
    assert model.layer.weight.grad is None


@pytest.mark.parametrize("persistent", [True, False])
def test_a_buffer_that_is_written_through_another_reference(persistent, device):
    def forward(m, x):
        m.cache.totals[0].add_(x)
        return m.cache.totals[0] + m.total

    total, x = torch.zeros(4, device=device), torch.ones(4, device=device)
    model = Parts(forward, cache=types.SimpleNamespace(totals=[total]))
    model.register_buffer("total", total, persistent)
    compiled = reloaded(build(model, [x], verify=True))
    assert model.cache.totals[0] is total
    assert_close([compiled(x), compiled(x), compiled.total, total], [2 * x, 4 * x, 2 * x, 0 * x])


def test_another_reference_to_a_buffer_that_is_assigned():
    def forward(m, x, source):
        m.total = getattr(m, source) + x
        return m.total

    model, x = Parts(forward, total=nn.Buffer(torch.zeros(4))), torch.ones(4)
    vars(model)["first"] = model.total
    compiled = build(model, [x, "total"])
    assert_close([compiled(x, "total") for _ in range(2)], [x, 2 * x])
    with pytest.raises(cupola.UnsupportedError, match="buffer 'total', and uses 'first'"):
        build(model, [x, "first"])


@pytest.mark.parametrize("wrapper", ["WithStaticCache", "ForDecoderOnlyLM"])
def test_transformers_wrapper_with_a_static_cache(device, wrapper):
    transformers = pytest.importorskip("transformers")
    from transformers.integrations import executorch

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    decoder = transformers.LlamaForCausalLM(config).eval().to(device)
    decoder.generation_config.cache_implementation = "static"
    model = getattr(executorch, f"TorchExportableModule{wrapper}")(decoder, 1, 8, device)
    ids, positions = torch.randint(20, (1, 3), device=device), torch.arange(3, device=device)
    calls = [{"input_ids": ids[:, [i]], "cache_position": positions[[i]]} for i in range(3)]
    if wrapper == "ForDecoderOnlyLM":  # Its own forward drops the position, and fails in eager.
        model = model.export(**calls[0])
    compiled = build(model, [], calls[0], precision="fp32")
    with torch.no_grad():
        expected = decoder(ids, use_cache=False).logits
    assert_close(torch.cat([compiled(**call) for call in calls], 1), expected, atol=1e-4, rtol=1e-4)


REFUSED = """
import torch, cupola
from torch import nn

def branch(x):
    return x if x.sum() > 0 else -x
def count(x):
    return x if len(x[x > 0]) > 2 else -x
def numpy(x):
    return torch.from_numpy(x.numpy().cumsum())
def misfit(x):
    return x @ x[1:]

for function in (branch, count, numpy, misfit):
    model = nn.Module()
    model.forward = function
    try:
        cupola.compile(model, [torch.randn(4)])
    except cupola.Error as error:
        assert error.__cause__ is None
        print(error, end="\\n\\n")
"""


def test_a_refusal_is_a_few_lines_and_prints_nothing(tmp_path):
    (script := tmp_path / "refused.py").write_text(REFUSED)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert done.stderr == ""
    *refusals, misfit = done.stdout.strip().split("\n\n")
    assert misfit.startswith("the model itself fails")
    for line, refusal in zip((6, 8, 10), refusals, strict=True):
        reason, code, way_out = refusal.splitlines()
        assert f"refused.py:{line}" in reason
        assert code == REFUSED.splitlines()[line - 1]
        assert "torch.where" in way_out or "custom_op" in way_out
