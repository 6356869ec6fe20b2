"""The `nn.Module` that `compile` and `load` return."""

import copy
import functools
import json
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import MethodType
from typing import Any, Self

import numpy
import torch
from torch import is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.dlpack import from_dlpack

from cupola import _core
from cupola.base import memory
from cupola.base.timing import Timing
from cupola.base.torch_private import (
    MODULE_TABLES,
    any_requires_grad,
    buffers_of,
    call_with_hooks,
    children_of,
    dispatch_mode_count,
    forward_hooks_of,
    global_forward_hooks,
    global_forward_pre_hooks,
    is_jit_tracing,
    parameters_of,
    pytree,
)
from cupola.errors import DeviceError, InputError, UnsupportedError
from cupola.report import Report
from cupola.runtime import arrays, carriers, cases, files, gradients, operators, profiler, weights
from cupola.runtime.attributes import Attributes
from cupola.runtime.executor import EXECUTORS, AssumptionError, Executor
from cupola.runtime.side import Side


class _Forward:
    """Binds `_forward`, in a copy that shows `inspect` the model's parameters."""

    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None:
            return owner._forward
        if is_dynamo_compiling():
            return module._forward
        return MethodType(module._signed_forward, module)


class CompiledModule(nn.Module):
    """Takes the model's arguments and gives its results, from an engine.

    Make one with `cupola.compile` or `cupola.load`. Its buffers are those that the model writes to.
    It has a `device` and a `dtype`, and those of the model's attributes that are plain data.

    Attributes:
        report: What was built, and how it compared with PyTorch.
    """

    forward: Any = _Forward()

    def __init__(
        self,
        executor: Executor,
        state: Mapping[str, torch.Tensor],
        report: Report,
        attributes: Attributes | None = None,
    ) -> None:
        super().__init__()
        self.report = report
        self._handle = uuid.uuid4().hex
        self._places = [
            self._hold(name, memory.own_copy(state[name], executor.device or "cpu"))
            for name in executor.interface.state
        ]
        self.eval()
        self._run_on(executor)
        self._take(attributes or Attributes({}))

    def _take(self, attributes: Attributes) -> None:
        interface = self._executor.interface
        dtypes = (getattr(torch, x) for x in (*interface.input_dtypes, *interface.output_dtypes))
        dtype = getattr(attributes, "dtype", None)
        if not isinstance(dtype, torch.dtype):
            dtype = next((each for each in dtypes if each.is_floating_point), torch.float32)
        self._attributes = attributes
        # Libraries ask a module's first parameter where it runs, or else any tensor that it has.
        self._blank = torch.empty(0, dtype=dtype, device=self._executor.device or "meta")

    def _run_on(self, executor: Executor) -> None:
        self._executor = EXECUTORS[self._handle] = executor
        interface, run = executor.interface, executor.run
        if self._places:
            run = functools.partial(_run_with_state, run, self._places)
        self._bind = carriers.binder(interface.signature, executor.device)
        self._signed_forward = interface.signature.lend_to(CompiledModule._forward)
        self._run, self._pack = interface.wrap(run, executor.binder)
        arity = len(interface.input_dtypes) if interface.signature.is_flat() else None
        # One attribute, since each lookup on an nn.Module is a measurable part of a call.
        self._direct = (arity, self._run, self._pack, *forward_hooks_of(self))
        vars(self).pop("_call_on_arrays", None)

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            from cupola.runtime import nested  # It imports Dynamo.

            interface = self._executor.interface
            return nested.call(self, self._handle, interface, self._state(), args, kwargs)
        inputs = self._bind(args, kwargs)
        if operators.is_traced():
            executor, tensors = self._executor, [*inputs, *self._state().values()]
            types = operators.types_for(executor)
            return operators.record(
                executor.interface, operators.file_for(executor), types, tensors
            )
        if arrays.are_foreign(inputs):
            return self._call_on_arrays(inputs)
        outputs = self._run(*inputs)
        if is_grad_enabled() and any_requires_grad(*inputs):
            written = [inputs[index] for index in self._executor.interface.written]
            gradients.forbid([*pytree.tree_leaves(outputs), *written], inputs)
        return self._pack(outputs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return call_with_hooks(self, *args, **kwargs)
        arity, run, pack, hooks, pre_hooks = self._direct
        is_hooked = hooks or pre_hooks or global_forward_hooks or global_forward_pre_hooks
        if is_hooked or is_jit_tracing() or dispatch_mode_count():
            return super().__call__(*args, **kwargs)
        inputs = self._bind(args, kwargs) if kwargs or len(args) != arity else args
        if is_grad_enabled() and any_requires_grad(*inputs):
            return self.forward(*args, **kwargs)
        try:
            return pack(run(*inputs))
        except InputError:
            if not arrays.are_foreign(inputs):
                raise
        return self._call_on_arrays(inputs)

    def refit(self, state_dict: Mapping[str, Any]) -> None:
        """Takes new weights in place, once the calls in flight have ended.

        That needs no tuning, unless they break what a rewrite assumed of the old ones.
        The model's keys that the engine has no use for are ignored. Of the keys of a tied weight,
        one will do. `quantize` rounds the new weights anew, and keeps its calibration.

        Raises:
            InputError: A key is missing, does not fit, or is not the model's; or a weight has
                changed that the model had cached a tensor from. Nothing has changed.
        """
        state = self._state()
        needs = self._executor.needs() | {name: (x.dtype, x.shape) for name, x in state.items()}
        if state_dict and not needs:
            raise InputError(
                "this engine has no weights that come from a state_dict, as a frozen TorchScript "
                "module has none: compile the model again"
            )
        interface = self._executor.interface
        chosen = weights.select(state_dict, needs, interface.state_keys, optional=state)
        weights.check_rest(state_dict, interface)
        try:
            self._executor.refit(chosen, state)
        except AssumptionError as reason:
            if any(engine.is_captured for engine in self._executor.engines):
                raise InputError(
                    "these weights need another plan, which the CUDA graph that has captured this "
                    "module would not follow. Refit a copy.deepcopy of the module, and capture "
                    "that. Nothing has changed."
                ) from reason
            self._plan_again(chosen, state)
        operators.forget(self._executor)
        if quantization := self.report.quantization:
            unknown = replace(quantization, error=None, simulated_error=None)
            self.report = replace(self.report, quantization=unknown)
            if quantization.has_fixed_scales:
                warnings.warn(
                    "The activations keep the scales that were calibrated for the old weights, and "
                    "are clipped beyond them. If the new weights are far off, compile again.",
                    stacklevel=2,
                )

    def profile(self, /, *args: Any, **kwargs: Any) -> Report:
        """A new report, with the time of each kernel in a call on these arguments.

        The arguments and the state are left as they were. No other call may run meanwhile.
        """
        return replace(self._profile(args, kwargs), comparison=None)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """One with no elements, so that `next(module.parameters())` tells the device and dtype."""
        yield nn.Parameter(self._blank, requires_grad=False)

    def can_generate(self) -> bool:
        """Pipelines of transformers ask this."""
        return False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or any(name in vars(self)[table] for table in MODULE_TABLES):
            return super().__getattr__(name)
        if name == "device" or (name == "dtype" and not hasattr(self._attributes, name)):
            return getattr(self._blank, name)
        return getattr(self._attributes, name)

    def extra_repr(self) -> str:
        place = self._executor.device or f"for {self.report.target.architecture}"
        return f"{place}, {len(self.report.kernels)} kernels"

    def _plan_again(self, chosen: weights.Weights, state: Mapping[str, torch.Tensor]) -> None:
        """Calls in flight end on the old engines, which keep the old weights."""
        executor, old = self._executor.copy(chosen), self.report
        held = sum(x.nbytes for x in (*executor.stored.values(), *state.values()))
        descriptions = [json.loads(engine.describe()) for engine in executor.engines]
        shown, others = cases.shown(descriptions, executor.routine)
        self.report = replace(
            Report.of(shown, old.target.architecture, old.fallbacks, held + others),
            cases=old.cases,
            quantization=old.quantization,
            build_seconds=old.build_seconds,
            notices=["Planned again for the weights of a refit, and not verified"],
            versions=old.versions,
        )
        for name in state.keys() & chosen.keys():
            memory.fill(state[name].data, chosen[name])
        self._run_on(executor)

    def _profile(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], timing: Timing | None = None
    ) -> Report:
        """`timing` is the call's, if known."""
        executor = self._executor
        if executor.device is None:
            executor.run()  # Raises the error that says where it can run.
        inputs: Sequence[Any] = self._bind(tuple(args), dict(kwargs))
        for name, x in zip(executor.interface.signature.input_names(), inputs, strict=True):
            if not isinstance(x, torch.Tensor):
                raise InputError(f"profile() takes tensors, but '{name}' is a {type(x).__name__}")
        if timing is None:
            side = Side(self, args, kwargs, executor.interface)
            timing = profiler.time_call(
                side, torch.device(str(executor.device)), executor.interface.draws
            )
        return profiler.profile(executor, self.report, [*inputs, *self._state().values()], timing)

    def _bundle(self, extra_files: Mapping[str, str] | None = None) -> _core.Bundle:
        executor = self._executor.copy() if self._executor.live else self._executor
        return files.bundle_of(executor, self._state(), self.report, extra_files, self._attributes)

    def _hold(self, name: str, tensor: torch.Tensor) -> tuple[dict[str, Any], str]:
        """Makes a buffer under the model's name for it. Gives its table and its key there."""
        *path, key = name.split(".")
        owner: Any = self
        for step in path:
            owner = children_of(owner).setdefault(step, nn.Module())
        buffers_of(owner)[key] = tensor
        return buffers_of(owner), key

    def _use_state_of(self, model: nn.Module) -> None:
        """Has calls write to the model's own tensors, in place of this module's copies."""
        buffers_of(self).clear()
        children_of(self).clear()
        for index, name in enumerate(self._executor.interface.state):
            path, _, key = name.rpartition(".")
            owner: Any = model.get_submodule(path)
            table = buffers_of(owner) if key in buffers_of(owner) else parameters_of(owner)
            table[key].data = table[key].data.to(self._executor.device)
            self._places[index] = table, key

    def _state(self) -> dict[str, torch.Tensor]:
        tensors = [table[key] for table, key in self._places]
        return dict(zip(self._executor.interface.state, tensors, strict=True))

    @functools.cached_property
    def _call_on_arrays(self) -> Callable[[Sequence[Any]], object]:
        executor = self._executor
        is_one_engine = executor.routine is None and executor.device is not None
        if is_one_engine and not self._places and not executor.live:
            return arrays.caller(executor.engines, executor.interface)
        run = functools.partial(_run_with_state, executor.run, self._places)
        written = executor.interface.written

        def run_on_arrays(*inputs: Any) -> Sequence[Any]:
            tensors = [_as_tensor(x, index in written) for index, x in enumerate(inputs)]
            return run(*tensors)

        return arrays.returning_like_inputs(run_on_arrays, executor.interface, executor.binder)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """What `.to()`, `.half()` and the like come down to. Only what changes nothing may pass."""
        device, interface = self._executor.device, self._executor.interface
        if device is None:
            self._executor.run()  # Raises the error that says where it can run.
        names = ("uint8", *interface.input_dtypes, *interface.output_dtypes)
        dtypes = [getattr(torch, name) for name in names]
        if not any(dtype.is_floating_point for dtype in dtypes):
            dtypes += {dtype for dtype, _ in self._executor.needs().values()}
        for dtype in dtypes:
            probe = torch.empty(0, dtype=dtype, device=device)
            moved = fn(probe)
            if moved.device != probe.device:
                raise DeviceError(
                    f"a compiled module cannot move from {device} to {moved.device}: save it, "
                    f"then use cupola.load(path, device='{moved.device}')"
                )
            if moved.dtype != probe.dtype:
                raise UnsupportedError(
                    f"a compiled module cannot change from {probe.dtype} to {moved.dtype}: "
                    "convert the model before compiling it, or compile with precision="
                )
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> "CompiledModule":
        report, attributes = copy.deepcopy((self.report, self._attributes), memo)
        return CompiledModule(self._executor.copy(), self._state(), report, attributes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._bundle().to_bytes(), self._place_to_unpickle())

    def _place_to_unpickle(self) -> str:
        is_for_cpu = self.report.target.architecture == "cpu"
        return self._executor.device or ("cpu" if is_for_cpu else "cuda:0")


def _run_with_state(
    run: Callable[..., Sequence[Any]], places: Sequence[tuple[dict[str, Any], str]], *inputs: Any
) -> Sequence[Any]:
    """The buffers are looked up each time, as the user may assign others."""
    return run(*inputs, *[table[key] for table, key in places])


def _as_tensor(array: Any, is_written: bool) -> torch.Tensor:
    if not isinstance(array, numpy.ndarray):
        return from_dlpack(array)
    # PyTorch has no negative strides and no read-only tensors.
    usable = array.flags.writeable and min(array.strides, default=0) >= 0
    if is_written and not usable:
        raise InputError("the model writes to an array that is read-only or reversed: pass a copy")
    return torch.from_numpy(array if usable else array.copy())


def _unpickle(data: bytes, place: str) -> nn.Module:
    return CompiledModule(*files.read(data, files.at_hand(place), "the pickled module").parts())
