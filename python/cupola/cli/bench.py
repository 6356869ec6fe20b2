"""`cupola bench`: how fast an engine is, beside PyTorch and beside its own past."""

import json
import math
from argparse import Namespace
from dataclasses import asdict
from typing import Any

import torch
from rich.console import RenderableType

import cupola
from cupola.base import memory
from cupola.base.text import format_time
from cupola.base.torch_private import pytree
from cupola.capture.inputs import Arguments
from cupola.cli import examples, measuring, models, outputs, signature
from cupola.cli.baseline import Baseline
from cupola.cli.outcome import Outcome, Status, grid, working
from cupola.errors import EngineFileError, InputError
from cupola.module import CompiledModule
from cupola.report import tables
from cupola.runtime import formats
from cupola.runtime.formats import Kind

_FOR_MODELS = (
    *("against", "precision", "optimization_level", "no_fallback", "torch_executed_ops"),
    *("torch_executed_modules", "saveEngine", "quantize", "calibration", "max_error"),
)


def run(arguments: Namespace) -> Outcome:
    kind = formats.kind_of(arguments.file)
    if kind is not Kind.ENGINE and kind not in formats.MODELS:
        raise EngineFileError(formats.explain(arguments.file, kind))
    outputs.check([arguments.output, arguments.trace], [arguments.file, arguments.baseline])
    others = [arguments.file, arguments.baseline, arguments.output, arguments.trace]
    outputs.check([arguments.saveEngine], others, Kind.ENGINE)
    baseline = arguments.baseline and Baseline.read(arguments.baseline)
    module, source, call = _load(arguments) if kind is Kind.ENGINE else _compile(arguments, kind)
    subject, interface = _subject(module, call), module._executor.interface
    if baseline:
        baseline.require_same(subject)

    verdict = None
    for _ in range(2):  # A slowdown must show twice, as something else may have had the device.
        with working("Measuring"):
            times = measuring.times_of(module, call, interface, arguments.duration)
            report = module.profile(*call.args, **call.kwargs)
        if baseline:
            tolerance = arguments.tolerance / 100
            verdict = baseline.judge(times["time_us"], times["spread"], report.rows(), tolerance)
        if not (verdict and verdict.is_slower):
            break
    peers = {}
    for name in dict.fromkeys(arguments.against):
        with working(f"Measuring {name}"):
            peers[name] = measuring.times_of_peer(
                name, source, call, interface, arguments.duration, arguments.precision
            )

    busy = sum(report.rows().values()) - (report.profile.launch_us if report.profile else 0)
    data = {
        "file": str(arguments.file),
        "subject": subject,
        **times,
        "gpu_us": busy if call.device.type == "cuda" else None,
        "against": peers,
        "baseline": verdict and asdict(verdict),
        "report": json.loads(report.to_json()),
    }
    if arguments.output:
        arguments.output.write_text(json.dumps(data, indent=1) + "\n", "utf-8")
    outputs.write_trace(arguments.trace, report)
    parts = [tables.render(report, every_kernel=arguments.kernels), _summary(data)]
    status = Status.CHECK_FAILED if verdict and verdict.is_slower else Status.OK
    return Outcome(data, parts + (verdict.parts() if verdict else []), status)


def _load(arguments: Namespace) -> tuple[CompiledModule, None, Arguments]:
    for name in _FOR_MODELS:
        if (value := getattr(arguments, name)) or type(value) is int:
            option = f"--{name.replace('_', '-')}"
            raise InputError(f"{option} needs a model, and {arguments.file} is an engine")
    if any(len(axis) > 1 for shape in arguments.shapes for axis in shape.axes):
        raise InputError("an engine has its ranges already: give --shape the sizes to measure")
    models.import_all(arguments.imports)
    wanted = arguments.device and models.choose_device(arguments.device, None)
    module = cupola.load(arguments.file, wanted)
    executor = module._executor
    device, layout = torch.device(str(executor.device)), executor.interface.signature
    slots = [
        examples.Slot(each["name"], getattr(torch, each["dtype"]), each["usual_shape"])
        for each in signature.describe(executor.interface, executor.engines)["inputs"]
    ]
    tensors = list(examples.fill(slots, arguments, device).values())
    args, kwargs = layout.example(tensors)
    return module, None, Arguments(args, kwargs, [torch.empty(0, device=device)])


def _compile(arguments: Namespace, kind: Kind) -> tuple[CompiledModule, Any, Arguments]:
    options = models.build_options(arguments)
    model = models.read(arguments, kind, models.choose_device(arguments.device, None))
    module = cupola.compile(
        model.source, model.args, model.kwargs, calibration=model.calibration, **options
    )
    if arguments.saveEngine:
        cupola.save(module, arguments.saveEngine)
    dtypes = iter(module._executor.interface.input_dtypes)

    def typed(leaf: Any) -> Any:
        """An `Input` with no dtype took the model's."""
        dtype = getattr(torch, next(dtypes))
        return leaf if leaf.dtype else cupola.Input(leaf.opt_shape, dtype, device=leaf.device)

    args, kwargs = pytree.tree_map_only(
        (torch.Tensor, cupola.Input), typed, (model.args, model.kwargs)
    )
    return module, model.source, Arguments(args, kwargs, [])


def _subject(module: CompiledModule, call: Arguments) -> dict[str, Any]:
    """What two measurements must share to be compared."""
    executor = module._executor
    tensors: list[Any] = executor.interface.signature.bind(call.args, call.kwargs)
    is_gpu = call.device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(call.device) if is_gpu else "cpu",
        "inputs": [
            {"name": name, "dtype": memory.dtype_name(x.dtype), "shape": list(x.shape)}
            for name, x in zip(executor.interface.signature.input_names(), tensors, strict=True)
        ],
        "weights": sum(math.prod(shape) for _, shape in executor.needs().values()),
    }


def _summary(data: dict[str, Any]) -> RenderableType:
    rows = [
        ("Input", f"{each['name']}: {each['dtype']} {signature.shape_text(each['shape'])}")
        for each in data["subject"]["inputs"]
    ]
    latencies = ", ".join(f"{name} {format_time(x)}" for name, x in data["latency_us"].items())
    rows += [
        (
            "Throughput",
            f"{data['calls_per_second']:,.1f} calls a second: {format_time(data['time_us'])} each "
            f"(spread {data['spread']:.1%})",
        ),
        ("Latency", f"{latencies} ({data['latency_samples']:,} calls)"),
    ]
    if data["gpu_us"] is not None:
        rows += [("Host time", format_time(data["host_us"]))]
        rows += [("GPU time", format_time(data["gpu_us"]))]
    for name, peer in data["against"].items():
        if "error" in peer:
            rows.append((name.capitalize(), f"failed with {peer['error']}"))
        else:
            ratio, median = peer["time_us"] / data["time_us"], peer["latency_us"]["p50"]
            times = f"{format_time(peer['time_us'])} a call, p50 {format_time(median)}"
            rows.append((name.capitalize(), f"{times}: Cupola is {ratio:.2f}x as fast"))
    return grid(rows)
