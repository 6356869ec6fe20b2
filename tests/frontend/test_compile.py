"""What `compile` accepts, what it refuses, and what it leaves alone."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.harness import Function, assert_matches, build, check, switched
from torch import nn

import cupola
from cupola import _core

backends = torch.backends


def linear():
    return nn.Linear(4, 3).eval()


@pytest.fixture
def core_calls(monkeypatch):
    """The graph, weights and options of each build."""
    calls, original = [], _core.compile

    def record(graph, weights, **options):
        calls.append({"graph": str(graph), "weights": weights, **options})
        return original(graph, weights, **options)

    monkeypatch.setattr(_core, "compile", record)
    return calls


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: [x], lambda x: cupola.Input(x.shape), nn.Parameter]
)
def test_forms_of_inputs(wrap):
    model, x = linear(), torch.randn(2, 4)
    assert_matches(build(model, wrap(x)), model, [x])


def test_input_takes_the_models_dtype_and_device(device):
    model = linear().to(device, torch.float16)
    compiled = build(model, [cupola.Input((16, 4))])
    assert_matches(compiled, model, [torch.randn(16, 4).to(device, torch.float16)])


def test_exported_program(device):
    model, x = linear().to(device), torch.randn(2, 4, device=device)
    program = torch.export.export(model, (x,))
    assert_matches(build(program, None, verify=True), model, [], {"input": x})
    with pytest.raises(cupola.InputError, match=r"'input' is .*\[5, 4\].*exported for .*\[2, 4\]"):
        build(program, [torch.randn(5, 4, device=device)])


def test_unknown_option_suggests_the_nearest():
    with pytest.raises(TypeError, match="'optimisation_level'. Did you mean 'optimization_level'"):
        cupola.compile(linear(), [torch.randn(2, 4)], optimisation_level=1)


@pytest.mark.parametrize(
    "option",
    [
        {"precision": "int8"},
        {"precision": torch.float64},
        {"optimization_level": 6},
        {"optimization_level": "3"},
        {"target": "cuda"},
        {"target": "sm_61"},
        {"verify": "no"},
        {"fallback": "no"},
        {"torch_executed_ops": ["aten.no_such_op"]},
        {"torch_executed_ops": [torch.relu]},
    ],
    ids=lambda option: next(iter(option)),
)
def test_bad_option_value(option):
    with pytest.raises(cupola.InputError, match=next(iter(option))):
        build(linear(), [torch.randn(2, 4)], **option)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (None, "needs example inputs"),
        ({"input": torch.zeros(2, 4)}, "kwargs="),
        ([], "missing a required argument: 'input'"),
        ([torch.zeros(2, 5)], "the model itself fails"),
        ([torch.zeros(2, 4).half()], "float16 and torch.float32|the model itself fails"),
    ],
)
def test_bad_examples(inputs, message):
    with pytest.raises(cupola.InputError, match=message):
        build(linear(), inputs)


@pytest.mark.parametrize(
    ("example", "error", "message"),
    [
        (cupola.Input((2**50, 4)), cupola.DeviceError, "no memory"),
        (cupola.Input((2**62, 4)), cupola.InputError, "cannot make"),
        (cupola.Input((2, 4), torch.qint8), cupola.InputError, "cannot make"),
        (cupola.Input((2, 4), torch.complex64), cupola.InputError, "the model itself fails"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_examples_that_cannot_be_made_or_run(example, error, message):
    with pytest.raises(error, match=message):
        build(linear(), example, verify=True, fallback=True)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"shape": 3},
        {"shape": (-1, 3)},
        {"shape": (1,), "dtype": "float16"},
        {"shape": (1,), "max_shape": (2,)},
        {"min_shape": (1,), "max_shape": (2,)},
        {"min_shape": (1,), "opt_shape": (3,), "max_shape": (2,)},
        {"min_shape": (1,), "opt_shape": (1, 1), "max_shape": (2,)},
    ],
    ids=str,
)
def test_bad_input_description(arguments):
    with pytest.raises(cupola.InputError, match="Input"):
        cupola.Input(**arguments)


@pytest.mark.gpu
def test_a_model_on_the_gpu_refuses_inputs_on_the_cpu():
    with pytest.raises(cupola.InputError, match="inputs are on cpu but the model is on cuda:0"):
        build(linear().cuda(), [torch.randn(2, 4)])


@pytest.mark.parametrize("spelling", ["fp16", "float16", "FP16", torch.float16])
def test_spellings_of_precision(spelling, core_calls):
    build(linear(), [torch.randn(2, 4)], precision=spelling)
    assert core_calls[0]["precision"] == "f16"


@pytest.mark.parametrize(
    ("switch", "precision", "expected"),
    [
        ((backends.cudnn, "allow_tf32", True), None, (1, 0)),
        ((backends.cudnn, "allow_tf32", True), "fp32", (0, 0)),
        ((backends.cudnn, "allow_tf32", False), None, (0, 0)),
        ((backends.cudnn, "allow_tf32", False), "tf32", (1, 1)),
        ((backends.cuda.matmul, "allow_tf32", True), None, (1, 1)),
        ((backends.cuda.matmul, "fp32_precision", "tf32"), None, (1, 1)),
        ((backends.cudnn.conv, "fp32_precision", "ieee"), None, (0, 0)),
    ],
)
def test_tf32_follows_precision_or_pytorch(switch, precision, expected, core_calls):
    owner, name, value = switch
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Linear(4, 4))
    with switched(*switch):
        for target in ("sm_90a", "cpu"):
            build(model, [torch.randn(1, 4, 6, 6)], precision=precision, target=target)
        assert getattr(owner, name) == value
    flags = [
        tuple(int("tf32=1" in line) for line in call["graph"].splitlines() if "tf32" in line)
        for call in core_calls
    ]
    assert flags == [expected, (0, 0)]


def test_autocast_is_followed(device):
    model, x = linear().to(device), torch.randn(16, 4, device=device)
    with torch.autocast(device, torch.bfloat16):
        compiled, expected = build(model, [x]), model(x)
    torch.testing.assert_close(compiled(x), expected, atol=0.02, rtol=0.02)


def test_weights_keep_their_names_and_tied_ones_are_one(core_calls):
    model = nn.Sequential(nn.Embedding(19, 8), nn.BatchNorm1d(5), nn.Linear(8, 19, bias=False))
    model[2].weight = model[0].weight
    check(model, [torch.randint(19, (2, 5))], "cpu")
    expected = {"0.weight", "1.weight", "1.bias", "1.running_mean", "1.running_var"}
    assert set(core_calls[0]["weights"]) == set(core_calls[0]["state_keys"]) == expected


def test_weights_at_any_address():
    model, x = linear(), torch.randn(2, 4)
    data = bytearray(1) + model.weight.detach().numpy().tobytes()
    model.weight.data = torch.frombuffer(data, dtype=torch.float32, offset=1).view(3, 4)
    assert_matches(build(model, [x]), model, [x])


def test_engine_keeps_its_own_weights(device):
    model, x = linear().to(device), torch.randn(2, 4, device=device)
    compiled, original = build(model, [x]), copy.deepcopy(model)
    nn.init.zeros_(model.weight)
    assert_matches(compiled, original, [x])


def test_one_example_passed_thrice_is_three_arguments(device):
    model, x = nn.MultiheadAttention(16, 2).eval().to(device), torch.randn(5, 2, 16, device=device)
    assert_matches(build(model, (x, x, x)), model, [torch.randn_like(x) for _ in range(3)])


def test_compiling_leaves_no_trace(device):
    class Counting(nn.Conv2d):
        calls = 0

        def forward(self, x):
            self.calls += 1
            torch.rand(1, device=x.device)
            return super().forward(x)

    def snapshot():
        random = [
            torch.get_rng_state(),
            *([torch.cuda.get_rng_state()] if device == "cuda" else []),
        ]
        flags = [backends.mkldnn.enabled, backends.cudnn.enabled, backends.cudnn.allow_tf32]
        flags += [backends.mha.get_fastpath_enabled(), torch.is_grad_enabled(), model.training]
        return copy.deepcopy([random, flags, model.calls, model.state_dict(), x])

    model, x = Counting(2, 2, 1).to(device), torch.randn(1, 2, 3, 3, device=device)
    before = snapshot()
    build(model, [x], verify=True)
    build(model, [cupola.Input(x.shape)])
    torch.testing.assert_close(snapshot(), before, rtol=0, atol=0)


def test_hooks_that_a_first_call_adds_go_with_the_flag_that_says_so():
    """Hugging Face's models gather their hidden states in this way."""

    class Lazy(nn.Sequential):
        def forward(self, x):
            if not hasattr(self, "is_hooked"):
                self.is_hooked = self[0].register_forward_hook(lambda _, args, y: y + 1)
            self.seen.add(len(self.seen))
            self.shapes["x"] = x.shape
            return super().forward(x)

    model, x = Lazy(nn.Identity()), torch.zeros(2)
    model.seen, model.shapes = set(), {"x": None}
    compiled = build(model, [x], verify=True)
    assert (model.seen, model.shapes) == (set(), {"x": None})
    assert compiled(x).tolist() == model(x).tolist() == [1, 1]


def test_builds_in_several_threads(device):
    models, x = [linear().to(device) for _ in range(4)], torch.randn(2, 4, device=device)
    with ThreadPoolExecutor(len(models)) as pool:
        results = list(pool.map(lambda model: build(model, [x], verify=True), models))
    for compiled, model in zip(results, models, strict=True):
        assert_matches(compiled, model, [x])
    assert backends.mha.get_fastpath_enabled()


def test_training_mode_is_followed_with_a_warning_or_refused():
    with pytest.warns(UserWarning, match=r"training mode.*call model.eval\(\)"):
        build(nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3)), [torch.randn(4, 2, 3, 3)])
    model = nn.Sequential(nn.InstanceNorm1d(3, track_running_stats=True))
    with pytest.raises(cupola.UnsupportedError, match=r"in '0' is in training mode"):
        build(model, [torch.randn(2, 3, 8)], fallback=True)


def test_strides_of_a_sliced_input_are_refused():
    model = Function(lambda x: x.as_strided((2, 2), (1, 2)))
    with pytest.raises(cupola.UnsupportedError, match=r"memory around 'args\[0\]'"):
        build(model, [torch.randn(4, 6)[1:, ::2]], fallback=True)


def test_range_reaches_the_size_of_a_stored_mask():
    mask = torch.ones(16, 16).tril()
    model = Function(lambda x: x.masked_fill(mask[: x.shape[0], : x.shape[0]] == 0, 0))
    compiled = build(model, [cupola.Input(min_shape=(1, 1), opt_shape=(5, 1), max_shape=(16, 1))])
    for length in (1, 5, 16):
        assert_matches(compiled, model, [torch.randn(length, 1)])


def test_compiled_part_is_refused_by_name():
    x = torch.randn(2, 4)
    with pytest.raises(cupola.InputError, match="'1' is already compiled"):
        build(nn.Sequential(nn.ReLU(), build(linear(), [x])), [x])


def test_branch_on_data_is_refused():
    with pytest.raises(cupola.UnsupportedError, match=r"branches on .* at test_compile.py:\d+"):
        build(Function(lambda x: x if x.sum() > 0 else -x), [torch.randn(3)])
