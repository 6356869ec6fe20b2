"""Builds a wrong engine again until it is right, or refuses the model."""

import time
import warnings
from dataclasses import replace
from operator import getitem
from typing import Any

from torch import fx

from cupola import _core
from cupola.build.build import Built
from cupola.capture.effects import is_random
from cupola.capture.origin import op_name, place
from cupola.errors import UnsupportedError
from cupola.lower.scheme import Scheme
from cupola.verify.diverge import blame_capture
from cupola.verify.judge import Judge, Verdict
from cupola.verify.trial import Trial

_INEXACT = "inexact in the engine"
_AFTER = "after a layer that is inexact in the engine"
_MOST_LAYERS = 3  # That are left to PyTorch one at a time.
_MOST_SECONDS = 60


class _RefusalError(Exception):
    """Why no build is right, as a sentence."""


def repair(built: Built, verdict: Verdict, judge: Judge) -> tuple[Built, Verdict, str]:
    """A build that is right, its verdict, and a notice of what was done.

    Only a model that draws random numbers can come back with a fault.

    Raises:
        UnsupportedError: No build is right, or only one that `fallback` forbids.
    """
    try:
        built, last, remedies = _rebuild(built, verdict, judge)
    except _RefusalError as refusal:
        raise UnsupportedError(f"{verdict.fault}. {refusal}") from None
    except Exception as error:
        raise UnsupportedError(
            f"{verdict.fault}. Looking for the layer at fault failed ({type(error).__name__}: "
            f"{error}). Compile the model's parts one at a time to find it."
        ) from error
    if last.fault:
        return built, last, "The error says little: the two drew other random numbers."
    return built, last, " ".join([f"As first built, {verdict.fault}.", *remedies])


def unquantized(built: Built, verdict: Verdict) -> Built:
    """In place of a quantised build that is wrong. No layer can be tried alone in PyTorch, where it
    would not be quantised.

    Raises:
        UnsupportedError: `fallback` is off.
    """
    fault = f"As quantised, {verdict.fault}."
    if not built.prepared.options.fallback:
        raise UnsupportedError(f"{fault} With fallback=True, it is built in floats.")
    warnings.warn(notice := f"{fault} It was built again in floats.", stacklevel=6)
    plain = replace(built.prepared, scheme=Scheme()).build()
    plain.module.report.notices.append(notice)
    return plain


def _rebuild(built: Built, verdict: Verdict, judge: Judge) -> tuple[Built, Verdict, list[str]]:
    remedies = []
    if rewrites := _rewrites_at_fault(built, verdict.trial):
        built = _build(built, {}, without=rewrites)
        verdict = judge(built.module)
        remedies.append(f"It was built again without the rewrite {' or '.join(rewrites)}.")
    rounds, deadline = 0, time.monotonic() + _MOST_SECONDS
    while verdict.fault:
        nodes = [x for x in built.in_engines if x.target is not getitem and x not in built.left]
        if not nodes or _is_wrong(verdict.trial, built, dict.fromkeys(nodes, ""), level=0):
            if any(map(is_random, built.prepared.traced.body)):
                break
            raise _RefusalError(blame_capture(built.prepared, verdict.trial))
        start, end = _first_to_diverge(built, nodes, verdict.trial, deadline)
        first, last = (
            f"{op_name(node)} at {place(node)}" for node in (nodes[start], nodes[end - 1])
        )
        where = first if end - start == 1 else f"between {first} and {last}"
        found = f"The first layer to diverge is {where}."
        if not built.prepared.options.fallback:
            raise _RefusalError(f"{found} With fallback=True, it is left to PyTorch.")
        rounds += 1
        gives_up = rounds > _MOST_LAYERS or time.monotonic() > deadline
        left = dict.fromkeys(nodes[start:end], _INEXACT)
        try:
            built = _build(built, left | dict.fromkeys(nodes[end:] if gives_up else (), _AFTER))
        except UnsupportedError as error:
            raise _RefusalError(f"{found} It cannot be left to PyTorch: {error}") from None
        verdict = judge(built.module)
        remedies.append(f"{found} It runs in PyTorch{', with all that follows' * gives_up}.")
    return built, verdict, remedies


def _rewrites_at_fault(built: Built, trial: Trial) -> tuple[str, ...]:
    """The fewest that an untuned build must go without, if that is enough to make it right."""
    needed = tuple(_core.optional_rewrites())
    if _is_wrong(trial, built, {}, level=0, without=needed):
        return ()
    if not _is_wrong(trial, built, {}, level=0):  # Then a tactic that tuning chose is at fault.
        return ()
    for name in needed:
        fewer = tuple(each for each in needed if each != name)
        if fewer and not _is_wrong(trial, built, {}, level=0, without=fewer):
            needed = fewer
    return needed


def _first_to_diverge(
    built: Built, nodes: list[fx.Node], trial: Trial, deadline: float
) -> tuple[int, int]:
    """The slice of `nodes` in which the error passes its bound: one op, if there is time.

    An engine that gave out its inner values would have other kernels. So this halves the program
    instead, with an engine for the ops up to some point and PyTorch for the rest.
    """
    level = built.prepared.options.level
    if level > 0 and _is_wrong(trial, built, {}, level=0):  # Then no tuning is needed to see it.
        level = 0
    right, wrong = 0, len(nodes)
    while wrong - right > 1 and time.monotonic() < deadline:
        middle = (right + wrong) // 2
        if _is_wrong(trial, built, dict.fromkeys(nodes[middle:], ""), level=level):
            wrong = middle
        else:
            right = middle
    return right, wrong


def _is_wrong(trial: Trial, built: Built, left: dict[fx.Node, str], **options: Any) -> bool:
    return trial.judge(_build(built, left, fallback=True, **options).module)[1] is not None


def _build(built: Built, left: dict[fx.Node, str], **options: Any) -> Built:
    prepared = replace(built.prepared, options=replace(built.prepared.options, **options))
    return prepared.build(built.left | left)
