"""Measures where the time of a compiled module's call goes."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from cupola.base import stopwatch
from cupola.base.random_state import same_random_state
from cupola.base.timing import Timing, measure
from cupola.base.torch_private import no_autocast
from cupola.base.versions import versions_for
from cupola.report import Report
from cupola.report.data import Kernel, Profile, PyTorchCall
from cupola.report.peaks import Peaks
from cupola.runtime.executor import Executor, Placed
from cupola.runtime.interpreter import Interpreter, Routine
from cupola.runtime.side import Side

_Description = dict[str, Any]


def time_call(side: Side, device: torch.device, draws: bool) -> Timing:
    with torch.no_grad(), same_random_state(device, draws):
        try:
            return measure(side.repeatable(), [()], device, seconds=0.04, rounds=3)
        finally:
            side.restore(side.written)


def profile(
    executor: Executor, report: Report, given: Sequence[torch.Tensor], timing: Timing
) -> Report:
    """`report`, with the times of a call on `given`, the inputs and the state. `timing` is its."""
    device, written = torch.device(str(executor.device)), executor.interface.all_written()

    def tensors() -> list[Any]:
        return [x.clone() if index in written else x for index, x in enumerate(given)]

    calls: list[PyTorchCall] = []
    with torch.no_grad(), same_random_state(device, executor.interface.draws):
        if (case := executor.case_for(given)).routine is None:
            descriptions = [json.loads(case.runners[0].profile(*tensors()))]
        else:
            descriptions, calls = _follow(case, case.routine, tensors, device)
    return _with_times(report, descriptions, calls, timing)


def _follow(
    case: Placed, routine: Routine, tensors: Callable[[], list[Any]], device: torch.device
) -> tuple[list[_Description], list[PyTorchCall]]:
    """Profiles each engine on what it is given in a call, and times the ops between them."""
    descriptions: list[_Description] = []
    sizes = case.interface.bind(case.interface.size_binder(), [x.shape for x in tensors()])

    def profiling(runner: Any) -> Callable[..., Any]:
        def run(*inputs: torch.Tensor) -> Any:
            descriptions.append(json.loads(runner.profile(*[x.clone() for x in inputs])))
            return runner(*inputs)

        return run

    def follow(engines: Sequence[Any], mark: Callable[[], None] | None = None) -> None:
        watch = (lambda _: mark()) if mark else None
        run = Interpreter(engines, case.stored, device).prepare(routine, watch)
        given = tensors()
        if mark:
            mark()
        run(given, sizes)

    with no_autocast():
        follow([profiling(runner) for runner in case.runners])
        times = stopwatch.laps(lambda mark: follow(case.runners, mark), device)[1:]
    calls, position = [], 0
    for step, time in zip(routine["steps"], times, strict=True):
        if "engine" in step:
            position += len(descriptions[step["engine"]]["steps"])
        elif "." in step["call"]:  # The others work on numbers and tuples.
            calls.append(PyTorchCall(".".join(step["call"].split(".")[:2]), position, time))
    return descriptions, calls


def _with_times(
    report: Report, descriptions: list[_Description], calls: list[PyTorchCall], timing: Timing
) -> Report:
    found = Report.of(descriptions, report.target.architecture, (), 0)
    profiles = [each["profile"] for each in descriptions]
    times = [time for each in profiles for time in each["steps"]]
    kernels: list[Kernel] = [
        replace(kernel, time_us=time) for kernel, time in zip(found.kernels, times, strict=True)
    ]
    if descriptions and (peaks := Peaks.of(descriptions[0])):
        kernels = peaks.rate(kernels)
    saved = sum(each["saved"] for each in profiles)
    busy = sum(each["together"] for each in profiles) - saved + sum(x.time_us for x in calls)
    # Far more than the host's own time is no wait for it, but clocks that sank under a long load.
    idle = min(max(timing.time_us - busy, 0), 2 * timing.host_us)
    return replace(
        report,
        kernels=kernels,
        memory=replace(found.memory, weights=report.memory.weights),
        profile=Profile(timing.time_us, timing.latency_us, timing.host_us, idle, saved, calls),
        versions=versions_for(descriptions),
    )
