"""The `nn.Module` that `compile` returns for a model whose Python is kept."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn, Self

import torch
from torch import nn

from cupola import _core
from cupola.base import memory
from cupola.base.timing import Timing, measure
from cupola.base.torch_private import pytree
from cupola.capture.isolation import trial_run
from cupola.errors import InputError, UnsupportedError
from cupola.module import CompiledModule
from cupola.piecewise import reports
from cupola.piecewise.copies import copy_of
from cupola.piecewise.piece import Piece, Variant, autocast_to
from cupola.piecewise.usage import tensors_in
from cupola.report import Report
from cupola.runtime import gradients, weights


class PiecewiseModule(CompiledModule):
    """Runs a copy of the model, some of whose submodules call engines.

    It has no executor of its own, and so nothing that a file could hold.
    """

    def __init__(
        self,
        model: nn.Module,
        pieces: Sequence[Piece],
        device: torch.device,
        autocast: torch.dtype | None,
        has_state: bool,
        report: Report,
    ) -> None:
        nn.Module.__init__(self)
        vars(self)["_model"] = model  # As a submodule, `train()` would reach it.
        self._pieces, self._home, self._autocast = pieces, device, autocast
        self._has_state, self._gate = has_state, _core.Gate()
        self.report = report
        dtypes = (x.dtype for x in model.parameters() if x.is_floating_point())
        self._blank = torch.empty(0, dtype=next(dtypes, torch.float32), device=device)
        self.eval()
        for piece in pieces:
            piece.watch()

    __call__ = nn.Module.__call__

    @property
    def forward(self) -> Callable[..., Any]:  # type: ignore[override]
        """It has the model's signature, which pipelines inspect."""
        if torch.compiler.is_dynamo_compiling():
            return self._forward
        return functools.wraps(self._model.forward)(functools.partial(self._forward))

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._forward)(*args, **kwargs)  # type: ignore[no-untyped-call]
        with torch.no_grad(), autocast_to(self._home, self._autocast):
            result = self._gate.call(lambda: self._model(*args, **kwargs))
        if torch.is_grad_enabled():
            inputs = tensors_in((args, kwargs))
            if any(x.requires_grad for x in inputs):
                gradients.forbid([x for x in tensors_in(result) if not x.requires_grad], inputs)
        return result

    def __getattr__(self, name: str) -> Any:
        if name == "_model" or name.startswith("__"):
            raise AttributeError(name)
        if name in ("device", "dtype") and not hasattr(self._model, name):
            return getattr(self._blank, name)
        return getattr(self._model, name)

    def refit(self, state_dict: Mapping[str, Any]) -> None:
        own = {key: x for key, x in self._model.state_dict().items() if torch.is_tensor(x)}
        tied: dict[object, list[str]] = {}
        for key, tensor in own.items():
            tied.setdefault(memory.identity(tensor), []).append(key)
        keys = {group[0]: group for group in tied.values()}
        needs = {name: (own[name].dtype, own[name].shape) for name in keys}
        counters = [name for name in keys if name.endswith("num_batches_tracked")]
        chosen = weights.select(state_dict, needs, keys, optional=counters)
        for key in (key for key, x in state_dict.items() if torch.is_tensor(x) and key not in own):
            raise InputError(f"cannot refit, so nothing has changed: the model has no '{key}'")

        new = own | {key: x for name, x in chosen.items() for key in keys[name]}
        for path, variant in self._variants():
            inside = (key for key in new if key.startswith(f"{path}."))
            within = {key.removeprefix(f"{path}."): new[key] for key in inside}
            try:
                weights.check_rest(within, variant.compiled._executor.interface)
            except InputError as error:
                raise InputError(f"in '{path}', {error}") from error

        def change() -> None:
            self._wait()
            for name, values in chosen.items():
                own[name].data.copy_(values)
            self._wait()

        self._gate.change(change)

    def _wait(self) -> None:
        if self._home.type == "cuda":
            torch.cuda.synchronize(self._home)

    def profile(self, /, *args: Any, **kwargs: Any) -> Report:
        if self._has_state:
            raise UnsupportedError(
                "a model that keeps its Python and writes to its own tensors cannot be profiled: "
                "use torch.profiler on a call"
            )
        return replace(self._profile(args, kwargs), comparison=None)

    def _profile(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], timing: Timing | None = None
    ) -> Report:
        args, kwargs = pytree.tree_map_only(torch.Tensor, memory.strided_copy, (args, dict(kwargs)))
        found = {id(variant): list[Report]() for _, variant in self._variants()}

        def observe(variant: Variant, args: Any, kwargs: Any) -> None:
            found[id(variant)].append(variant.compiled.profile(*args, **kwargs))

        with trial_run(self._model, self._home):
            with self._observed(observe):
                self(*args, **kwargs)
            timing = timing or measure(lambda: self(*args, **kwargs), [()], self._home, 0.04, 3)
        calls = [(path, x.compiled.report, found[id(x)]) for path, x in self._variants()]
        return reports.profiled(self.report, calls, timing)

    @contextmanager
    def _observed(self, observer: Callable[[Variant, Any, Any], None]) -> Iterator[None]:
        for piece in self._pieces:
            piece.observer = observer
        try:
            yield
        finally:
            for piece in self._pieces:
                piece.observer = None

    def _variants(self) -> Iterator[tuple[str, Variant]]:
        return ((piece.path, variant) for piece in self._pieces for variant in piece.variants)

    def extra_repr(self) -> str:
        names = ", ".join(piece.path for piece in self._pieces)
        return f"{self._home}, {len(self.report.kernels)} kernels in {names}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        for _, variant in self._variants():
            variant.compiled._apply(fn)
        return self

    def _bundle(self, extra_files: Mapping[str, str] | None = None) -> NoReturn:
        raise UnsupportedError(
            "this module cannot be saved, as it runs the model's own Python around its engines, "
            f"because {self.report.fallbacks[0].reason}. Compile the model in the process that "
            "runs it, or compile and save these submodules one by one: "
            f"{', '.join(piece.path for piece in self._pieces)}"
        )

    @property
    def _executor(self) -> NoReturn:  # type: ignore[override]
        raise UnsupportedError(
            "that needs a model that was captured as a whole, and this one keeps its Python"
        )

    def __reduce__(self) -> NoReturn:
        self._bundle()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        copies: dict[int, Any] = {}
        model = copy_of(self._model, copies)
        pieces = [piece.copied(copies) for piece in self._pieces]
        report = copy.deepcopy(self.report)
        return type(self)(model, pieces, self._home, self._autocast, self._has_state, report)
