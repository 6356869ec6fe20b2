"""Measures what a server needs: many calls, many loads, the C++ host time, and a refit."""

import argparse
import gc
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import cupola

EXAMPLE = Path(__file__).parents[1] / "examples" / "cpp"
THREADS = 8
ROUND = 250  # Calls that a thread has in flight before it compares their results.

Figures = dict[str, Any]


def library_path() -> str:
    """Lets a C++ program find NVIDIA's wheels even if Cupola is not installed beside them."""
    folders = [str(lib) for root in sys.path for lib in Path(root).glob("nvidia/*/lib")]
    return os.pathsep.join(filter(None, [*folders, os.environ.get("LD_LIBRARY_PATH")]))


def memory_mib(device: str) -> dict[str, float]:
    """What this process has resident, and what is in use on the whole GPU."""
    gc.collect()
    free = total = 0
    if device == "cuda":
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {"host": pages * os.sysconf("SC_PAGE_SIZE") / 2**20, "gpu": (total - free) / 2**20}


def growth_over(work: Callable[[], object], device: str) -> Figures:
    before, start = memory_mib(device), time.perf_counter()
    work()
    seconds, after = time.perf_counter() - start, memory_mib(device)
    growth = {f"{kind}_growth_mib": round(after[kind] - before[kind], 2) for kind in before}
    return {"seconds": round(seconds, 2)} | growth


def many_calls(module: nn.Module, example: Tensor, calls: int, seconds: float) -> Figures:
    """Each thread has a stream and inputs of its own. It stops early if time runs out."""
    device = example.device.type
    streams = [torch.cuda.Stream() if device == "cuda" else None for _ in range(THREADS)]  # type: ignore[no-untyped-call]
    inputs = [[torch.randn_like(example) for _ in range(ROUND)] for _ in streams]
    serial = [torch.stack([module(x) for x in own]).view(torch.uint8) for own in inputs]
    memory_mib(device)
    made, wrong = [0] * THREADS, [0] * THREADS

    def work(thread: int, until: int, deadline: float) -> None:
        with torch.cuda.stream(streams[thread]):
            while made[thread] < until and time.perf_counter() < deadline:
                results = torch.stack([module(x) for x in inputs[thread]]).view(torch.uint8)
                wrong[thread] += int((results != serial[thread]).flatten(1).any(1).sum())
                made[thread] += ROUND

    with ThreadPoolExecutor(THREADS) as pool:

        def run(until: int) -> None:
            deadline = time.perf_counter() + seconds
            list(pool.map(lambda thread: work(thread, until, deadline), range(THREADS)))

        run(3 * ROUND)
        figures = growth_over(lambda: run(3 * ROUND + calls // THREADS), device)
    return {"calls": sum(made) - 3 * ROUND * THREADS, "not_bit_equal": sum(wrong)} | figures


def many_loads(path: Path, example: Tensor, rounds: int) -> Figures:
    def load(times: int) -> None:
        for _ in range(times):
            module = cupola.load(path)
            for _ in range(3):  # The second call records a graph.
                module(example)
            del module

    load(10)
    return {"rounds": rounds} | growth_over(lambda: load(rounds), example.device.type)


def build_example(folder: Path) -> Path:
    prefix = f"-DCMAKE_PREFIX_PATH={cupola.cmake_prefix_path}"
    configure = ["-S", str(EXAMPLE), "-B", str(folder), prefix, "-DCMAKE_BUILD_TYPE=Release"]
    for arguments in (configure, ["--build", str(folder)]):
        subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)
    return folder / "time_engine"


def from_cpp(program: Path, path: Path) -> Figures:
    environment = os.environ | {"LD_LIBRARY_PATH": library_path()}
    output = subprocess.check_output([program, path], text=True, env=environment)
    total, host = map(float, re.findall(r"([\d.]+) us", output))
    return {"time_us": total, "host_us": host}


def build_resnet(folder: Path, target: str) -> Path:
    """Saves an engine, and another model's weights. It needs no GPU, so it runs beside the rest."""
    from timm.models import create_model

    dtype = torch.float32 if target == "cpu" else torch.float16
    first, second = (create_model("resnet50", zero_init_last=False).eval() for _ in range(2))
    image = torch.randn(1, 3, 224, 224)
    compiled = cupola.compile(
        first.to(dtype), (image.to(dtype),), target=target, optimization_level=0, verify=False
    )
    cupola.save(compiled, folder / "resnet50.cupola")
    with torch.no_grad():
        logits = second(image)
    torch.save((second.to(dtype).state_dict(), image.to(dtype), logits), folder / "second.pt")
    return folder


def refit(folder: Path, device: str) -> Figures:
    state, image, logits = torch.load(folder / "second.pt", map_location=device)
    module = cupola.load(folder / "resnet50.cupola")
    module(image)
    start = time.perf_counter()
    module.refit(state)
    seconds = time.perf_counter() - start
    error = (module(image) - logits).norm() / logits.norm()
    return {"seconds": round(seconds, 3), "error_from_float32": float(error)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="a file for the figures, as JSON")
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float, default=60, help="the most for those calls")
    arguments = parser.parse_args()
    device, target, dtype = "cpu", "cpu", torch.float32
    if torch.cuda.is_available():
        device, dtype = "cuda", torch.float16
        target = "sm_{}{}".format(*torch.cuda.get_device_capability())
    figures: Figures = {"device": torch.cuda.get_device_name() if device == "cuda" else "cpu"}

    def record(name: str, result: Figures) -> None:
        figures[name] = result
        print(name, result, flush=True)
        if arguments.output:
            arguments.output.write_text(json.dumps(figures, indent=1) + "\n")

    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as helpers,
    ):
        folder = Path(name)
        resnet = helpers.submit(build_resnet, folder, target)
        program = helpers.submit(build_example, folder / "example")
        layers = [nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64), nn.LayerNorm(64)]
        model, x = nn.Sequential(*layers).to(device, dtype), torch.randn(16, 64).to(device, dtype)
        module = cupola.compile(model, (x,), optimization_level=0, verify=False)
        cupola.save(module, folder / "small.cupola")

        record("calls", many_calls(module, x, arguments.calls, arguments.seconds))
        record("loads", many_loads(folder / "small.cupola", x, 100))
        record("resnet50_refit", refit(resnet.result(), device))
        record("cpp_small", from_cpp(program.result(), folder / "small.cupola"))
        record("cpp_resnet50", from_cpp(program.result(), folder / "resnet50.cupola"))


if __name__ == "__main__":
    main()
