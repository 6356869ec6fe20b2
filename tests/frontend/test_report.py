"""The report, verification, and the progress bar."""

import io
import json
import math
import os
import re
import subprocess
import sys
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path

import nvidia
import pytest
import torch
from rich.console import Console
from support.harness import Function, build
from torch import nn

import cupola
from cupola.base.progress import progress_bar
from cupola.report import Report
from cupola.report.data import Comparison, Kernel, Memory, Profile, PyTorchCall, Target
from cupola.report.peaks import Peaks


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({"[bold]": nn.Linear(64, 128), "last": nn.Linear(128, 64)})

    def forward(self, x):
        return self.layers["last"](self.layers["[bold]"](x).relu())


def test_report(device):
    model = Model().to(device)
    report = build(model, [torch.randn(32, 64, device=device)], verify=True).report
    assert (report.target.architecture == "cpu") == (device == "cpu")
    assert report.memory.weights >= sum(each.nbytes for each in model.parameters())
    assert report.memory.activations >= (32 * 128 * 4 if len(report.kernels) > 1 else 0)
    last = next(kernel for kernel in report.kernels if "layers.last" in kernel.modules)
    assert "matmul" in last.ops
    assert re.fullmatch(r"test_report\.py:\d+", last.sources[0])
    assert report.comparison.error < 1e-5
    assert min(report.comparison.time_us, report.comparison.eager_time_us, report.build_seconds) > 0
    for phrase in ("Kernels", "KiB weights", "eager", "Error", "layers.[bold]"):
        assert phrase in str(report)


def test_kernels_say_what_they_must_compute_and_move():
    model = nn.Sequential(nn.Embedding(1000, 16), nn.Linear(16, 24, bias=False))
    ids = cupola.Input(min_shape=[1], opt_shape=[8], max_shape=[64], dtype=torch.int64)
    compiled = build(model, [ids])
    larger = compiled.profile(torch.zeros(32, dtype=torch.int64))
    for rows, report in ((8, compiled.report), (32, larger)):
        gather, product = report.kernels
        assert (gather.flops, gather.bytes) == (0, rows * 8 + 2 * 4 * rows * 16)
        assert (product.flops, product.arithmetic) == (2 * rows * 16 * 24, "f32")
        assert product.bytes == rows * 8 + 4 * (rows * 16 + 16 * 24 + rows * 24)  # Not the table.


def test_profile_json_and_trace(device, tmp_path):
    model, x = Model().to(device), torch.randn(32, 64, device=device)
    compiled = build(model, [x], verify=True, fallback=True, torch_executed_ops=["aten.relu"])
    cupola.save(compiled, tmp_path / "model.cupola")
    loaded = cupola.load(tmp_path / "model.cupola")
    assert loaded.report.to_json() == compiled.report.to_json()

    for report in (compiled.report, loaded.profile(x)):
        names = [kernel.name for kernel in report.kernels]
        assert len(set(names)) == len(names)
        assert list(report.rows()) == [*names, "aten.relu in PyTorch", "launch overhead"]
        assert all(kernel.time_us > 0 for kernel in report.kernels)
        assert all((kernel.utilization is None) == (device == "cpu") for kernel in report.kernels)
        assert report.versions["PyTorch"] == torch.__version__
        assert json.loads(report.to_json())["rows"] == report.rows()
        assert len(re.findall(r"test_report\.py", report.table())) == len(names) + 1

        events = json.loads(report.to_trace())["traceEvents"]
        slices = [each for each in events if each["ph"] == "X" and each["cat"] != "host"]
        kinds = [each["cat"] for each in slices]
        assert kinds[0] == "launch"
        assert 1 < kinds.index("PyTorch") < len(kinds) - 1
        end = slices[-1]["ts"] + slices[-1]["dur"]
        assert end == pytest.approx(sum(report.rows().values()), abs=0.01)


def test_profiling_changes_nothing(device):
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(2, 4))
            self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

        def forward(self, x):
            self.rows[self.position] = x.mul_(2)
            self.position += 1
            return self.rows.sum(0)

    x = torch.ones(1, 4, device=device)
    compiled = build(Cache().to(device), [x])
    assert compiled.profile(x).rows()
    assert compiled.report.profile is None
    assert compiled(x).tolist() == [2] * 4
    assert compiled(x).tolist() == [6] * 4


def test_profile_and_trace_refuse_what_they_cannot_do():
    compiled = build(Model(), [torch.randn(2, 64)])
    with pytest.raises(cupola.InputError, match="no times"):
        compiled.report.to_trace()
    with pytest.raises(cupola.InputError, match="shape"):
        compiled.profile(torch.randn(3, 64))
    with pytest.raises(cupola.InputError, match="'x' is a ndarray"):
        compiled.profile(torch.randn(2, 64).numpy())


def test_no_output_holds_weights_or_inputs():
    model = nn.Linear(1, 1)
    nn.init.constant_(model.weight, 7654321), nn.init.constant_(model.bias, 7654321)
    report = build(model, [torch.full([1, 1], 7654321.0)], verify=True).report
    assert "7654321" not in report.table() + report.to_trace() + json.dumps(report.notices)


NAME = '[red]*/ "\\\x1b[2J\n\r\0\u202e:smile:{0}%s\xe9'
SHOWN = r'[red]*/ "\\x1b[2J\n\r\x00\u202e:smile:{0}%s' + "\xe9"


def oddly_named(*layers):
    return nn.Sequential(OrderedDict((NAME + str(i), each) for i, each in enumerate(layers)))


def test_names_stay_text_in_every_output():
    model = oddly_named(nn.Tanh(), Function(torch.special.i0e))
    with pytest.warns(UserWarning, match=re.escape(SHOWN)):
        report = build(model, [torch.randn(8)], verify=True, fallback=True).report
    assert json.loads(report.to_json())["kernels"][0]["modules"] == [NAME + "0"]
    assert NAME + "0 tanh" in [x["name"] for x in json.loads(report.to_trace())["traceEvents"]]
    assert SHOWN in report.table()
    terminal = Console(file=io.StringIO(), force_terminal=True)
    terminal.print(report)
    assert "[red]*/" in terminal.file.getvalue()
    assert not re.search("\x1b\\[2J|[\r\0\u202e]", terminal.file.getvalue() + report.table())


def test_names_stay_out_of_generated_source(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPOLA_DUMP", str(tmp_path))
    report = build(oddly_named(nn.Tanh()), [torch.randn(8)], target="sm_90").report
    assert report.kernels[0].modules == (NAME + "0",)
    sources = [path.read_text() for path in tmp_path.glob("*.cu")]
    assert sources
    assert not any("[red]" in source for source in sources)


def test_nvtx_ranges_name_the_layers(tmp_path):
    tool, engine = tmp_path / "tool.so", tmp_path / "model.cupola"
    source = Path(__file__).parents[1] / "cpp" / "nvtx_tool.cpp"
    headers = Path(nvidia.__path__[0], "cu13", "include")
    subprocess.run(["c++", "-shared", "-fPIC", "-I", headers, source, "-o", tool], check=True)
    cupola.save(build(oddly_named(nn.Tanh()), [torch.randn(8)]), engine)
    call = "import cupola, numpy, sys; cupola.load(sys.argv[1])(numpy.ones(8, 'f'))"
    environment = os.environ | {"NVTX_INJECTION64_PATH": str(tool)}
    lines = subprocess.check_output([sys.executable, "-c", call, engine], env=environment)
    start, layer, *ends = lines.decode().splitlines()
    assert (start, ends) == ("push call", ["pop", "pop"])
    assert layer.startswith("push [red]*/")
    assert layer.endswith(":smile:{0}%s\xe90 (generic)")


H100 = {
    "target": {"architecture": "sm_90", "name": "NVIDIA H100", "multiprocessors": 132},
    "specifications": {
        "kilohertz": 1830e3,
        "memory_kilohertz": 2619e3,
        "memory_bus_bits": 5120,
        "flops_a_cycle": {"f16": 4096, "f32": 256},
    },
}


def kernel(time, ops=("matmul",), tactic="", **fields):
    return Kernel("cuda.kernel", tactic, ops, (), (), 1, name="it", time_us=time, **fields)


def test_nearness_to_the_limits():
    """The data sheet has 989 TFLOP/s in float16 at that clock rate, and 3.35 TB/s."""
    product = kernel(1, flops=989e6, bytes=1e3, arithmetic="f16")
    copy = kernel(2, ("concat",), "generated", bytes=3.35e6)
    rated = Peaks.of(H100).rate([product, copy, kernel(3), kernel(1, bytes=1e9)])
    assert [each.bound for each in rated] == ["compute", "memory", "compute", "memory"]
    assert [each.utilization for each in rated] == pytest.approx([0.25, 0.5, 0.25, 1], rel=0.01)
    report = Report(Target("sm_90", ""), rated, Memory(0, 0, 0), 0, None, [])
    assert "25% compute" in report.table()


@pytest.mark.parametrize(
    ("kernels", "others", "phrase"),
    [
        ([kernel(100, arithmetic="f16", bound="compute", utilization=0.7)], {}, None),
        ([kernel(40, arithmetic="f32")], {}, "off the tensor cores, and are 40% of the call"),
        ([kernel(5, arithmetic="f32")], {}, None),
        ([kernel(90, arithmetic="tf32")], {}, 'precision="fp16"'),
        ([kernel(90, arithmetic="f64")], {}, "Float64"),
        ([kernel(2, bound="memory", utilization=0.1)] * 40, {}, "A larger batch"),
        ([kernel(90, bound="memory", utilization=0.8)], {}, "fewer bytes"),
        ([kernel(30, ("copy",))], {}, "Copies"),
        ([kernel(50, bound="compute", utilization=0.05)], {}, "'it' takes 50 µs, at 5%"),
        ([replace(kernel(100), microseconds=0)], {}, "No kernel was timed"),
        ([kernel(10)], {"launch_us": 90}, "idle for 90%"),
        ([kernel(10)], {"in_pytorch": [PyTorchCall("aten.sort", 0, 30)] * 2}, "60% of the call"),
    ],
)
def test_advice_follows_from_the_numbers(kernels, others, phrase):
    profile = replace(Profile(100, 110, 5, 0, 0, []), **others)
    report = Report(Target("sm_90", ""), kernels, Memory(0, 0, 0), 0, None, [], profile=profile)
    assert [phrase in each for each in report.advice] == ([True] if phrase else [])
    assert ("Advice" in str(report)) == bool(phrase)


def test_no_comparison_without_verify():
    report = build(Model(), [torch.randn(2, 64)]).report
    assert report.comparison is None
    assert "eager" not in str(report)


@pytest.mark.parametrize("error", [0.5, math.inf])
def test_a_file_keeps_the_error(error, tmp_path):
    compiled = build(Function(torch.exp), [torch.ones(4)])
    compiled.report = replace(compiled.report, comparison=Comparison(1, 2, error))
    cupola.save(compiled, tmp_path / "model.cupola")
    report = cupola.load(tmp_path / "model.cupola").report
    assert report.comparison.error == error
    assert json.loads(report.to_json())["comparison"]["error"] == (error if error < 1 else None)


def test_nan_and_infinity_that_eager_also_gives_are_no_error():
    compiled = build(Function(torch.log), [torch.tensor([-1.0, 0, 1])], verify=True)
    assert compiled.report.comparison.error == 0


def test_verify_is_skipped_when_memory_is_short():
    def hungry(x):
        if not torch.compiler.is_exporting():
            raise torch.OutOfMemoryError
        return x + 1

    report = build(Function(hungry), [torch.ones(4)], verify=True).report
    assert report.comparison is None
    assert "too little memory" in str(report)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar() as progress:
        progress("Tuning", 3, 7)
    assert ("Tuning" in stream.getvalue()) == terminal
