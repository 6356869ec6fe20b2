"""Makes one report of those of a model's compiled submodules."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, replace

from cupola.base.timing import Timing
from cupola.report import Report
from cupola.report.data import Fallback, Kernel, Memory, Profile, PyTorchCall, Quantization


def joined(parent: str, name: str) -> str:
    return ".".join(filter(None, (parent, name)))


def fallbacks_in(path: str, fallbacks: Iterable[Fallback]) -> list[Fallback]:
    return [replace(each, module=joined(path, each.module)) for each in fallbacks]


def merged(
    parts: Sequence[tuple[str, Report]], in_python: Sequence[Fallback], other_weights: int
) -> Report:
    """With no times. `parts` has each submodule's name beside its report."""
    first = parts[0][1]
    weights, *scratch = map(sum, zip(*(astuple(x.memory) for _, x in parts), strict=True))
    untimed = (
        (path, replace(kernel, time_us=None, bound=None, utilization=None))
        for path, report in parts
        for kernel in report.kernels
    )
    return Report(
        first.target,
        list(_named(untimed)),
        Memory(weights + other_weights, *scratch),
        build_seconds=0,
        comparison=None,
        notices=[f"In '{path}': {notice}" for path, x in parts for notice in x.notices],
        engines=sum(report.engines for _, report in parts),
        fallbacks=[*in_python, *(x for path, y in parts for x in fallbacks_in(path, y.fallbacks))],
        versions={name: text for _, x in parts for name, text in x.versions.items()},
        quantization=_quantization(parts),
    )


def _quantization(parts: Sequence[tuple[str, Report]]) -> Quantization | None:
    """With the errors of the worst submodule."""
    found = [(path, x.quantization) for path, x in parts if x.quantization]
    if not found:
        return None
    path, worst = max(found, key=lambda pair: math.inf if pair[1].error is None else pair[1].error)
    layers = [replace(x, module=joined(name, x.module)) for name, y in found for x in y.layers]
    return replace(worst, measured_on=f"the examples of '{path}', the worst part", layers=layers)


def profiled(
    report: Report, parts: Sequence[tuple[str, Report, Sequence[Report]]], timing: Timing
) -> Report:
    """Each of `parts` also has the profile of each call that it took in one call of the model."""
    kernels = []
    for path, built, calls in parts:
        times = Counter[str]()
        for call in calls:
            times.update({kernel.name: kernel.time_us or 0 for kernel in call.kernels})  # type: ignore[misc]
        rated = (calls[0] if calls else built).kernels
        kernels += [(path, replace(kernel, time_us=times[kernel.name])) for kernel in rated]
    saved = sum(x.profile.side_by_side_us for *_, calls in parts for x in calls if x.profile)
    rest = timing.time_us + saved - sum(kernel.time_us or 0 for _, kernel in kernels)
    around = [PyTorchCall(report.fallbacks[0].op, len(kernels), max(rest, 0))]
    profile = Profile(timing.time_us, timing.latency_us, timing.host_us, 0, saved, around)
    return replace(report, kernels=list(_named(kernels)), profile=profile)


def _named(kernels: Iterable[tuple[str, Kernel]]) -> Iterator[Kernel]:
    """By their places in the whole model. A submodule may have several engines that are alike."""
    seen = Counter[str]()
    for path, kernel in kernels:
        name = f"{path}{'.' if kernel.modules else ' '}{kernel.name}"
        seen[name] += 1
        yield replace(
            kernel,
            name=name + f" in engine {seen[name]}" * (seen[name] > 1),
            modules=tuple(joined(path, each) for each in kernel.modules or [""]),
        )
