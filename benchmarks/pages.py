"""Writes the figures of the README and the docs, and the chart, from the results files.

python -m benchmarks.pages

A page has `<!-- results: NAME -->` and `<!-- end -->` around each part that this writes.
"""

import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import chart, tables, zoo
from benchmarks.checks import MIB
from benchmarks.layers.measure import mean_gain, shortfall
from benchmarks.layers.named import LAYERS
from benchmarks.results import Record, Results
from benchmarks.tables import markdown, microseconds
from benchmarks.workloads import GROUPS

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
PAGES = ("README.md", "docs/benchmarks.md", "docs/models.md", "docs/quantisation.md")

_PART = re.compile(r"(<!-- results: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
_IN_README = {
    "resnet50": "ResNet-50, one image",
    "bert_base": "BERT-base, 128 tokens",
    "resnet50_b64": "ResNet-50, 64 images",
    "llama_1b_decode": "Llama 1B, one token",
    "sd_unet": "Stable Diffusion's UNet",
    "sdxl_unet": "SDXL's UNet",
}


def contents() -> dict[Path, str]:
    """What each page and the chart should hold."""
    gpu = Results(RESULTS / "h100.json")
    parts: dict[str, Callable[[], str]] = {
        **{name: partial(tables.group, gpu, names) for name, names in GROUPS.items()},
        "headline": partial(_headline, gpu),
        "excerpt": partial(_excerpt, gpu),
        "machine": partial(_machine, gpu),
        "cpu": _cpu,
        "backend": _backend,
        "attention": _attention,
        "generation": _generation,
        "layers": _layers,
        "bandwidth": _bandwidth,
        "others": _others,
        "accuracy": _accuracy,
        "models": lambda: zoo.table(_read("h100_models")),
    }

    def fill(page: Path) -> str:
        return _PART.sub(lambda m: f"{m[1]}{parts[m[2]]()}\n{m[3]}", page.read_text("utf-8"))

    pages = {ROOT / name: fill(ROOT / name) for name in PAGES}
    return pages | {RESULTS / "h100.svg": chart.draw(gpu)}


def _headline(results: Results) -> str:
    def gains(group: str) -> str:
        found = (tables.speed_up(results, name) for name in GROUPS[group])
        return _range(filter(None, found), ".1f")

    return (
        f"On an H100, at its defaults, Cupola is {gains('small batches')} times as fast as the "
        "best of its peers on small models at batch 1.\n"
        f"It is {gains('large batches')} times as fast on large batches, and "
        f"{gains('large models')} times as fast on large models.\n"
        "The peers are eager, TorchScript and Inductor, in CUDA graphs captured by hand."
    )


def _excerpt(results: Results) -> str:
    rows = []
    for name, title in _IN_README.items():
        measured = results.measured(name)
        records = (measured["eager"], tables.best_peer(measured), measured.get("cupola"))
        rows.append([title, *(microseconds(x["time_us"]) if x else "failed" for x in records)])
    return markdown(["µs a call", "Eager", "Best peer", "Cupola"], rows)


def _machine(results: Results) -> str:
    environment = results.environment
    versions = environment["versions"]
    return (
        f"{environment['device']}, with {environment['threads']} threads of the host and PyTorch "
        f"{versions['torch']}. The raw figures are in "
        f"[`{Path(str(results.path)).name}`](../{Path(str(results.path)).relative_to(ROOT)})."
    )


def _cpu() -> str:
    results = Results(RESULTS / "cpu.json")
    return f"{_machine(results)}\n\n{tables.group(results, list(results.workloads))}"


def _backend() -> str:
    if not (RESULTS / "backend.json").exists():
        return "No results are recorded."
    header = ["", "Default, µs", "Frozen, µs", "Ratio", "Weights, MiB"]
    header += ["Default adds, MiB", "Frozen adds, MiB"]
    rows = []
    for name, record in _read("backend")["workloads"].items():
        default, frozen = (record[key]["device_us"] for key in ("default", "frozen"))
        times = [microseconds(default), microseconds(frozen), f"{default / frozen:.2f}x"]
        sizes = [record["weight_bytes"], *(record[x]["added_bytes"] for x in ("default", "frozen"))]
        rows.append([f"`{name}`", *times, *(f"{size / MIB:,.0f}" for size in sizes)])
    return markdown(header, rows)


def _attention() -> str:
    columns = {"cupola": "Cupola", "cudnn": "cuDNN", "flash": "Flash"}
    rows = [
        [
            f"Head size {case['head_size']}{', causal' * case['causal']}",
            *(microseconds(case[key]["time_us"]) for key in columns),
        ]
        for case in _read("attention")["cases"]
    ]
    return markdown(["µs a call", *columns.values()], rows)


def _generation() -> str:
    if not (RESULTS / "generation.json").exists():
        return "No results are recorded."
    record = _read("generation")
    steps = (
        [f"A step at position 256 with a capacity of {int(capacity):,}, µs", microseconds(time)]
        for capacity, time in record["step_us"].items()
    )
    requests = {"greedy": "Greedy", "sampled": "Sampled", "growing": "Greedy, as the cache grows"}
    rates = (
        [f"{title}: share of the step's rate", f"{record['rate'][name]:.2f}"]
        for name, title in requests.items()
    )
    memory = record["memory_mib"]
    rows = [
        *steps,
        ["Attention on a full cache: share of a copy's rate", f"{record['attention_share']:.2f}"],
        *rates,
        ["Memory, MiB", f"{memory['used']:,.0f}"],
        ["Memory, over that of the weights and the cache", f"{memory['ratio']:.2f}"],
    ]
    return markdown([record["device"], f"{record['layers']} layers"], rows)


def _layers() -> str:
    records, rows = _read("layers"), []
    for name in LAYERS:
        eager, ours, build = (records[name][x] for x in ("eager_us", "time_us", "build_seconds"))
        times = [microseconds(eager), microseconds(ours), f"{eager / ours:.2f}x"]
        rows.append([f"`{name}`", *times, f"{build:.1f}"])
    devices = " and an ".join(sorted({record["device"] for record in records.values()}))
    passed = sum(not shortfall(record) for record in records.values())
    return (
        f"On an {devices}, {passed} of these {len(records)} layers pass. In the geometric mean, "
        f"they run {mean_gain(records.values()):.2f} times as fast as in eager.\n\n"
        + markdown(["µs a call", "Eager", "Cupola", "Speed-up", "Build, s"], rows)
    )


def _bandwidth() -> str:
    shares = {name: x for name, x in _read("bandwidth").items() if name != "device"}
    return markdown(["Kernel", "Share"], [[name, f"{x:.2f}"] for name, x in shares.items()])


def _others() -> str:
    rows, builds, calls = _read("rows"), _read("builds"), _read("drop_in")["calls"].values()
    guards = [call["guards_us"] for call in calls if "guards_us" in call]
    detection, turing = _read("detection"), _read("attention_turing")["cases"]
    gains = (case["efficient"]["time_us"] / case["cupola"]["time_us"] for case in turing)
    detector = detection["detector"]
    ops = [case for name, case in detection.items() if name not in ("detector", "device")]
    leads = (case["torchvision_us"] / case["engine_us"] for case in ops)
    factor = rows["many"]["batch"] // rows["few"]["batch"]
    return (
        f"- A YOLO-style detector takes {detector['one_engine_us']:.0f} µs as one engine, and "
        f"{detector['then_eager_us']:.0f} µs with its post-processing in eager "
        f"(`python -m benchmarks.detection`).\n  In its {len(ops)} cases of `nms`, `batched_nms`, "
        f"`roi_align` and `deform_conv2d`, an engine is {_range(leads, '.1f')} times as fast as "
        "torchvision.\n"
        f"- Held to sm_75, attention is {_range(gains, '.1f')} times as fast as PyTorch's "
        "memory-efficient kernel (`CUPOLA_LIMITS=sm_75 python -m benchmarks.attention`).\n"
        f"- The mixer on {factor} times its rows takes {rows['ratio']:.1f} times as long "
        "(`python -m benchmarks.rows`).\n"
        f"- {len(builds['time_us'])} builds of `{builds['workload']}`, each from an empty cache, "
        f"give engines within {builds['apart']:.1%} of each other "
        "(`python -m benchmarks.builds`).\n"
        f"- {len(calls)} calls in Torch-TensorRT's spelling take "
        f"{_range((call['ratio'] for call in calls), '.3f')} times as long as `cupola.compile`'s "
        "engine (`python -m benchmarks.drop_in`).\n  Under `torch.compile` they freeze their "
        "weights. That leaves out its guards, "
        f"which cost the host {_range(guards, '.0f')} µs a call on ResNet-18."
    )


def _range(values: Iterable[float], form: str) -> str:
    least, *_, most = sorted([*values] * 2)
    return f"{least:{form}} to {most:{form}}"


def _accuracy() -> str:
    def score(record: Record | None) -> str:
        if record is None:
            return ""
        if "perplexity" in record:
            figure = f"{record['perplexity'] / record['perplexity_in_floats'] - 1:+.1%}"
        else:
            figure = (
                f"{record['cosine']:.4f}" if "cosine" in record else f"{record['top_class']:.0%}"
            )
        return f"{figure} ({record['error']:.3f})"

    rows = []
    for name, modes in _read("accuracy")["models"].items():
        for mode, records in modes.items():
            for key, words in (("cupola", ""), ("cupola_every_layer", ", `max_error=None`")):
                if ours := records.get(key):
                    title = f"{name.partition('/')[2]}, `{mode}`{words}"
                    layers = f"{ours['quantized']} of {ours['layers']}"
                    rows.append([title, layers, score(ours), score(records.get("torchao"))])
    return markdown(["Score (error)", "Layers", "Cupola", "torchao"], rows)


def _read(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text("utf-8"))


def main() -> None:
    for path, text in contents().items():
        path.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
