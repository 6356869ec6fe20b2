"""The benchmark's plumbing: merging, checks, tables, the chart, and the guards on a workload."""

import json
import math
from xml.etree import ElementTree

import pytest
import torch
from support.quantizable import mlp
from torch import nn
from torch._subclasses import FakeTensorMode

from benchmarks import backend, chart, pages, run, tables
from benchmarks.case import Case
from benchmarks.checks import MIB, judge
from benchmarks.contenders import measure_cupola
from benchmarks.large_models import LLAMA_1B
from benchmarks.results import Results
from benchmarks.workloads import GROUPS, WORKLOADS, Workload, decode, noise

H100 = {"backend": "cuda", "device": "NVIDIA H100"}
DESCRIPTION = {"tolerance": 3e-3, "weight_bytes": 50 * MIB, "activation_bytes": 8 * MIB}
PEER = {"latency_us": 500.0, "host_us": 20.0, "error": 1e-3, "build_seconds": 2.0}
CUPOLA = {
    "time_us": 200.0,
    "latency_us": 210.0,
    "host_us": 6.0,
    "error": 1e-3,
    "kernels": 56,
    "report_rows_us": 205.0,
    "build_seconds": 30.0,
    "warm_build_seconds": 4.0,
    "load_seconds": 0.2,
    "loaded_time_us": 201.0,
    "loaded_same_bits": True,
    "loaded_kernels_compiled": 0,
    "weight_bytes": 50 * MIB,
    "activation_bytes": 4 * MIB,
    "workspace_bytes": 32 * MIB,
    "memory_bytes": 86 * MIB,
}


def passing(path=None, workloads=WORKLOADS):
    results = Results(path)
    for name in workloads:
        results.describe(name, DESCRIPTION, H100)
        results.add(name, "eager", PEER | {"time_us": 4000.0})
        results.add(name, "torchscript_graph", PEER | {"time_us": 400.0})
        results.add(name, "cupola", CUPOLA)
    return results


def test_a_later_run_replaces_only_what_it_measured(tmp_path):
    path = tmp_path / "results.json"
    passing(path, ["mha", "resnet50"])
    later = Results(path)
    later.describe("mha", DESCRIPTION, H100)
    later.add("mha", "cupola", CUPOLA | {"time_us": 10.0, "error": math.inf})

    merged = Results(path)
    assert merged.measured("mha")["cupola"]["time_us"] == 10
    assert merged.measured("mha")["eager"]["time_us"] == 4000
    assert merged.measured("resnet50")["cupola"]["time_us"] == 200
    json.loads(path.read_text(), parse_constant=pytest.fail)


def test_another_device_gets_a_file_of_its_own(tmp_path):
    path = tmp_path / "results.json"
    passing(path, ["mha"])
    before = path.read_text()
    later = Results(path)
    later.describe("mha", DESCRIPTION, H100 | {"device": "NVIDIA H200"})
    later.add("mha", "cupola", CUPOLA)

    assert path.read_text() == before
    assert list(Results(tmp_path / "results.nvidia-h200.json").measured("mha")) == ["cupola"]


def test_checks_are_met_only_when_every_workload_was_measured():
    assert {verdict.status for verdict in judge(passing())} == {"met"}
    partial = judge(passing(workloads=["mha"]))
    assert {verdict.status for verdict in partial} == {
        f"met on 1 of {len(WORKLOADS)}",
        "not measured",
    }


@pytest.mark.parametrize(
    ("change", "check"),
    [
        ({"error": 4e-3}, "Error"),
        ({"error": math.nan}, "Error"),
        ({"time_us": 450.0, "report_rows_us": 450.0}, "Time, over TorchScript"),
        ({"host_us": 10.5}, "Host time"),
        ({"loaded_same_bits": False}, "Loaded: outputs"),
        ({"loaded_time_us": 205.0}, "Loaded: time"),
        ({"loaded_kernels_compiled": 1}, "Loaded: kernels"),
        ({"build_seconds": 61.0}, "Cold build"),
        ({"report_rows_us": 160.0}, "Report: its rows"),
        ({"warm_build_seconds": 9.0}, "ResNet-50: warm"),
        ({"load_seconds": 0.6}, "ResNet-50: load"),
        ({"weight_bytes": 100 * MIB}, "Memory: weights"),
        ({"activation_bytes": 9 * MIB}, "Memory: activations"),
        ({"workspace_bytes": 65 * MIB}, "Memory: workspace"),
        ({"memory_bytes": 123 * MIB}, "Memory: total"),
    ],
)
def test_each_regression_trips_its_own_check(change, check):
    results = passing()
    results.add("resnet50", "cupola", CUPOLA | change)
    (missed,) = (verdict for verdict in judge(results) if verdict.status != "met")
    assert missed.title.startswith(check)
    assert missed.status == "NOT MET"
    assert "resnet50" in missed.detail


def test_a_failure_shows_in_the_tables_and_meets_no_check():
    results = passing()
    results.add("resnet50", "cupola", {"failure": "RuntimeError: out of memory"})
    assert {verdict.status for verdict in judge(results)} == {"NOT MET"}
    row = next(line for line in tables.summary(results).splitlines() if "`resnet50`" in line)
    assert [cell.strip() for cell in row.split("|")[2:-1]] == ["4,000", "400", "failed", *[""] * 5]


def test_the_chart_draws_bars_to_scale():
    bars = ElementTree.fromstring(chart.draw(passing(workloads=["mha"]))).findall(".//{*}rect")
    eager, best_peer, cupola = (float(bar.get("width")) for bar in bars)
    assert (eager / cupola, best_peer / cupola) == pytest.approx((20, 2))


def test_a_speed_up_needs_a_peer_in_a_graph():
    results = passing(workloads=["mha"])
    assert tables.speed_up(results, "mha") == 2
    results.add("mha", "torchscript_graph", {"failure": "it cannot trace"})
    assert tables.speed_up(results, "mha") is None


def test_the_pages_hold_what_the_results_files_do():
    stale = [
        str(path) for path, text in pages.contents().items() if path.read_text("utf-8") != text
    ]
    assert not stale, "run `make pages`"


def test_prebuilt_peers_get_workers_of_their_own():
    command = "--device cpu --peers inductor eager --prebuild --warm-build resnet50"
    prebuilds, jobs = run.plan(run.parse(command.split()))
    assert [job.contenders for job in prebuilds] == [("inductor",)] * 2
    assert [job.contenders for job in jobs] == [("eager", "cupola")] * 2
    assert [job.workload for job in jobs if job.warm_build] == ["resnet50"]


def small_case(build):
    with torch.random.fork_rng(devices=[]):
        workload = Workload(build, lambda batch, device: (torch.randn(batch, 8),))
        return Case(workload, torch.device("cpu"))


def test_a_model_that_ignores_its_input_is_refused():
    def deaf():
        model = nn.Linear(8, 8)
        model.weight.zero_()
        return model

    with pytest.raises(RuntimeError, match="could hide a fault"):
        small_case(deaf)


def test_a_reused_output_buffer_and_a_nan_count_as_errors():
    case = small_case(lambda: nn.Linear(8, 8))
    buffer = torch.empty(1, 8)
    assert case.error(case.model) < case.tolerance
    assert case.error(lambda x: buffer.copy_(case.model(x))) > case.tolerance
    assert case.error(lambda x: case.model(x) * math.nan) == math.inf


@pytest.mark.parametrize("name", GROUPS["large models"])
def test_each_large_model_takes_its_inputs(name):
    """On the meta device, which computes only shapes."""
    workload, device = WORKLOADS[name], torch.device("meta")
    if name.startswith(("sd", "flux")):
        pytest.importorskip("diffusers")
    model = workload.model(device)
    with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True):  # No branching on values.
        output = model(*workload.draw(workload.batch, device))
    assert len(output) == workload.batch


@pytest.mark.parametrize("reloads", [False, True])
@torch.no_grad()
def test_a_large_workload_is_measured_alone_and_under_torch_compile(
    device, reloads, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUPOLA_CACHE_DIR", str(tmp_path))
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "vocab_size": 20000,
    }
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    case = Case(decode(LLAMA_1B | sizes, batch=2, position=3, length=8), torch.device(device))
    record = measure_cupola(case, tmp_path, tmp_path if reloads else None, False, None)
    assert record["error"] <= case.tolerance and record["time_us"] > 0
    assert record.get("loaded_same_bits", False) == reloads
    if not reloads:
        both = backend.compare(case)
        assert all(both[name]["error"] <= case.tolerance for name in backend.OPTIONS)
        assert all(both[name]["device_us"] > 0 for name in backend.OPTIONS)


@torch.no_grad()
def test_a_quantised_workload_is_held_to_its_simulation(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPOLA_CACHE_DIR", str(tmp_path))
    workload = Workload(mlp, noise(64), batch=32, quantize="int8")
    case = Case(workload, torch.device("cpu"))
    record = measure_cupola(case, tmp_path, tmp_path, False, None)
    assert case.tolerance < record["error"] <= record["tolerance"] < 0.1
    assert record["distance_from_simulation"] < 1e-3 and record["quantized_layers"] == 2
    assert record["loaded_same_bits"]
