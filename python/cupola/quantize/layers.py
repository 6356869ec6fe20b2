"""Finds a program's layers, and which of them would gain from fewer bits."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from cupola.base import formula
from cupola.base.torch_private import no_autocast
from cupola.build.build import Prepared
from cupola.capture.origin import module_path, op_name
from cupola.lower.experts import GROUPED_PRODUCTS
from cupola.lower.registry import aten
from cupola.lower.scheme import Form

_PLAIN = (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
_GENERAL = (aten.convolution.default, aten._convolution.default)
_TRANSPOSED = (
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
    aten.conv_transpose3d.input,
)
_FORMS = {
    aten.linear.default: Form(0),
    aten.matmul.default: Form(0, is_transposed=True),
    aten.mm.default: Form(0, is_transposed=True),
    aten.addmm.default: Form(1, is_transposed=True),
    **dict.fromkeys((*_PLAIN, *_GENERAL), Form(0, is_convolution=True)),
    **dict.fromkeys(_TRANSPOSED, Form(0, is_convolution=True, is_transposed=True)),
}
# What may read a convolution's input in eight bits too, so that it is stored in no other way.
_RESIDUALS = ("aten.add", "aten.add_", "aten.cat", "aten.mean")
_NEAREST_RESIZES = ("aten.upsample_nearest2d", "aten.upsample_nearest3d")
_FEWEST_CHANNELS = 16  # A tensor core's instruction takes this many bytes of a row.
_FEWEST_WEIGHTS = 1024
_MOST_TAPS = 9
_MOST_VECTORS = 16  # With so few rows, a product takes as long as reading its weights does.


def form_of(op: object, args: Sequence[Any]) -> Form | None:
    """None unless the op is a product or a convolution."""
    if str(op) in GROUPED_PRODUCTS and (_rank(args[0]), _rank(args[1])) == (2, 3):
        return Form(0, is_transposed=True, has_experts=True)
    return _FORMS[_TRANSPOSED[0]] if op in _GENERAL and args[6] else _FORMS.get(op)


def _rank(x: fx.Node | torch.Tensor) -> int:
    return int((x.meta["val"] if isinstance(x, fx.Node) else x).dim())


@dataclass(frozen=True)
class Siblings:
    """The layers that read one tensor and would gain. They are quantised together, or not at all.

    Attributes:
        name: Of the first one's weights.
        weights: Those of each, upright.
        bound: Why only the weights are worth quantising, if that is so.
        others: All the input's other readers, if they are residuals and pools.
        tables: The embeddings that have the first one's weights.
    """

    name: str
    input: fx.Node
    layers: dict[fx.Node, Form]
    weights: list[torch.Tensor]
    bound: str | None
    others: tuple[fx.Node, ...]
    tables: tuple[fx.Node, ...]

    @property
    def form(self) -> Form:
        return next(iter(self.layers.values()))

    @property
    def axis(self) -> int:
        return self.form.axis(self.weights[0])


def survey(prepared: Prepared, mode: str) -> tuple[list[Siblings], dict[fx.Node, str]]:
    """The layers that would gain, and the reason for each that would not."""
    translation = prepared.translate()
    in_engines = {node for part, _ in translation.engines for node in part.nodes}
    in_pytorch = {(each.op, each.module) for each in translation.fallbacks}
    constants = _Constants(prepared, in_engines)
    families: dict[tuple[fx.Node, int], dict[fx.Node, Form]] = defaultdict(dict)
    weights: dict[fx.Node, torch.Tensor] = {}
    idle: dict[fx.Node, str] = {}
    tables: dict[str, list[fx.Node]] = defaultdict(list)
    for node in prepared.traced.body:
        if node.target is aten.embedding.default and node in in_engines:
            if (table := node.all_input_nodes[0]) in constants:
                tables[constants.name_of(table)].append(node)
            continue
        if (form := form_of(node.target, node.args)) is None:
            continue
        x, w = _operands(node, form)
        if x in constants or w not in constants or not _is_layer(form, w.meta["val"]):
            continue
        if node not in in_engines:
            if (op_name(node), module_path(node)) in in_pytorch:  # Or else nothing needs it.
                idle[node] = "it runs in PyTorch"
            continue
        is_in_block = mode == "int8" and _continues_block(form, x, w, weights, constants)
        if not is_in_block and (reason := _why_not(form, x, w, constants)):
            idle[node] = reason
        elif mode in ("int8", "fp8") and _follows_doubling(prepared, form, node):
            idle[node] = "it follows a doubling, so it has less arithmetic in floats"
        else:
            weights[node] = form.upright(constants.value_of(w))
            families[x, form.axis(weights[node])][node] = form

    found = []
    for (x, _), layers in families.items():
        first, form = next(iter(layers.items()))
        source = constants.name_of(_operands(first, form)[1])
        name = f"{source}:{weights[first].shape[1]}"
        tied = () if form.is_transposed else tuple(tables.pop(source, ()))
        own = [weights[node] for node in layers]
        others = _other_readers(x, layers, in_engines) if form.is_convolution else ()
        found.append(Siblings(name, x, layers, own, _bound(prepared, form, x, own), others, tied))
    return found, idle


def came_quantized(prepared: Prepared) -> bool:
    """Whether any weight is narrow, or any op quantises."""
    traced = prepared.traced
    return any(map(_quantizes, traced.weights)) or any(map(_is_quantizer, traced.body))


def _quantizes(node: fx.Node) -> bool:
    dtype = getattr(node.meta.get("val"), "dtype", torch.bool)
    return (dtype.itemsize == 1 and dtype != torch.bool) or _is_quantizer(node)


def _is_quantizer(node: fx.Node) -> bool:
    return node.op == "call_function" and "quantize" in op_name(node)


def _operands(node: fx.Node, form: Form) -> tuple[Any, Any]:
    return node.args[form.input], node.args[form.input + 1]


def _is_layer(form: Form, weights: torch.Tensor) -> bool:
    has_rank = form.is_convolution or form.has_experts or weights.dim() == 2
    return weights.is_floating_point() and has_rank


def _continues_block(
    form: Form, x: fx.Node, w: fx.Node, layers: Container[fx.Node], constants: "_Constants"
) -> bool:
    """Whether it is a depthwise layer after one of `layers`, which one INT8 kernel could join."""
    channels, depth, *taps = w.meta["val"].shape
    is_depthwise = form.is_convolution and not form.is_transposed and depth == 1
    if not is_depthwise or x.meta["val"].shape[form.axis(w.meta["val"])] != channels:
        return False
    if channels % 8 or len(taps) > 2 or max(taps) > _MOST_TAPS or constants.is_quantized(w):
        return False
    while x.target not in _FORMS:  # Through a norm and an activation.
        sources = [each for each in x.all_input_nodes if each not in constants]
        if len(sources) != 1:
            return False
        (x,) = sources
    return x in layers and _FORMS[x.target].is_convolution


def _why_not(form: Form, x: fx.Node, w: fx.Node, constants: "_Constants") -> str | None:
    weights = form.upright(w.meta["val"])
    outputs, channels = weights.shape[:2]
    if constants.is_quantized(w):
        return "its weights came quantised"
    if weights.dtype == torch.float64:
        return "it is in float64"
    if form.is_convolution and form.is_transposed:
        return "a transposed convolution gains nothing"
    if channels == 1 and x.meta["val"].shape[form.axis(weights)] != 1:
        return "a depthwise layer gains nothing"
    if min(outputs, channels) < _FEWEST_CHANNELS or weights.numel() < _FEWEST_WEIGHTS:
        return "it has too few channels to gain"
    return None


def _follows_doubling(prepared: Prepared, form: Form, layer: fx.Node) -> bool:
    """Whether the engine sums the taps that read one repeated pixel, as it can only in floats."""
    x, w = _operands(layer, form)
    if not form.is_convolution or op_name(x) not in _NEAREST_RESIZES:
        return False
    _, channels, *taps = w.meta["val"].shape
    if set(taps) != {3} or x.meta["val"].shape[1] != channels:
        return False
    small, large, result = (
        _usual(prepared, y.meta["val"].shape[2:]) for y in (x.all_input_nodes[0], x, layer)
    )
    return small is not None and [2 * side for side in small] == large == result


def _usual(prepared: Prepared, shape: Sequence[Any]) -> list[int] | None:
    """None if a size depends on data."""
    sizes = prepared.sizes
    if not all(map(sizes.knows, shape)):
        return None
    return [formula.evaluate(sizes.formula_of(size), sizes.usual) for size in shape]


def _bound(prepared: Prepared, form: Form, x: fx.Node, weights: list[torch.Tensor]) -> str | None:
    if form.is_convolution:
        return None
    if form.has_experts:
        return "it has experts, so only its weights gain"
    rows = _usual(prepared, x.meta["val"].shape[:-1])
    if rows is not None and math.prod(rows) <= _MOST_VECTORS:
        return "it has few rows, so only its weights gain"
    if weights[0].shape[1] % _FEWEST_CHANNELS:
        return f"its depth is no multiple of {_FEWEST_CHANNELS}, so only its weights gain"
    return None


def _other_readers(
    x: fx.Node, layers: dict[fx.Node, Form], in_engines: Container[fx.Node]
) -> tuple[fx.Node, ...]:
    def is_residual(node: fx.Node) -> bool:
        name = op_name(node)
        return node in in_engines and (name in _RESIDUALS or "_pool" in name)

    others = [y for y in x.users if y not in layers and op_name(y) != "aten.sym_size"]
    return tuple(others) if x.op != "placeholder" and all(map(is_residual, others)) else ()


class _Constants:
    """The values that an engine computes from weights alone."""

    def __init__(self, prepared: Prepared, in_engines: Container[fx.Node]) -> None:
        self._traced = traced = prepared.traced
        self._nodes = set(traced.weights)
        for node in traced.body:
            operands = node.all_input_nodes
            if node in in_engines and operands and self._nodes.issuperset(operands):
                self._nodes.add(node)

    def __contains__(self, node: object) -> bool:
        return node in self._nodes

    def value_of(self, node: fx.Node) -> Any:
        if node in self._traced.weights:
            return self._traced.tensors[self._traced.weights[node]]
        op: Any = node.target
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.value_of)
        with torch.no_grad(), no_autocast():
            return op(*args, **kwargs)

    def name_of(self, node: fx.Node) -> str:
        """The same in each program that is made from a model, and for no other value."""
        if node in self._traced.weights:
            return self._traced.weights[node]
        args = fx.node.map_arg((*node.args, *node.kwargs.values()), self.name_of)
        return f"{op_name(node)}({', '.join(map(str, args))})"

    def is_quantized(self, node: fx.Node) -> bool:
        return _quantizes(node) or any(map(self.is_quantized, node.all_input_nodes))
