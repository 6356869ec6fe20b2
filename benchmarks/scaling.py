"""Measures what a range of shapes costs, what depth costs to compile, and large tensors' bandwidth.

python -m benchmarks.scaling shapes --output shapes.json
python -m benchmarks.scaling depth --output depth.json
python -m benchmarks.scaling bandwidth --output bandwidth.json
"""

import argparse
import copy
import json
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn

import cupola
from benchmarks.case import distance
from benchmarks.peers import Call, capture
from benchmarks.results import Record
from benchmarks.workloads import WORKLOADS
from cupola.timing import measure_together

LEAST, USUAL, MOST = (1, 8), (1, 128), (32, 512)
CORNERS = [(batch, length) for batch in (LEAST[0], MOST[0]) for length in (LEAST[1], MOST[1])]
DEPTHS = (12, 120)


@torch.no_grad()
def shapes(device: torch.device) -> Record:
    """BERT-base for a range: against its static engine, and at the corners against eager."""
    on_gpu = device.type == "cuda"
    model = WORKLOADS["bert_base"].model().to(device, torch.float16 if on_gpu else torch.float32)
    exact = copy.deepcopy(model).double()

    def draw(shape: tuple[int, int]) -> torch.Tensor:
        return torch.randint(30522, shape, device=device)

    ids = cupola.Input(min_shape=LEAST, opt_shape=USUAL, max_shape=MOST, dtype=torch.int64)
    ranged = cupola.compile(model, [ids], verify=False)

    def compare(shape: tuple[int, int], peer: Call) -> Record:
        inputs = draw(shape)
        ours, theirs = measure_together([ranged, peer], [(inputs,)], device, 0.05, 3)
        truth = exact(inputs[-2:])
        return {
            "time_us": ours.time_us,
            "peer_time_us": theirs.time_us,
            "ratio": ours.time_us / theirs.time_us,
            "error": distance(ranged(inputs)[-2:], truth),
            "peer_error": distance(peer(inputs)[-2:], truth),
        }

    return {
        "against_static": compare(USUAL, cupola.compile(model, [draw(USUAL)], verify=False)),
        "against_eager": {
            "{}x{}".format(*shape): compare(
                shape, capture(model, (draw(shape),)) if on_gpu else model
            )
            for shape in CORNERS
        },
    }


def compile_layers(layers: int, device: torch.device) -> Record:
    """Runs in a process of its own. One layer goes first, to pay for imports and for tuning."""

    def timed(count: int) -> float:
        model = nn.Sequential(
            *(nn.TransformerEncoderLayer(64, 2, 256, batch_first=True) for _ in range(count))
        )
        inputs = [torch.randn(2, 32, 64, device=device)]
        start = time.perf_counter()
        cupola.compile(model.eval().to(device), inputs, verify=False)
        return time.perf_counter() - start

    def peak_bytes() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    timed(1)
    before = peak_bytes()
    return {"seconds": timed(layers), "added_peak_bytes": peak_bytes() - before}


def depth(device: torch.device) -> Record:
    """A narrow transformer, so that the graph counts and not its weights."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        return {str(n): pool.submit(compile_layers, n, device).result() for n in DEPTHS}


@torch.no_grad()
def bandwidth(device: torch.device) -> Record:
    """Bytes read and written in a given time, as a share of those of PyTorch's plain copy."""
    cases: dict[str, Call] = {
        "pointwise": torch.relu,
        "transpose": lambda x: x.mT,
        "softmax": lambda x: x.softmax(-1),
        "sum of all": torch.sum,
        "sum of columns": lambda x: x.view(-1, 256).sum(0),
        "cumsum": lambda x: x.cumsum(-1),
    }
    x = torch.randn(8192, 8192, device=device, dtype=torch.float16)
    engines = [cupola.compile(Applied(case), [x], verify=False) for case in cases.values()]
    plain, *timings = measure_together([torch.clone, *engines], [(x,)], device, 0.02, 3)
    return {
        name: (x.nbytes + engine(x).nbytes) / timing.time_us / (2 * x.nbytes / plain.time_us)
        for name, engine, timing in zip(cases, engines, timings, strict=True)
    }


class Applied(nn.Module):
    def __init__(self, function: Call) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


def main() -> None:
    measurements = {"shapes": shapes, "depth": depth, "bandwidth": bandwidth}
    parser = argparse.ArgumentParser(description="How Cupola scales with shapes, depth and size.")
    parser.add_argument("measurement", choices=measurements)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default)
    parser.add_argument("--output", type=Path, help="a JSON file to write")
    arguments = parser.parse_args()

    device = arguments.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    text = json.dumps({"device": name, **measurements[arguments.measurement](device)}, indent=2)
    print(text)
    if arguments.output:
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
        arguments.output.write_text(text + "\n")


if __name__ == "__main__":
    main()
