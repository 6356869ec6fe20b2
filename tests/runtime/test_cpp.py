"""The C++ API, from programs that CMake builds against the installed package."""

import copy
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.harness import Function, build
from support.language_models import tiny
from support.quantizable import quantized, resnet
from torch import nn, randn

import cupola
from benchmarks.soak import library_path
from cupola import torch_tensorrt

TESTS = Path(__file__).parents[1]

pytestmark = pytest.mark.xdist_group("cpp")  # So that one worker builds the programs.


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpp")
    cmake = shutil.which("cmake")
    assert cmake, "these tests need CMake"
    prefix = f"-DCMAKE_PREFIX_PATH={cupola.cmake_prefix_path}"
    subprocess.run([cmake, "-S", TESTS / "cpp", "-B", folder, prefix], check=True)
    subprocess.run([cmake, "--build", folder, "--parallel", "2"], check=True)
    return folder


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", library_path())
    return lambda *command: subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def call(programs, run, tmp_path, device):
    """Runs tests/cpp/caller.cpp. Returns its results' bytes by name, or else its error."""

    def call(module, inputs, mistake="none"):
        path = module if isinstance(module, Path) else tmp_path / "model.cupola"
        if path is not module:
            cupola.save(module, path)
        for index, tensor in enumerate(inputs):
            (tmp_path / str(index)).write_bytes(bytes_of(tensor))
        shapes = ["".join(f"{size}x" for size in tensor.shape) for tensor in inputs]
        place = "cpu" if device == "cpu" else "cuda:0"
        done = run(programs / "caller", path, place, tmp_path, mistake, *shapes)
        assert done.returncode in (0, 1), done.stderr
        results = {file.stem: file.read_bytes() for file in tmp_path.glob("*.out")}
        return done.stderr if done.returncode else results

    return call


def bytes_of(tensor):
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def rows(usual, most, width, device=None):
    shapes = {"min_shape": (1, width), "opt_shape": (usual, width), "max_shape": (most, width)}
    return cupola.Input(**shapes, device=device)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 8)

    def forward(self, x):
        y = self.linear(x)
        return {"logits": y, "extras": (y.tanh(), x.argmax(1))}


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 8)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        if x.shape[0] == 1:
            self.calls += 1
            return self.linear(x)[0]
        return self.linear(x).relu() if x.shape[0] % 2 else self.linear(x[::2]).sin()


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_users_triton_kernel(call, device):
    kernels = pytest.importorskip("support.triton_kernels")
    model, x = nn.Sequential(nn.Linear(16, 8), Function(kernels.axpy)), randn(21, 16, device=device)
    compiled = build(model.to(device), [rows(4, 32, 16)])
    assert call(compiled, [x]) == {"0": bytes_of(compiled(x))}


def test_inputs_and_outputs_of_fp8(call, device):
    model = Function(lambda q: (q.float() * 3).to(torch.float8_e5m2))
    q = randn(5, 8, device=device).to(torch.float8_e4m3fn)
    assert list(call(build(model, [q]), [q]).values()) == [bytes_of(model(q))]


def test_a_call_goes_to_its_case(call, device):
    compiled = build(Branching().to(device), [rows(4, 32, 16)])
    for x in (randn(count, 16, device=device) for count in (4, 1, 7)):
        results = call(compiled, [x])
        assert results["0"] == bytes_of(copy.deepcopy(compiled)(x))
        assert results["calls"] == bytes_of(torch.tensor(3.0 * (len(x) == 1)))
    assert "'x' has shape [33, 16]" in call(compiled, [randn(33, 16)])
    function = Function(lambda x: x if x.shape[0] > 2 else x.long())
    mixed = build(function, [rows(4, 8, 2, device)])
    assert re.match("UnsupportedError.*dtypes", call(mixed, [randn(4, 2)]))


def test_it_links_neither_python_nor_torch_nor_cuda(run):
    needed = run("ldd", Path(cupola.cmake_prefix_path) / "lib" / "libcupola.so").stdout
    assert "libstdc++" in needed
    assert not re.search(r"lib(python|torch|c10|cuda|nvrtc|cudnn|cublas)", needed)


def test_the_example_prints_the_signature_and_a_time(programs, run, tmp_path, device):
    path = tmp_path / "model.cupola"
    cupola.save(build(Heads().to(device), [rows(4, 32, 16)]), path)
    done = run(programs / "example" / "time_engine", path)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.fullmatch(
        r"input x: float32\[(\w+) = 4, 16\]\n"
        r"output logits: float32\[\1 = 4, 8\]\n"
        r"output extras.0: float32\[\1 = 4, 8\]\n"
        r"output extras.1: int64\[\1 = 4\]\n"
        rf"on {device}\S*: [\d.]+ us a call, [\d.]+ us of it on the host\n",
        done.stdout,
    )


def test_the_example_plans_again_with_one_line(programs, run):
    done = run(programs / "example" / "time_engine", TESTS / "engines/format1_sm_90.cupola", "cpu")
    assert done.returncode == 0
    assert re.fullmatch(r".*planned again.*sm_90.*\n", done.stderr)


@pytest.mark.parametrize("output_format", ["exported_program", "torchscript"])
def test_it_reads_the_archives_of_the_drop_in(output_format, call, device, tmp_path):
    x, path = randn(2, 16, device=device), tmp_path / "model.pt2"
    compiled = build(Heads().to(device), [x])
    torch_tensorrt.save(compiled, path, output_format=output_format)
    assert call(path, [x])["logits"] == bytes_of(compiled(x)["logits"])


def test_it_gives_python_s_bits_over_a_range_of_shapes(call, device):
    compiled = build(Heads().to(device), [rows(4, 32, 16)])
    for batch in (1, 4, 32):
        x = randn(batch, 16, device=device)
        y = compiled(x)
        expected = {"logits": y["logits"], "extras.0": y["extras"][0], "extras.1": y["extras"][1]}
        assert call(compiled, [x]) == {name: bytes_of(value) for name, value in expected.items()}
    assert re.match(r"InputError: input 'x'.*from 1 to 32", call(compiled, [randn(33, 16)]))


def test_it_runs_a_quantised_model(call, device):
    x = randn(2, 3, 8, 8, device=device)
    compiled = quantized(resnet().to(device), x, "int8", [x])
    assert list(call(compiled, [x]).values()) == [bytes_of(compiled(x))]


def test_format_1_runs(call):
    sample = load_file(TESTS / "engines/format1.safetensors")
    results = call(TESTS / "engines/format1_cpu.cupola", [sample["image"], sample["ids"]])
    scores = torch.frombuffer(bytearray(results["scores"]), dtype=sample["scores"].dtype)
    torch.testing.assert_close(scores, sample["scores"].flatten(), rtol=5e-3, atol=5e-3)


def test_tensors_that_do_not_fit_are_named(call, device):
    x = randn(4, 16, device=device)
    compiled = build(Heads().to(device), [x])
    causes = {
        "count": "got 2 outputs, but the engine gives 3",
        "shape": "output 'logits' is float32 of shape [5, 8], but these inputs give float32 of",
        "dtype": "input 'x' has dtype int8",
        "null": "input 'x' has no memory",
        "misaligned": "input 'x' must be aligned",
        "overlap": "input 'x' and output 0 share memory",
    }
    if device == "cuda":
        causes["host"] = "input 'x' is on cpu, but the engine is on cuda:0"
    for mistake, cause in causes.items():
        assert call(compiled, [x], mistake).startswith(f"InputError: {cause}")


def test_a_size_that_takes_another_branch_is_refused(call, device):
    model = Function(lambda x: x + 1 if x.shape[0] % 2 == 0 else x - 1)
    x = randn(4, 16, device=device)
    compiled = build(model, [x], dynamic_shapes=(({0: torch.export.Dim.AUTO},),))
    assert re.match(r"InputError: \w+ is 5 .* captured for sizes", call(compiled, [randn(5, 16)]))
    x = randn(6, 16)
    assert call(compiled, [x]) == {"0": bytes_of(x + 1)}


def test_an_engine_that_needs_a_strided_input_is_refused(call, device):
    model = Function(lambda x: x.contiguous().sub_(1) * 2)
    x = randn(4, 16, device=device)
    assert set(call(build(model, [x]), [randn(4, 16)])) == {"0", "args[0]"}
    message = call(build(model, [x.t()]), [randn(16, 4)])
    assert re.match(r"UnsupportedError: .*'args\[0\]'.* not row-major", message)


def test_state_starts_as_it_was_saved_and_is_the_caller_s(call, device):
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            return 2 * self.total.add_(x)

    x = torch.arange(4.0, device=device)
    compiled = build(Total().to(device), [x])
    compiled(x)
    assert call(compiled, [x]) == {"total": bytes_of(4 * x), "0": bytes_of(8 * x)}


def test_parts_left_to_pytorch_are_refused_by_name(call, device):
    x = randn(4, 4, device=device)
    with pytest.warns(UserWarning, match="matrix_exp"):
        compiled = build(
            Function(lambda x: torch.linalg.matrix_exp(x.tanh()) + 1), [x], fallback=True
        )
    assert re.match(r"UnsupportedError: .*matrix_exp.* to PyTorch", call(compiled, [x]))


def test_errors_keep_their_class(call, tmp_path):
    assert re.match("EngineFileError: .*No such file", call(tmp_path / "absent.cupola", []))


def test_sizes_that_depend_on_data_are_learnt_after_the_call(call, device):
    def function(x):
        kept = x[x[:, 0] > 0]
        torch._check(kept.shape[0] <= 4)
        return kept.T, x.sum(0)

    x = torch.arange(12.0, device=device).view(6, 2)
    compiled = build(Function(function), [x - 6])
    for given in (x - 6, x - 20):
        assert call(compiled, [given]) == dict(
            zip("01", map(bytes_of, function(given)), strict=True)
        )
    assert re.match(r"InputError: the model asserts \(u0 <= 4\)", call(compiled, [x]))


def test_the_example_generates_eager_s_tokens(programs, run, tmp_path, device, monkeypatch):
    """The file also has the engines that choose tokens for Python, as a GPU's does."""
    pytest.importorskip("transformers")
    monkeypatch.setattr("cupola.build.generator._gains_by_choosing", lambda _: True)
    model, path = tiny("gpt2").to(device), tmp_path / "model.cupola"
    cupola.save(build(model, cupola.Generation(), precision="fp32"), path)
    done = run(programs / "example" / "generate", path, "6", "5", "9", "11")
    prompt = torch.tensor([[5, 9, 11]], device=device)
    options = {"max_new_tokens": 6, "suppress_tokens": None, "eos_token_id": None}
    assert done.stdout.split() == [*map(str, model.generate(prompt, **options)[0, 3:].tolist())]
