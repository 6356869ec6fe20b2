"""`calibration` under `torch.compile`, whose calls are the model's and not any one graph's."""

import functools
import weakref
from collections.abc import Callable

import torch
from torch import nn

from cupola.base.torch_private import modules_being_called
from cupola.errors import InputError
from cupola.module import CompiledModule
from cupola.quantize import calls
from cupola.quantize.observe import Observed, observe_model

Compile = Callable[..., CompiledModule]

# All of a model's graphs share one pass over the calls, which may be an iterator's only one.
_observers: "weakref.WeakKeyDictionary[nn.Module, tuple[object, Callable[[], Observed]]]" = (
    weakref.WeakKeyDictionary()
)


def calibrated(compile: Compile, calibration: object) -> Compile:
    """Call it while Dynamo calls its back end. The model is run when the first graph is built."""
    if calibration is None:
        return compile
    callers = modules_being_called()
    if not callers:
        raise InputError("calibration needs a module's calls: compile the module, not a function")
    model = callers[0]
    if model not in _observers or _observers[model][0] is not calibration:
        _observers[model] = calibration, _observer(weakref.ref(model), calls.read(calibration))
    observe = _observers[model][1]
    return lambda *args, **options: compile(*args, **options, _observed=observe())


def _observer(model: "weakref.ref[nn.Module]", given: list[calls.Call]) -> Callable[[], Observed]:
    @functools.cache
    def observe() -> Observed:
        with torch.compiler.set_stance("force_eager"):
            observed = {} if (alive := model()) is None else observe_model(alive, given)
        given.clear()
        return observed

    return observe
