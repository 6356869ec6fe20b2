"""The report, verification, and the progress bar."""

import io
import math
import re

import pytest
import torch
from harness import Function, build
from torch import nn

import cupola
from cupola.progress import progress_bar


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


def test_no_comparison_without_verify():
    report = build(Model(), [torch.randn(2, 64)]).report
    assert report.comparison is None
    assert "eager" not in str(report)


@pytest.mark.parametrize(("offset", "error"), [(1, 0.5), (math.nan, math.inf)])
def test_disagreement_with_eager_warns(offset, error, tmp_path):
    model = Function(lambda x: x + (0 if torch.compiler.is_exporting() else offset))
    with pytest.warns(UserWarning, match="differs from PyTorch's"):
        compiled = build(model, [torch.ones(4)], verify=True)
    cupola.save(compiled, tmp_path / "model.cupola")
    report = cupola.load(tmp_path / "model.cupola").report
    assert report.comparison.error == error
    assert "differs from PyTorch's" in str(report)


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
