"""Builds a model's programs as `quantize`, `calibration` and `max_error` say."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor, fx

from cupola.base.text import format_count
from cupola.build.build import Built, Prepared
from cupola.capture.origin import module_path, source_line
from cupola.errors import InputError
from cupola.lower.scheme import Choice
from cupola.options import Quantize
from cupola.quantize import scales
from cupola.quantize.calls import Call, Inputs, filled, fitted, hold_out, takes
from cupola.quantize.layers import Siblings, came_quantized, survey
from cupola.quantize.observe import Observed, observe_program, signs
from cupola.quantize.search import build_within
from cupola.report.data import LayerFormat, Quantization

_UNCALIBRATED, _SENSITIVE = "a convolution needs calibration", "kept for max_error"


@dataclass
class Agreed:
    """What programs that share weights must all do with them, by the name of the weights."""

    kept: set[Hashable] = field(default_factory=set)
    smoothings: dict[Hashable, Tensor | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Quantizer:
    """If the layers were `observed` already, all the `calls` are to measure on."""

    option: Quantize
    calls: Sequence[Call] = ()
    observed: Observed | None = None
    agreed: Agreed | None = None
    has_real_examples: bool = True
    warns: bool = True


class Calibrated:
    """A model's cases, once they have been run on the calls."""

    def __init__(self, quantizer: Quantizer, cases: Sequence[Prepared]) -> None:
        self._option, self._agreed = quantizer.option, quantizer.agreed or Agreed()
        self._has_real_examples, self._warns = quantizer.has_real_examples, quantizer.warns
        self._surveys = {id(case): survey(case, self._option.mode) for case in cases}
        self._observed = dict(quantizer.observed or {})
        self._has_data = bool(quantizer.calls) or quantizer.observed is not None
        calls = fitted(quantizer.calls, cases)
        seen, held = hold_out(calls) if quantizer.observed is None else ([], calls)
        self._held = list(filled(held, cases))
        self._is_held_out = len(calls) > 1 or not seen
        for inputs in filled(seen, cases):
            case = next(case for case in cases if takes(case, inputs.tensors))
            observe_program(case, self._surveys[id(case)][0], inputs, self._observed)

    def build(self, case: Prepared) -> Built:
        """With the most sensitive layers in floats, so that `max_error` holds."""
        option = self._option
        if option.defers and came_quantized(case):
            return case.build()
        families, idle = self._surveys[id(case)]
        reasons, choices, keys = dict(idle), [], {}
        for siblings in families:
            key = keys[siblings.name] = siblings.name, signs(siblings.weights[0])
            chosen = _SENSITIVE if key in self._agreed.kept else self._choose(siblings, key)
            if isinstance(chosen, str):
                reasons |= dict.fromkeys(siblings.layers, chosen)
            else:
                choices.append(chosen)
                reasons |= dict.fromkeys(siblings.layers, _SENSITIVE)  # Unless it is built so.
        if not case.options.is_piece:
            _refuse_uncalibrated(option.mode, families, reasons)

        calls, words = self._to_measure_on(case)
        built, error, simulated = build_within(case, choices, calls, option.max_error)
        taken = {node: x for x in built.prepared.scheme.choices for node in x.layers}
        self._agreed.kept |= {keys[x.name] for x in choices if taken.keys().isdisjoint(x.layers)}
        for siblings in families:
            reasons |= {x: _described(taken[x], siblings) for x in siblings.layers if x in taken}

        layers = [_format_of(x, taken.get(x), reasons[x]) for x in case.traced.body if x in reasons]
        is_fixed = any(choice.scale is not None for choice in taken.values())
        found = Quantization(
            option.mode, option.max_error, _known(error), _known(simulated), words, layers, is_fixed
        )
        notices = _notices(found)
        built.module.report = replace(built.module.report, quantization=found, notices=notices)
        # One of Dynamo's graphs may well have no layer.
        warns = self._warns and (layers or not case.options.live)
        return replace(built, warnings=[*built.warnings, *notices]) if warns else built

    def _choose(self, siblings: Siblings, key: Hashable) -> Choice | str:
        """Or else the reason to leave them as they are."""
        takes_activations = self._option.takes_activations and siblings.bound is None
        choice = scales.plain(siblings, self._option.format, takes_activations)
        if not self._option.takes_activations:  # Then memory is the aim.
            choice = replace(choice, tables=siblings.tables)
        seen = self._observed.get(siblings.name) or self._observed.get(signs(siblings.weights[0]))
        if seen is None or not seen.is_usable():
            if not (takes_activations and siblings.form.is_convolution):
                return replace(choice, smoothing=self._agreed.smoothings.setdefault(key, None))
            return "calibration gave its input no range" if self._has_data else _UNCALIBRATED
        known = self._agreed.smoothings
        choice = scales.calibrated(choice, siblings, seen, [known[key]] if key in known else None)
        known[key] = choice.smoothing
        return choice

    def _to_measure_on(self, case: Prepared) -> tuple[list[Inputs], str]:
        held = [inputs for inputs in self._held if takes(case, inputs.tensors)]
        if not held:
            is_real = self._has_real_examples and not any(x.spec for x in case.examples)
            examples = Inputs(None, [example.tensor for example in case.examples])
            return [examples], "the examples" if is_real else "made-up inputs"
        if not self._is_held_out:
            return held, "the call that it was calibrated on"
        return held, format_count(len(held), "held-out call")


def _refuse_uncalibrated(
    mode: str, families: Sequence[Siblings], reasons: dict[fx.Node, str]
) -> None:
    """If most of the layers that would gain are convolutions."""
    layers = [node for siblings in families for node in siblings.layers]
    if 2 * sum(reasons[node] == _UNCALIBRATED for node in layers) > len(layers):
        raise InputError(
            f"quantize='{mode}' needs calibration for this model's convolutions. Pass some real "
            f"calls, as in calibration=loader, or use quantize='{mode}-weights'"
        )


def _known(error: float) -> float | None:
    return error if math.isfinite(error) else None


def _described(choice: Choice, siblings: Siblings) -> str:
    if choice.activations:
        how = "a scale for each row" if choice.scale is None else "a fixed scale"
    elif choice.group:
        how = f"groups of {choice.group}"
    else:
        how = siblings.bound or "a scale for each channel"
    return how if choice.smoothing is None else f"{how}; outliers moved into the weights"


def _format_of(layer: fx.Node, choice: Choice | None, reason: str) -> LayerFormat:
    weights, activations = (choice.weights, choice.activations) if choice else (None, None)
    return LayerFormat(module_path(layer), source_line(layer), weights, activations, reason)


def _notices(found: Quantization) -> list[str]:
    reasons = [layer.reason for layer in found.layers]
    if count := reasons.count(_UNCALIBRATED):
        return [f"Without calibration, {format_count(count, 'convolution')} stayed in floats."]
    if any(layer.weights for layer in found.layers):
        return []
    if _SENSITIVE in reasons:
        return [f"No layer is quantised, as any would pass max_error={found.max_error:g}."]
    return [f"No layer is quantised: {'; '.join(dict.fromkeys(reasons)) or 'the model has none'}."]
