"""All that `verify=True` does, in its order."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn
from torch.export import ExportedProgram

from cupola.base.torch_private import module_of
from cupola.build.build import Built
from cupola.errors import DeviceError, InputError
from cupola.module import CompiledModule
from cupola.report.data import Comparison
from cupola.verify.compare import Referee
from cupola.verify.judge import Judge, may_run_eagerly
from cupola.verify.mend import mend
from cupola.verify.repair import repair, unquantized


def check(built: Built, model: nn.Module | ExportedProgram) -> CompiledModule:
    """Gives the module, or a better one, with a comparison and a profile in its report."""
    compiled, arguments = built.module, built.prepared.arguments
    try:
        eager = module_of(model) if isinstance(model, ExportedProgram) else model
    except RuntimeError as error:  # As for a decomposed program that writes to `input`.
        compiled.report.notices.append(f"Not verified: PyTorch cannot run the program: {error}")
        return compiled
    referee = Referee(eager, arguments, compiled._executor.interface)
    try:
        judge = Judge(built, referee)
        verdict = judge(compiled)
    except (torch.OutOfMemoryError, MemoryError):
        compiled.report.notices.append("Not verified: too little memory to run PyTorch as well.")
        return compiled

    if verdict.fault and built.prepared.scheme.choices:
        return check(unquantized(built, verdict), model)
    notices = list(compiled.report.notices)

    def tell(notice: str, *, warn: bool) -> None:
        notices.extend(filter(None, [notice]))
        if warn:
            warnings.warn(notice, stacklevel=6)

    if verdict.fault:
        first = built
        built, verdict, notice = repair(first, verdict, judge)
        tell(notice, warn=built.left != first.left)

    compiled, comparison = built.module, None
    with _unless_memory_is_short("Not timed", notices):
        race = referee.race(compiled)
        with _unless_memory_is_short("Not mended", notices):
            excused = verdict.fault is not None
            mended, race, notice = mend(
                built, race, referee, lambda x: excused or not judge(x).fault
            )
            tell(notice, warn=mended is not built)
            if mended is not built:
                compiled, verdict = mended.module, judge(mended.module)
        comparison = Comparison(race.ours.time_us, race.eager.time_us, verdict.distance)
        with _unless_memory_is_short("Not profiled", notices):
            compiled.report = compiled._profile(arguments.args, arguments.kwargs, race.ours)
    compiled.report = replace(compiled.report, comparison=comparison, notices=notices)
    return compiled


def check_other(built: Built, model: nn.Module | ExportedProgram) -> CompiledModule:
    """For a case that the examples are not in. It is judged on calls that are made from them."""
    assert isinstance(model, nn.Module)
    referee = Referee(model, built.prepared.arguments, built.module._executor.interface)
    try:
        if not may_run_eagerly(built, referee, referee):
            return built.module
        judge = Judge(built, referee, "in another case")
        verdict = judge(built.module)
    except (InputError, torch.OutOfMemoryError, MemoryError):
        return built.module
    if verdict.fault and built.prepared.scheme.choices:
        return check_other(unquantized(built, verdict), model)
    return repair(built, verdict, judge)[0].module if verdict.fault else built.module


@contextmanager
def _unless_memory_is_short(consequence: str, notices: list[str]) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError):
        notices.append(f"{consequence}: too little memory.")
    except DeviceError as error:  # It is how the core says so.
        notices.append(f"{consequence}: {error}")
