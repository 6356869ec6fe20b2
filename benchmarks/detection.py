"""Times a detector with and without its post-processing, and torchvision's ops against their own.

python -m benchmarks.detection [NAME...] --output detection.json
"""

import argparse
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import ops

import cupola
from benchmarks.results import Record, show
from cupola.base.timing import measure_together

SIDE, CLASSES, WIDTHS = 640, 80, (16, 32, 64, 128, 256)
CANDIDATES, MOST_BOXES = 300, 100
"""How many of the 8,400 anchors pass the threshold, and how many boxes a call may give."""


def layer(before: int, after: int, size: int = 3, stride: int = 1) -> Any:
    return ops.Conv2dNormActivation(before, after, size, stride, activation_layer=nn.SiLU)


class Stage(nn.Module):
    """YOLOv8's C2f block."""

    def __init__(self, before: int, width: int, depth: int) -> None:
        super().__init__()
        half = width // 2
        self.first, self.last = layer(before, width, 1), layer((2 + depth) * half, width, 1)
        pairs = (nn.Sequential(layer(half, half), layer(half, half)) for _ in range(depth))
        self.blocks = nn.ModuleList(pairs)

    def forward(self, x: Tensor) -> Any:
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Network(nn.Module):
    """YOLOv8n's backbone, a top-down neck and its heads. Gives each anchor's box and scores."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = layer(3, WIDTHS[0], stride=2)
        self.stages = nn.ModuleList(
            nn.Sequential(layer(before, width, stride=2), Stage(width, width, depth))
            for before, width, depth in zip(WIDTHS, WIDTHS[1:], (1, 2, 2, 1), strict=False)
        )
        self.neck = nn.ModuleList(Stage(3 * width, width, 1) for width in WIDTHS[3:1:-1])
        self.heads = nn.ModuleList(
            nn.Sequential(layer(width, 80), layer(80, 80), nn.Conv2d(80, 4 + CLASSES, 1))
            for width in WIDTHS[:1:-1]
        )

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        maps = [self.stem(image)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        levels = [maps.pop()]
        for stage in self.neck:
            coarse = nn.functional.interpolate(levels[-1], scale_factor=2)
            levels.append(stage(torch.cat([coarse, maps.pop()], 1)))
        boxes, scores = [], []
        for head, level in zip(self.heads, levels, strict=True):
            found, side = head(level)[0].flatten(1).T.float(), level.shape[-1]
            cells = torch.arange(side * side, device=image.device)
            centres = torch.stack([cells % side, cells // side], 1) + 0.5
            reach = 8 * found[:, :4].sigmoid()
            boxes.append(
                torch.cat([centres - reach[:, :2], centres + reach[:, 2:]], 1) * SIDE / side
            )
            scores.append(found[:, 4:].sigmoid())
        return torch.cat(boxes), torch.cat(scores)


def post_process(found: tuple[Tensor, Tensor], threshold: float) -> tuple[Tensor, ...]:
    boxes, scores = found
    best, classes = scores.max(1)
    sure = best > threshold
    boxes, best, classes = boxes[sure], best[sure], classes[sure]
    kept = ops.batched_nms(boxes, best, classes, 0.5)[:MOST_BOXES]
    return boxes[kept], best[kept], classes[kept]


class Function(nn.Module):
    def __init__(self, function: Callable[..., Any], *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def race(calls: dict[str, Callable[..., Any]], inputs: tuple[Tensor, ...]) -> Record:
    timings = measure_together(list(calls.values()), [inputs], "cuda", 0.03)
    return {f"{name}_us": round(x.time_us, 1) for name, x in zip(calls, timings, strict=True)}


def detector(level: int) -> Record:
    network, image = Network().cuda(), torch.rand(1, 3, SIDE, SIDE, device="cuda")
    for _ in range(40):  # Its batch norms learn to keep the signal alive, as trained ones do.
        network(image)
    network, image = network.eval().half(), image.half()
    threshold = float(network(image)[1].amax(1).topk(CANDIDATES).values[-1])
    model = Function(lambda x: post_process(network(x), threshold), network)
    whole, start = (
        cupola.compile(x, (image,), optimization_level=level, fallback=False, verify=False)
        for x in (model, network)
    )
    calls: dict[str, Callable[..., Any]] = {
        "one_engine": whole,
        "then_eager": lambda x: post_process(start(x), threshold),
        "network_alone": start,
        "eager": model,
    }
    return race(calls, (image,)) | {"boxes": len(whole(image)[0])}


def random_boxes(count: int, side: float) -> Tensor:
    corners, sizes = torch.rand(2, count, 2, device="cuda") * side
    return torch.cat([corners * 0.8, corners * 0.8 + sizes * 0.2 + 4], 1)


def against_torchvision(model: nn.Module, inputs: tuple[Tensor, ...], level: int) -> Record:
    fast = cupola.compile(model, inputs, optimization_level=level, fallback=False, verify=False)
    return race({"engine": fast, "torchvision": model}, inputs)


def nms(count: int, classes: int, level: int) -> Record:
    inputs: tuple[Tensor, ...] = random_boxes(count, 800), torch.rand(count, device="cuda")
    if classes > 1:
        inputs += (torch.randint(classes, (count,), device="cuda"),)
    function = ops.batched_nms if classes > 1 else ops.nms
    return against_torchvision(Function(lambda *x: function(*x, 0.5)), inputs, level)


def roi_align(count: int, side: int, samples: int, dtype: torch.dtype, level: int) -> Record:
    features = torch.randn(1, 256, 200, 272, device="cuda", dtype=dtype)
    regions = nn.functional.pad(random_boxes(count, 800), (1, 0)).to(dtype)
    return against_torchvision(ops.RoIAlign(side, 0.25, samples), (features, regions), level)


def deform_conv2d(shape: tuple[int, ...], dtype: torch.dtype, level: int) -> Record:
    batch, channels, *size = shape
    model = ops.DeformConv2d(channels, channels, 3, padding=1).to("cuda", dtype)
    shapes = shape, (batch, 18, *size), (batch, 9, *size)
    inputs = tuple(torch.randn(x, device="cuda", dtype=dtype) * math.sqrt(2) for x in shapes)
    return against_torchvision(model, inputs, level)


CASES: dict[str, Callable[[int], Record]] = {
    "detector": detector,
    **{f"nms_{n}": functools.partial(nms, n, 1) for n in (100, 1000, 5000, 20000)},
    **{f"batched_nms_{n}": functools.partial(nms, n, CLASSES) for n in (1000, 5000)},
    "roi_align_boxes": functools.partial(roi_align, 1000, 7, 2, torch.float32),
    "roi_align_masks": functools.partial(roi_align, 100, 14, -1, torch.float16),
    "roi_align_few": functools.partial(roi_align, 10, 7, 2, torch.float32),
    "deform_conv2d_f32": functools.partial(deform_conv2d, (1, 256, 50, 68), torch.float32),
    "deform_conv2d_f16": functools.partial(deform_conv2d, (4, 64, 128, 128), torch.float16),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--level", type=int, default=3, help="the optimization_level")
    parser.add_argument("--output", type=Path, help="a JSON file to write")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - CASES.keys():
        parser.error(f"there is no {', '.join(unknown)}")
    records = {}
    for name in arguments.names:
        torch.manual_seed(0)
        records[name] = CASES[name](arguments.level)
        print(name, records[name], flush=True)
    show({"device": torch.cuda.get_device_name(), **records}, arguments.output)


if __name__ == "__main__":
    main()
