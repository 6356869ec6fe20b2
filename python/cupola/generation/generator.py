"""The `nn.Module` that `compile` returns for a `Generation`."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import nn
from transformers import GenerationMixin

from cupola import _core
from cupola.base import locks
from cupola.errors import InputError
from cupola.generation import saved
from cupola.generation.forward import Forward
from cupola.generation.shell import shell_of
from cupola.report import Report
from cupola.runtime import files

# These say only how the original model is to run fast.
_HINTS = {"cache_implementation": None, "compile_config": None}
_WITH_WEIGHTS = ("step", "encode", "cross")
_ANY_CACHE = (
    None,
    "dynamic",
    "static",
    "hybrid",
    "sliding_window",
    "offloaded",
    "offloaded_static",
)


class CompiledGenerator(nn.Module):
    """Has the model's `generate`, and its `config` and other plain attributes."""

    _shell: Any

    def __init__(self, description: saved.Description, forward: Forward) -> None:
        super().__init__()
        shell = shell_of(description.cls, description.config, forward)
        shell.generation_config = description.generation_config
        shell.generation_config.update(**_HINTS)
        self._class, self._forward, self._turn = description.cls, forward, locks.lock()
        vars(self)["_shell"] = shell  # It is no submodule: its tensors are not real.
        self.eval()

    def generate(
        self, inputs: Any = None, generation_config: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Takes the arguments of the model's own `generate`, and gives its result.

        Raises:
            InputError: The request is past `max_batch` or `max_length`.
            UnsupportedError: It needs more of the model than logits for tokens.
        """
        configs = [x for x in (generation_config, self._shell.generation_config) if x is not None]

        def setting(name: str) -> Any:
            values = (kwargs.get(name), *(getattr(each, name, None) for each in configs))
            return next((value for value in values if value is not None), None)

        if (kind := setting("cache_implementation")) not in _ANY_CACHE:
            raise InputError(f"a compiled model has a cache of its own, and no {kind!r} one")
        self._check_limits(
            kwargs.get(self._forward.source) if inputs is None else inputs, kwargs, setting
        )
        kwargs = {name: value for name, value in kwargs.items() if name not in _HINTS}
        if generation_config is not None:
            generation_config = copy.deepcopy(generation_config)
            generation_config.update(**_HINTS)
        given = [inputs, generation_config, *args] if args or inputs is not None else []
        if not given:
            kwargs["generation_config"] = generation_config
        with self._turn:
            return self._shell.generate(*given, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._turn, torch.no_grad():
            return self._shell(*args, **kwargs)

    @property
    def report(self) -> Report:
        """That of a step with one token."""
        return self._forward.modules["step"].report

    @report.setter
    def report(self, report: Report) -> None:
        self._forward.modules["step"].report = report

    def refit(self, state_dict: Mapping[str, Any]) -> None:
        """As a `CompiledModule`'s, between requests."""
        with self._turn:
            modules = {x: y for x, y in self._forward.modules.items() if x in _WITH_WEIGHTS}
            if len(modules) > 1:  # One may refuse what another has taken.
                modules = copy.deepcopy(modules)
            for module in modules.values():
                module.refit(state_dict)
            self._forward.modules |= modules

    def _check_limits(
        self, inputs: Any, kwargs: Mapping[str, Any], setting: Callable[[str], Any]
    ) -> None:
        if not isinstance(inputs, torch.Tensor) or inputs.dim() < 2:
            return  # transformers explains, or starts a text of its own.
        copies = max(setting("num_beams") or 1, setting("num_return_sequences") or 1)
        prompt = kwargs.get("decoder_input_ids") if self._forward.prefix else inputs
        length = 1 if prompt is None else prompt.shape[-1]
        if (new := setting("max_new_tokens")) is not None:
            length += new
        self._forward.layout.check(len(inputs) * copies, length)
        if new is None and (most := setting("max_length")) is not None:
            self._forward.layout.check(
                1, most, "tokens, by its max_length as it has no max_new_tokens"
            )

    def __getattr__(self, name: str) -> Any:
        """A submodule or a tensor of the shell has no weights in it, so is not shown."""
        # The generate() of a model that this one assists calls its private methods too.
        is_shown = name in vars(GenerationMixin) or not name.startswith(("_", "save_", "push_"))
        if "_shell" in vars(self) and is_shown:
            value = getattr(self._shell, name, self)
            if not isinstance(value, nn.Module | torch.Tensor):
                return value
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "generation_config":
            self._shell.generation_config = value
        else:
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._forward.modules["step"]._apply(fn)
        return self

    def _bundle(self) -> _core.Bundle:
        description = saved.Description(
            self._class, self._shell.config, self._shell.generation_config
        )
        return saved.bundle_of(description, self._forward)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (
            self._bundle().to_bytes(),
            self._forward.modules["step"]._place_to_unpickle(),
        )


def load(bundle: _core.Bundle, device: str | None, name: str) -> CompiledGenerator:
    return CompiledGenerator(*saved.read(bundle, device, name))


def _unpickle(data: bytes, place: str) -> CompiledGenerator:
    device = files.at_hand(place)
    return load(_core.Bundle.load(data, device), device, "the pickled module")
