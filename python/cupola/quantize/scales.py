"""Chooses how to quantise some layers: the formats, the input's scale and the smoothing.

Each candidate is rated by the noise that it puts into the layers' results, with the channels taken
for independent. Smoothing divides the input's large channels and multiplies their weights, which
trades the noise of one for that of the other. What the weights' errors make of the input's mean is
the same in every row, so no later sum averages it out, but a bias can cancel it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cupola.lower.scheme import Choice
from cupola.quantize.layers import Siblings
from cupola.quantize.observe import Statistics
from cupola.verify.simulation import GREATEST, rounded_input, rounded_weights

_GROUPS = (128, 64, 32)
_STRENGTHS = (0.35, 0.6, 0.85)  # The powers of each channel's size that smoothing may divide by.
_ORDINARY = 1.5  # A channel up to this many times the median one is no outlier.
# Only an image is clipped. A transformer's rare large values are those that it most depends on.
_CLIPS = (1, 0.75, 0.55, 0.4, 0.3)
_CLIPPING_COST = 8  # Its errors all have one sign, and fall on the features that are present.
_FP8_HEADROOM = 2  # It costs a float nothing.
# Smoothing and a scale for each row take time, so each must cut the noise to this share.
_SMOOTHING_GAIN, _ROWS_GAIN = 0.8, 0.6
_LITTLE_NOISE = 0.015
_LEAST_OFFSET = 0.1  # The share of an input's power that its mean must have, to be corrected for.
_SAMPLED_ROWS = 64  # Of each layer's weights.


def plain(siblings: Siblings, format: str, takes_activations: bool) -> Choice:
    """With nothing known of the input."""
    group = 0
    if format == "int4":
        depth = siblings.weights[0].shape[1]
        sizes = () if siblings.form.is_convolution else _GROUPS
        group = next((size for size in sizes if depth % size == 0), 0)
    weights = "int8" if format == "int4" and not group else format
    activations = format if takes_activations else None
    return Choice(
        siblings.name, siblings.input, siblings.axis, siblings.layers, weights, group, activations
    )


def calibrated(
    start: Choice,
    siblings: Siblings,
    statistics: Statistics,
    smoothings: Sequence[Tensor | None] | None = None,
) -> Choice:
    """Improves on the `plain` choice. `smoothings` are the only ones to try, if given."""
    noise = _Noise(siblings, statistics)
    if smoothings is None:
        smoothings = [None, *_smoothings(start, noise)]
    smoothed = [replace(start, smoothing=each) for each in smoothings]
    choice = _with_scale(smoothed, siblings, statistics, noise)

    mean = statistics.sample.float().mean(0)
    is_offset = bool(mean.square().sum() > _LEAST_OFFSET * noise.power.sum())
    if not is_offset or noise.is_grouped or siblings.form.has_experts:
        return choice
    return replace(choice, mean=mean if choice.smoothing is None else mean / choice.smoothing)


def _with_scale(
    smoothed: Sequence[Choice], siblings: Siblings, statistics: Statistics, noise: "_Noise"
) -> Choice:
    start = smoothed[0]
    if start.activations is None:
        return _least_smoothed([noise.rated([each]) for each in smoothed])

    is_image = siblings.form.is_convolution
    is_unsigned = start.activations == "int8" and is_image and bool(statistics.low.min() >= 0)
    format = "uint8" if is_unsigned else start.activations
    headroom = min(1 + 8 / math.sqrt(statistics.rows), 1.5)  # Few rows say little of the peak.
    shares = (_FP8_HEADROOM,) if format == "fp8" else _CLIPS if is_image else (headroom,)

    def with_scales(choice: Choice) -> Iterator[Choice]:
        peaks = noise.peaks if choice.smoothing is None else noise.peaks / choice.smoothing
        for share in shares:
            scale = peaks.max() * (share / GREATEST[format])
            yield replace(choice, activations=format, scale=scale, others=siblings.others)

    fixed = _least_smoothed([noise.rated(list(with_scales(each))) for each in smoothed])
    if is_image or fixed.noise <= _LITTLE_NOISE:
        return fixed
    by_row = _least_smoothed([noise.rated([each]) for each in smoothed])
    return by_row if by_row.noise < _ROWS_GAIN * fixed.noise else fixed


def _smoothings(choice: Choice, noise: "_Noise") -> list[Tensor]:
    """Four bits go by a channel's usual size, as its weights' errors do. Floats need none."""
    if noise.is_grouped or not (choice.activations == "int8" or choice.weights == "int4"):
        return []
    sizes = noise.peaks if choice.activations else noise.power.sqrt()
    # A channel that was quiet in calibration may not stay so.
    ratios = (sizes / (_ORDINARY * sizes.median()).maximum(sizes.max() / 1024)).clamp(min=1)
    return [ratios**strength for strength in _STRENGTHS]


def _least_smoothed(choices: Sequence[Choice]) -> Choice:
    best = min(choices, key=lambda choice: choice.noise)
    return best if best.noise < _SMOOTHING_GAIN * choices[0].noise else choices[0]


class _Noise:
    def __init__(self, siblings: Siblings, statistics: Statistics) -> None:
        self.peaks = statistics.high.maximum(-statistics.low)
        self._x, self._rows = statistics.sample.float(), statistics.rows
        self.power = self._x.square().mean(0) + self.peaks.square() / self._rows
        self.is_grouped = any(w.shape[1] != len(self.peaks) for w in siblings.weights)
        # Each row has a scale of its own, and often a batch norm, so all count alike.
        rows = (w[:: max(len(w) // _SAMPLED_ROWS, 1)].float() for w in siblings.weights)
        self._weights = [torch.nn.functional.normalize(w.flatten(1)).view(w.shape) for w in rows]
        gains = self._by_channel(self._weights)
        self._gains = gains + gains.mean() if siblings.others else gains

    def rated(self, choices: Sequence[Choice]) -> Choice:
        """The best of some that differ only in their scales, with its `noise`."""
        first = choices[0]
        smoothing = torch.ones_like(self.peaks) if first.smoothing is None else first.smoothing
        errors = []
        for w in self._weights:
            rounded = rounded_weights(w, first.weights, first.group, first.smoothing)
            if first.smoothing is not None:
                rounded = (rounded.movedim(1, -1) / smoothing).movedim(-1, 1)
            errors.append(rounded - w)
        of_weights = (self._by_channel(errors) * self.power).sum()
        of_inputs = torch.stack([self._of_input(each, smoothing) for each in choices])
        shares = ((of_weights + of_inputs) / (self._gains * self.power).sum()).nan_to_num(0)
        share, index = min(zip(shares.tolist(), range(len(choices)), strict=True))
        return replace(choices[index], noise=math.sqrt(share))

    def _of_input(self, choice: Choice, smoothing: Tensor) -> Tensor:
        x, format = self._x, choice.activations
        errors = rounded_input(x, -1, format, choice.scale, choice.smoothing) * smoothing - x
        squares = errors.square().mean(0)
        if format and choice.scale is not None:
            limits = choice.scale * GREATEST[format] * smoothing
            # The sample seldom has the peaks.
            clipped = (x.abs() - limits).clamp(min=0).square().mean(0)
            clipped += (self.peaks - limits).clamp(min=0).square() / self._rows
            squares += _CLIPPING_COST * clipped
        return (self._gains * squares).sum()

    def _by_channel(self, weights: Sequence[Tensor]) -> Tensor:
        """Their squares, summed for each of the input's channels. Groups are taken to be alike."""
        sums = (w.square().sum([0, *range(2, w.dim())]) for w in weights)
        return torch.stack([x.repeat(len(self.peaks) // len(x)) for x in sums]).sum(0)
