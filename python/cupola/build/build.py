"""From an exported program to engines on their device."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from cupola import _core
from cupola.base import memory
from cupola.base.float8 import FLOAT8
from cupola.base.progress import progress_bar
from cupola.base.versions import versions_for
from cupola.build.partition import is_view
from cupola.build.translate import REQUESTED, Translation, listing, translate
from cupola.capture import describe, guards
from cupola.capture.cached import cached_weights
from cupola.capture.inputs import Arguments, Example
from cupola.capture.origin import is_within, op_name, op_of, place
from cupola.capture.premises import Premises, premises_of
from cupola.capture.sizes import Sizes, fitted, refuse_unmet
from cupola.capture.traced import Traced
from cupola.capture.tracing import hints_of
from cupola.errors import InputError, UnsupportedError
from cupola.lower.decompose import decompose
from cupola.lower.scheme import Scheme
from cupola.module import CompiledModule
from cupola.options import TF32, Options, architecture_of, choose_tf32
from cupola.report import Report
from cupola.runtime.executor import Executor
from cupola.runtime.live import Live
from cupola.runtime.signature import Signature
from cupola.runtime.weights import fingerprint

_HALVES = {"fp16": ("f16", torch.float16), "bf16": ("bf16", torch.bfloat16)}


@dataclass(frozen=True)
class Built:
    """A compiled module, and how it came about.

    Attributes:
        left: The nodes that the caller left to PyTorch, each with the reason.
        in_engines: The nodes that some engine computes, in order.
        dtypes: The results may show the rounding of any of these.
        narrow: What rounds as float32 products do, in the engines or in eager, if not float32.
    """

    module: CompiledModule
    prepared: "Prepared"
    left: dict[fx.Node, str]
    in_engines: list[fx.Node]
    warnings: list[str]
    dtypes: set[torch.dtype]
    narrow: torch.dtype | None


@dataclass(frozen=True)
class Prepared:
    """A program that is ready to be divided and built, in as many ways as need be.

    Attributes:
        model: What was `exported`, if it is at hand.
        program: That, decomposed.
        cached: The fingerprint of each weight that one of its constants was made from.
        scheme: The layers to quantise, and how.
    """

    exported: ExportedProgram
    model: nn.Module | None
    arguments: Arguments
    options: Options
    signature: Signature
    examples: list[Example]
    program: ExportedProgram
    traced: Traced
    sizes: Sizes
    cached: dict[str, list[Any]]
    premises: Premises
    scheme: Scheme = field(default_factory=Scheme)

    @property
    def target(self) -> str:
        return self.options.target or architecture_of(self.arguments.destination)

    def again(self, arguments: Arguments, state: Sequence[str] = ()) -> "Prepared":
        """After a change to the premises of what was `exported`."""
        fresh = _sorted(self.exported, self.program, self.model, arguments, self.options, state)
        return replace(fresh, cached=self.cached)

    def translate(self, left: Mapping[fx.Node, str] = {}) -> Translation:
        """Compiles nothing. `left` has nodes to leave to PyTorch, each with its reason."""
        options, device = self.options, self.arguments.device
        tf32 = choose_tf32(options.precision, self.target)
        return translate(self.traced, self.sizes, device, tf32, options, left, self.scheme)

    def build(self, left: Mapping[fx.Node, str] = {}) -> Built:
        traced, options, target = self.traced, self.options, self.target
        local = architecture_of(self.arguments.destination)
        device = (
            str(self.arguments.destination)
            if target == local
            else "cpu"
            if target == "cpu"
            else None
        )
        translation = self.translate(left)
        interface = describe.interface_of(
            self.exported, self.signature, traced, self.sizes, self.premises
        )
        keys = {
            **self.exported.state_dict,
            **({} if self.model is None else self.model.state_dict()),
        }
        assertions = [text for _, lowered in translation.engines for text in lowered.assertions]
        interface = replace(
            interface, model_keys=list(keys), cached=self.cached, assertions=assertions
        )
        half_name, half = _HALVES.get(options.precision or "", (None, None))
        weights = {name: traced.tensors[name] for name in traced.weights.values()}
        live = Live.of(
            {name: x for name, x in weights.items() if memory.identity(x) in options.live}
        )
        engines = self._compile(translation, device, live, half_name)

        state = {name: traced.tensors[name] for name in interface.state}
        stored = {name: traced.tensors[name] for name in translation.stored}
        held = sum(tensor.nbytes for tensor in (*state.values(), *stored.values()))
        descriptions = [json.loads(engine.describe()) for engine in engines]
        report = Report.of(descriptions, target, translation.fallbacks, held)
        report.versions.update(versions_for(descriptions))
        executor = Executor(engines, interface, translation.routine, stored, device, live)

        arithmetic = {kernel.arithmetic for kernel in report.kernels}
        # Where an engine multiplies integers exactly, eager may round their floats to TF32.
        has_tf32 = "tf32" in arithmetic or (
            "i8" in arithmetic and choose_tf32(None, local) != TF32()
        )
        narrow = half or (torch.float16 if has_tf32 else None)  # TF32 has its mantissa.
        dtypes = {narrow or torch.float32}.union(*(x.dtypes for _, x in translation.engines))
        # Eager rounds to FP8 where the engine does, and tensor cores sum it in about 16 bits.
        dtypes = {torch.float16 if dtype in FLOAT8 else dtype for dtype in dtypes}
        ours = {node for part, _ in translation.engines for node in part.nodes}
        return Built(
            CompiledModule(executor, state, report),
            self,
            dict(left),
            [node for node in traced.body if node in ours],
            _warnings(translation, traced, options),
            dtypes,
            narrow,
        )

    def _compile(
        self, translation: Translation, device: str | None, live: Live, precision: str | None
    ) -> list[_core.Engine]:
        traced = self.traced
        names = dict(zip(traced.inputs, self.signature.input_names(), strict=True)) | traced.state
        changing = (live.tensors or traced.state_keys).keys()
        with progress_bar() as progress:
            engines = [
                _core.compile(
                    lowered.graph,
                    {name: _for_core(traced.tensors[name], device) for name in lowered.weights},
                    state_keys=[name for name in lowered.weights if name in changing],
                    input_names=[*part.symbols, *(names.get(x, x.name) for x in part.inputs)],
                    usual=self.sizes.usual,
                    device=device,
                    target=None if device else self.target,
                    precision=precision,
                    level=self.options.level,
                    progress=progress,
                    without=self.options.without,
                    is_live=not live.tensors.keys().isdisjoint(lowered.weights),
                    code=lowered.code,
                    shares_weights=self.options.shares_weights,
                )
                for part, lowered in translation.engines
            ]
        return [live.lend_to(engine, device) for engine in engines] if device else engines


def _for_core(weight: torch.Tensor, device: str | None) -> torch.Tensor:
    """The core copies a weight off the engine's GPU faster than PyTorch does, if it is dense."""
    weight = memory.as_reals(weight)
    is_dense = weight.is_contiguous() and not weight.is_neg() and weight.data_ptr() % 16 == 0
    return memory.dense(
        weight, weight.device if is_dense and str(weight.device) == device else "cpu"
    )


def prepare(
    exported: ExportedProgram,
    source: object,
    arguments: Arguments,
    options: Options,
    state: Sequence[str] = (),
) -> Prepared:
    """`source` is what the user gave: the model that was exported, or the program itself.

    `state` is that of all the model's cases.
    """
    model = source if isinstance(source, nn.Module) else None
    program = decompose(exported, arguments.device, options)
    prepared = _sorted(exported, program, model, arguments, options, state)
    sources = cached_weights(exported, prepared.traced, model, prepared.arguments)
    return replace(prepared, cached={key: fingerprint(x) for key, x in sources.items()})


def _sorted(
    exported: ExportedProgram,
    program: ExportedProgram,
    model: nn.Module | None,
    arguments: Arguments,
    options: Options,
    state: Sequence[str],
) -> Prepared:
    """If the examples belong to another case, they are resized to what this one was traced at."""
    premises, traced = premises_of(exported), Traced(program, state)
    signature = describe.signature_of(exported, model, premises)
    examples = _examples(signature, arguments)
    if premises.declared is None or model is None:
        inputs = [node.meta["val"] for node in traced.inputs]
        conditions = [*premises.conditions, *guards.written(exported, signature)]
        ranges = fitted(premises.ranges, inputs, examples)
        premises = replace(premises, ranges=ranges, conditions=conditions, declared=None)
    domain = premises.domain(exported, program)
    if premises.declared is None:
        refuse_unmet(domain, examples)
    elif not domain.has([example.tensor.shape for example in examples]):
        point = {str(symbol): size for symbol, size in hints_of(traced.inputs).items()}
        tensors = premises.resized(examples, domain.shapes_at(point), traced.inputs)
        arguments = arguments.with_tensors(tensors)
        examples = _examples(signature, arguments)
    _refuse_hidden_strides(traced, examples)
    sizes = Sizes(domain, examples)
    return Prepared(
        exported,
        model,
        arguments,
        options,
        signature,
        examples,
        program,
        traced,
        sizes,
        {},
        premises,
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
    if unasked := [each for each in translation.fallbacks if each.reason not in REQUESTED]:
        found.append(
            "These operations run in PyTorch, outside the engine. Pass fallback=False to make "
            f"that an error.\n{listing(unasked)}"
        )
    if any(name.endswith("num_batches_tracked") for name in traced.state.values()):
        found.append(
            "The model is in training mode, so its batch norms use each batch's statistics and "
            "update their own. For inference, call model.eval() first."
        )
    called = set(map(op_of, traced.body))
    if idle := [name for name, ops in options.torch_executed_ops.items() if called.isdisjoint(ops)]:
        found.append(f"torch_executed_ops has {', '.join(idle)}, which the model does not call")
    for chosen in options.torch_executed_modules:
        if not any(is_within(node, chosen) for node in traced.body):
            found.append(f"torch_executed_modules has {chosen}, which the model does not call")
    return found
