"""Catches a model's calls of Triton kernels while it is traced, and opens its `triton_op`s.

A call that cannot be a step of the engine ends the trace. If a `triton_op` made it, the model is
traced again with that op whole, for PyTorch to run.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import fx

from cupola.base import torch_private
from cupola.base.patch import patched
from cupola.base.torch_private import FakeTensor, OpOverload, pytree
from cupola.capture import refusals
from cupola.capture.origin import place
from cupola.capture.triton_kernels import kernel_of, map_leaves
from cupola.capture.triton_launches import keeps_its_numbers, record, traced_value
from cupola.errors import UnsupportedError
from cupola.options import Options, architecture_of

_WAY_OUT = "Call it in a torch.library.custom_op, which PyTorch then runs."


class RetraceError(UnsupportedError):
    """For an `Attempt` to catch."""


class _UntunedError(RetraceError):
    pass


class _InferenceModeError(RetraceError):
    """In that mode a view does not know its base."""


class _KeptWholeError(RetraceError):
    def __init__(self, op: str, reason: str) -> None:
        super().__init__(f"{op} cannot be in the engine: {reason}")
        self.op, self.reason = op, reason


class Attempt:
    """Encloses one try at a build. If it swallows an exception, another will get further.

    Attributes:
        whole: The reason for each `triton_op` that is not to be opened.
        may_tune: Whether the next try could first let Triton's autotuner work.
        tracks_views: Whether it leaves inference mode.
    """

    def __init__(self, options: Options, may_tune: bool = True) -> None:
        self.options, self.may_tune = options, may_tune
        self.whole: dict[str, str] = {}
        self._is_untuned = self.tracks_views = False

    def __enter__(self) -> None:
        self._outer, _now.attempt, self._modes = _now.attempt, self, ExitStack()
        if self.tracks_views:
            self._modes.enter_context(torch.inference_mode(False))
            self._modes.enter_context(torch.no_grad())

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._modes.close()
        _now.attempt = self._outer
        self.tracks_views |= isinstance(error, _InferenceModeError)
        if isinstance(error, _KeptWholeError):
            self.whole[error.op] = error.reason
        self._is_untuned = isinstance(error, _UntunedError)
        self.may_tune &= not self._is_untuned
        return isinstance(error, RetraceError)

    def wants_tuning(self) -> bool:
        """Whether this try must begin by running the model on its examples."""
        return self._is_untuned


class _Now(threading.local):
    attempt = Attempt(Options.parse(), may_tune=False)
    is_tracing = False
    op: str | None = None  # That has been opened.


_now = _Now()


def why_whole(op: OpOverload) -> str | None:
    return _now.attempt.whole.get(str(op))


def refuse(node: fx.Node, reason: str) -> NoReturn:
    """For a launch that turns out not to fit into an engine."""
    kernel = kernel_of(node)
    assert kernel is not None
    if kernel.op:
        raise _KeptWholeError(kernel.op, reason)
    raise refusals.CaptureError(
        f"the Triton kernel '{kernel.name}' at {place(node)} cannot be in the engine: {reason}\n"
        + _WAY_OUT
    )


def check_decomposed(root: fx.GraphModule) -> None:
    launch = torch.ops.cupola.triton.default
    for module in (x for x in root.modules() if isinstance(x, fx.GraphModule)):
        for node in module.graph.find_nodes(op="call_function", target=launch):
            if module is not root:
                refuse(node, "it lies within control flow")
            if not keeps_its_numbers(node):
                refuse(node, "decomposing the model changes the strides that it is given")


@contextmanager
def triton_calls_recorded() -> Iterator[None]:
    # Where Triton is not installed, any folder of that name passes for its package.
    if "triton.runtime.jit" not in sys.modules or _now.is_tracing:
        yield
        return
    from cupola.base import triton_private

    replacements: list[tuple[Any, str, Callable[..., Any]]] = [
        (triton_private.JITFunction, "run", _launch),
        (triton_private.Autotuner, "run", _launch_tuned),
        (torch_private.wrapped_triton_launch(), "__call__", _launch_wrapped),
        (sys.modules["triton"].next_power_of_2, "fn", _next_power_of_2),
    ]
    for op, entries, body in torch_private.triton_ops():
        if str(op) not in _now.attempt.whole and not _now.attempt.options.leaves_to_pytorch(op):
            replacements += [(*entry, _opened(op, body)) for entry in entries]
    _now.is_tracing = True
    try:
        with ExitStack() as stack, torch_private.wrap_triton_skipped():
            for owner, name, replacement in replacements:
                stack.enter_context(patched(owner, name, _in_traces(replacement)))
            yield
    finally:
        _now.is_tracing = False


def _in_traces(replacement: Callable[..., Any]) -> Callable[..., Any]:
    """The replacement is given the original first. Other threads, and real calls, go to that."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if _now.is_tracing and (torch_private.get_proxy_mode() or _has_fakes((args, kwargs))):
                return replacement(original, *args, **kwargs)
            return original(*args, **kwargs)

        return call

    return wrap


def _has_fakes(arguments: Any) -> bool:
    return any(isinstance(x, FakeTensor) for x in pytree.tree_leaves(arguments))


def _architecture(arguments: Any) -> str:
    devices = [x.device for x in pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    found = next((architecture_of(x) for x in devices if x.type == "cuda"), "cpu")
    return _now.attempt.options.target or found


def _launch(_: Any, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if not torch_private.get_proxy_mode():  # An op that stays whole works out its results' types.
        return
    if torch.is_inference_mode_enabled() and not _now.attempt.tracks_views:
        raise _InferenceModeError("a Triton kernel cannot be traced in inference mode")
    try:
        if warmup:
            raise UnsupportedError("the model asks for its compiled form")
        if (architecture := _architecture((args, kwargs))) == "cpu":
            raise UnsupportedError("the engine is for the CPU")
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        record(kernel, grid, args, kwargs, architecture, _now.op)
    except UnsupportedError as reason:
        _refuse_here(kernel, str(reason))


def _refuse_here(kernel: Any, reason: str) -> NoReturn:
    if _now.op:
        raise _KeptWholeError(_now.op, reason) from None
    name = getattr(kernel, "base_fn", kernel).__name__
    raise refusals.here(
        lambda at: f"the Triton kernel '{name}'{at} cannot be in the engine: {reason}", _WAY_OUT
    ) from None


def _launch_tuned(_: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> None:
    if not torch_private.get_proxy_mode():
        return
    named = dict(zip(tuner.arg_names, args, strict=False))
    configs = tuner.configs
    if len(configs) > 1 and tuner.early_config_prune:
        configs = tuner.early_config_prune(configs, named, **kwargs)
    try:
        config = _best_of(configs, tuner, named | kwargs) if len(configs) > 1 else configs[0]
    except RetraceError:
        raise
    except UnsupportedError as reason:
        _refuse_here(tuner, str(reason))
    tuner.best_config = config
    if config.pre_hook:
        config.pre_hook(named | kwargs | config.all_kwargs())
    tuner.fn.run(*args, **kwargs, **config.all_kwargs())


def _best_of(configs: list[Any], tuner: Any, arguments: dict[str, Any]) -> Any:
    """What Triton chose at these sizes, or else at the last that it ran on, or else the first."""
    from cupola.base import triton_private

    key = map_leaves(traced_value, triton_private.tuning_key(tuner, arguments))
    is_on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in arguments.values())
    if key not in tuner.cache and is_on_gpu and _now.attempt.may_tune:
        raise _UntunedError("Triton has yet to tune a kernel")
    known = tuner.cache.get(key) or getattr(tuner, "best_config", None)
    return known if known is not None and known in configs else configs[0]


def _launch_wrapped(_: Any, __: Any, /, **call: Any) -> None:
    """Dynamo's graphs and exported programs hold a launch so, with a grid for each config."""
    kernel, constants = torch_private.wrapped_triton_kernel(call)
    if call["tma_descriptor_metadata"]:
        _refuse_here(kernel, "it takes a TensorDescriptor")

    def grid(_: Any) -> Any:
        grids = call["grid"]
        return grids[kernel.configs.index(kernel.best_config) if len(grids) > 1 else 0]

    kernel[grid](**call["kwargs"], **constants)


def _next_power_of_2(original: Callable[[Any], Any], n: Any) -> Any:
    """By comparisons, so that one trace holds for all the sizes that have its answer."""
    if not isinstance(n, torch.SymInt) or torch_private.depends_on_data(n):
        return original(n)
    power = original(traced_value(n))
    return power if n <= power and n > power // 2 else original(int(n))


def _opened(op: OpOverload, body: Callable[..., Any]) -> Callable[..., Any]:
    def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch_private.get_proxy_mode() or _architecture((args, kwargs)) == "cpu":
            return original(*args, **kwargs)
        outer, _now.op = _now.op, str(op)
        try:
            return body(*args, **kwargs)
        except RetraceError:
            raise
        except Exception as error:
            raise _KeptWholeError(str(op), f"tracing it gives {refusals.brief(error)}") from None
        finally:
            _now.op = outer

    return call
