"""What an engine file holds of a model that generates.

It is the file of the step, with a `generation` in its front. That has the model's class and
configs, the `layout`, and the number of engines and the front of each other module. Their engines
follow the step's, and the names of their tensors start with their own.
"""

import copy
import importlib
import json
from dataclasses import asdict, dataclass
from typing import Any

import transformers

from cupola import _core
from cupola.errors import EngineFileError
from cupola.generation import caches
from cupola.generation.decoding import Layout
from cupola.generation.forward import Forward
from cupola.module import CompiledModule
from cupola.runtime import files


@dataclass(frozen=True)
class Description:
    """All of a model but its weights."""

    cls: Any
    config: Any
    generation_config: Any

    @staticmethod
    def of(model: Any) -> "Description":
        config = copy.deepcopy(model.config)
        config.dtype = model.dtype
        return Description(type(model), config, copy.deepcopy(model.generation_config))


def forward_for(cls: Any, modules: dict[str, CompiledModule], layout: Layout) -> Forward:
    return Forward(modules, layout, cls.main_input_name, caches.keyword_of(cls))


def bundle_of(description: Description, forward: Forward) -> _core.Bundle:
    bundles = {name: module._bundle() for name, module in forward.modules.items()}
    step = bundles.pop("step")
    config = json.loads(description.config.to_json_string(use_diff=False))
    generation = {
        "class": [description.cls.__module__, description.cls.__name__],
        "config": config | {"_name_or_path": ""},  # It may be a private path.
        "generation_config": description.generation_config.to_json_string(use_diff=False),
        "layout": asdict(forward.layout),
        "others": {name: [len(x.engines), json.loads(x.front)] for name, x in bundles.items()},
    }
    engines, tensors = step.engines, step.tensors
    for name, bundle in bundles.items():
        engines += bundle.engines
        tensors |= {f"{name}:{key}": tensor for key, tensor in bundle.tensors.items()}
    in_pytorch = [each.op for each in forward.modules["step"].report.fallbacks]
    in_pytorch += ["the passing of an encoder's results to its decoder"] * bool(forward.prefix)
    front = json.dumps(json.loads(step.front) | {"generation": generation})
    return _core.Bundle(engines, front, tensors, list(dict.fromkeys(in_pytorch)))


def read(bundle: _core.Bundle, device: str | None, name: str) -> tuple[Description, Forward]:
    front, engines, tensors = json.loads(bundle.front), bundle.engines, bundle.tensors
    try:
        generation = front.pop("generation")
        cls = _find_class(generation["class"][0], generation["class"][1], name)
        description = Description(
            cls,
            cls.config_class.from_dict(generation["config"]),
            transformers.GenerationConfig.from_dict(json.loads(generation["generation_config"])),
        )
        layout, parts = Layout(**generation["layout"]), {}
        for entry, (count, own) in reversed(generation["others"].items()):
            keys = [key for key in tensors if key.startswith(f"{entry}:")]
            its = {key.removeprefix(f"{entry}:"): tensors.pop(key) for key in keys}
            first = len(engines) - count
            parts[entry], engines = (
                _core.Bundle(engines[first:], json.dumps(own), its),
                engines[:first],
            )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise EngineFileError(
            f"{name} does not say how to generate: compile the model again"
        ) from error
    parts = {
        "step": _core.Bundle(engines, json.dumps(front), tensors),
        **dict(reversed(parts.items())),
    }
    modules = {
        entry: CompiledModule(*files.saved_in(part, device, name).parts())
        for entry, part in parts.items()
    }
    return description, forward_for(cls, modules, layout)


def _find_class(module: str, name: str, file: str) -> Any:
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        found = None
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise EngineFileError(
            f"{file} generates as a {module}.{name} does, which cannot be imported here: install "
            "the package that defines it"
        )
    return found
