"""The `nn.Module` that `compile` and `load` return."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from cupola import _core
from cupola.errors import DeviceError, UnsupportedError
from cupola.interface import Interface
from cupola.report import Report


class CompiledModule(nn.Module):
    """Takes the model's arguments and gives its results, from an engine.

    Make one with `cupola.compile` or `cupola.load`.

    Attributes:
        report: What was built, and how it compared with PyTorch.
    """

    def __init__(self, engine: _core.Engine, interface: Interface, report: Report) -> None:
        super().__init__()
        self.training = False
        self.report = report
        self._engine = engine
        self._interface = interface
        self._bind = interface.signature.bind
        self._run, self._pack = interface.wrap(_runner(engine, interface, report))
        arity = len(interface.input_dtypes) if interface.signature.is_flat() else None
        # One attribute, since each lookup on an nn.Module is a measurable part of a call.
        self._direct = (arity, self._run, self._pack, self._forward_hooks, self._forward_pre_hooks)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._pack(self._run(*self._bind(args, kwargs)))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arity, run, pack, hooks, pre_hooks = self._direct
        if hooks or pre_hooks or _global_forward_hooks or _global_forward_pre_hooks:
            return super().__call__(*args, **kwargs)
        if kwargs or len(args) != arity:
            return pack(run(*self._bind(args, kwargs)))
        return pack(run(*args))

    def extra_repr(self) -> str:
        place = self._engine.device or f"for {self.report.target.architecture}"
        return f"{place}, {len(self.report.kernels)} kernels"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """What `.to()`, `.half()` and the like come down to. Only what changes nothing may pass."""
        device = self._engine.device
        if device is None:
            _refuse_absent(self.report)
        for name in ("uint8", *self._interface.input_dtypes, *self._interface.output_dtypes):
            probe = torch.empty(0, dtype=getattr(torch, name), device=device)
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
        return CompiledModule(self._engine, self._interface, self.report)

    def __getstate__(self) -> NoReturn:
        raise UnsupportedError("a compiled module cannot be pickled: use cupola.save and load")


def _runner(
    engine: _core.Engine, interface: Interface, report: Report
) -> Callable[..., tuple[torch.Tensor, ...]]:
    if engine.device is None:
        return lambda *_: _refuse_absent(report)
    with torch.inference_mode(False):
        *outputs, scratch = (
            torch.empty(0, dtype=getattr(torch, name), device=engine.device)
            for name in (*interface.output_dtypes, "uint8")
        )
    return _core.Runner(engine, outputs, scratch).__call__  # Bound once, not on each call.


def _refuse_absent(report: Report) -> NoReturn:
    raise DeviceError(
        f"this engine was built for {report.target.architecture} and is on no device: write it "
        "with cupola.save, and cupola.load it on a machine that has such a GPU"
    )
