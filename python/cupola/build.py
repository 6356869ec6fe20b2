"""From an exported program to engines on their device."""

import json
from dataclasses import dataclass

import torch
from torch import nn
from torch.export import ExportedProgram

from cupola import _core, describe, memory
from cupola.decompose import decompose
from cupola.errors import InputError, UnsupportedError
from cupola.executor import Executor
from cupola.inputs import Arguments, Example
from cupola.lower.origin import op_name, place
from cupola.lower.registry import is_random
from cupola.options import TF32, Options, architecture_of, choose_tf32
from cupola.partition import is_view
from cupola.progress import progress_bar
from cupola.report import Report
from cupola.signature import Signature
from cupola.sizes import Sizes
from cupola.traced import Traced
from cupola.translate import REQUESTED, Translation, listing, translate

_HALVES = {"fp16": ("f16", torch.float16), "bf16": ("bf16", torch.bfloat16)}


@dataclass(frozen=True)
class Built:
    """`state` is the model's own tensors. The results may show the rounding of any of `dtypes`."""

    executor: Executor
    state: dict[str, torch.Tensor]
    report: Report
    warnings: list[str]
    dtypes: set[torch.dtype]
    is_random: bool


def build(
    program: ExportedProgram, model: nn.Module | None, arguments: Arguments, options: Options
) -> Built:
    """`model` is what was exported, if it is at hand."""
    local = architecture_of(arguments.device)
    target = options.target or local
    device = str(arguments.device) if target == local else "cpu" if target == "cpu" else None
    signature = describe.signature_of(program, model)
    examples = _examples(signature, arguments)

    program = decompose(program, arguments.device, options)
    traced = Traced(program)
    _refuse_hidden_strides(traced, examples)
    sizes = Sizes(program, [node.meta["val"] for node in traced.inputs], examples)
    tf32 = choose_tf32(options.precision, target)
    translation = translate(traced, sizes, arguments.device, tf32, options)
    interface = describe.interface_of(program, signature, traced, sizes)

    names = dict(zip(traced.inputs, signature.input_names(), strict=True)) | traced.state
    half_name, half = _HALVES.get(options.precision or "", (None, torch.float32))
    with progress_bar() as progress:
        engines = [
            _core.compile(
                lowered.graph,
                {
                    name: memory.dense(memory.as_reals(traced.tensors[name]), "cpu")
                    for name in lowered.weights
                },
                state_keys=[name for name in lowered.weights if name in traced.state_keys],
                input_names=[*part.symbols, *(names.get(x, x.name) for x in part.inputs)],
                usual=sizes.usual,
                device=device,
                target=None if device else target,
                precision=half_name,
                level=options.level,
                progress=progress,
            )
            for part, lowered in translation.engines
        ]
    state = {name: traced.tensors[name] for name in interface.state}
    stored = {name: traced.tensors[name] for name in translation.stored}
    held = sum(tensor.nbytes for tensor in (*state.values(), *stored.values()))
    descriptions = [json.loads(engine.describe()) for engine in engines]

    dtypes = {half}.union(*(lowered.dtypes for _, lowered in translation.engines))
    if local != "cpu" and (options.precision == "tf32" or TF32.of_pytorch() != TF32()):
        dtypes.add(torch.float16)  # TF32 has its mantissa.
    return Built(
        Executor(engines, interface, translation.routine, stored, device),
        state,
        Report.of(descriptions, target, translation.fallbacks, held),
        _warnings(translation, traced, options),
        dtypes,
        any(map(is_random, traced.body)),
    )


def _examples(signature: Signature, arguments: Arguments) -> list[Example]:
    examples = []
    tensors = signature.bind(arguments.args, arguments.kwargs)
    for name, tensor in zip(signature.input_names(), tensors, strict=True):
        if not isinstance(tensor, torch.Tensor):
            raise InputError(f"'{name}' must be a tensor, not a {type(tensor).__name__}")
        examples.append(Example(name, tensor, arguments.spec_of(tensor)))
    return examples


def _refuse_hidden_strides(traced: Traced, examples: list[Example]) -> None:
    """Export sees a dense stand-in for an input, so `as_strided` would read other elements."""
    for node in traced.body:
        if "as_strided" in op_name(node):
            base = node.all_input_nodes[0]
            while base.all_input_nodes and is_view(base):
                base = base.all_input_nodes[0]
            if base in traced.inputs:
                example = examples[traced.inputs.index(base)]
                if example.tensor.storage_offset() or not memory.is_dense(example.tensor):
                    raise UnsupportedError(
                        f"{op_name(node)} at {place(node)} reads the memory around "
                        f"'{example.name}', which is a slice: pass a clone"
                    )


def _warnings(translation: Translation, traced: Traced, options: Options) -> list[str]:
    found = []
    if unasked := [each for each in translation.fallbacks if each.reason != REQUESTED]:
        found.append(
            "These operations run in PyTorch, outside the engine. Pass fallback=False to make "
            f"that an error.\n{listing(unasked)}"
        )
    if any(name.endswith("num_batches_tracked") for name in traced.state.values()):
        found.append(
            "The model is in training mode, so its batch norms use each batch's statistics and "
            "update their own. For inference, call model.eval() first."
        )
    called = {node.target for node in traced.body}
    if idle := [name for name, ops in options.torch_executed_ops.items() if called.isdisjoint(ops)]:
        found.append(f"torch_executed_ops has {', '.join(idle)}, which the model does not call")
    return found
