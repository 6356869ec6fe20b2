"""Measures `generate()` on Llama 1B with random weights: its step, its rate and its memory.

python -m benchmarks.generation --output benchmarks/results/generation.json

Most of its time goes on compiling, which `--save FILE` does apart, for a later `--load FILE`.
"""

import argparse
import gc
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from torch import Tensor

import cupola
from benchmarks.checks import MIB
from benchmarks.large_models import LLAMA_1B
from benchmarks.results import Record, show
from benchmarks.soak import memory_mib
from cupola.base.timing import measure

POSITION, SMALL, LARGE = 256, 512, 32768
NEW_TOKENS = 256
# Each is a prompt's length and the arguments. The first two reach POSITION halfway.
REQUESTS: dict[str, tuple[int, Record]] = {
    "greedy": (128, {"do_sample": False}),
    "sampled": (128, {"do_sample": True, "temperature": 0.8, "top_k": 50, "top_p": 0.9}),
}
GROWING_PROMPT = 1000  # Its cache doubles on the way.
_MODELS: Any = transformers.AutoModelForCausalLM


class Step:
    """The engine's step for one token, on a cache of random numbers."""

    def __init__(self, fast: Any, capacity: int) -> None:
        self._engine, device = fast._forward.modules["step"], fast.device
        self.cache = [x.normal_() for x in fast._forward.layout.empty_cache(1, capacity, device)]
        self._token = torch.ones(1, 1, dtype=torch.int64, device=device)
        self._mask = torch.ones(1, capacity, dtype=torch.bool, device=device)

    def microseconds(self, position: int) -> float:
        """Each call moves on by a token, so every sixteenth goes back."""
        arguments = self._arguments(position)

        def run() -> None:
            arguments[3].fill_(position - 8)
            for _ in range(16):
                self._engine(*arguments)

        return measure(run, [()], self._token.device, rounds=3).time_us / 16

    def attention_microseconds(self, position: int) -> float:
        kernels = self._engine.profile(*self._arguments(position)).kernels
        return float(sum(x.time_us for x in kernels if "attention" in x.tactic))

    def _arguments(self, position: int) -> list[Any]:
        length = torch.tensor(position, device=self._token.device)
        return [self._token, self._mask, self._token * position, length, self.cache]


def token_microseconds(fast: Any, length: int, options: Record) -> float:
    """All of a request counts, with its prompt."""
    prompt = torch.randint(1000, (1, length), device=fast.device)
    given = options | {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    prompt[0, 0].item()  # Waits for what is queued.
    start = time.perf_counter()
    fast.generate(prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, **given)
    return (time.perf_counter() - start) * 1e6 / NEW_TOKENS


def copy_bandwidth(source: Tensor) -> float:
    """The bytes that a plain copy reads and writes in a microsecond."""
    timing = measure(torch.empty_like(source).copy_, [(source,)], source.device, rounds=3)
    return 2 * source.nbytes / timing.time_us


def speeds(fast: Any) -> Record:
    bare = Step(fast, SMALL).microseconds(POSITION)
    rates = {}
    for name, request in REQUESTS.items():
        token_microseconds(fast, *request)
        rates[name] = median(token_microseconds(fast, *request) for _ in range(3))
    # This one meets its second capacity for the first time, and so records a graph.
    rates["growing"] = token_microseconds(fast, GROWING_PROMPT, REQUESTS["greedy"][1])

    step = Step(fast, LARGE)
    # The profile's calls move on too, so they start short of the end.
    attention = step.attention_microseconds(filled := LARGE - 256)
    read = sum(x.nbytes for x in step.cache) * filled / LARGE
    return {
        "step_us": {str(SMALL): bare, str(LARGE): step.microseconds(POSITION)},
        "attention_us": attention,
        "attention_share": read / attention / copy_bandwidth(torch.cat(step.cache)),
        "token_us": rates,
        "rate": {name: bare / each for name, each in rates.items()},
    }


class Gauge:
    """A streamer that reads the GPU's memory, by the driver's count, as a request ends."""

    mebibytes = 0.0

    def put(self, tokens: Tensor) -> None:
        pass

    def end(self) -> None:
        self.mebibytes = memory_mib("cuda")["gpu"]


def memory(fast: Any, idle: float) -> Record:
    """In MiB, beyond what the `idle` process takes."""
    (length, options), gauge, layout = REQUESTS["sampled"], Gauge(), fast._forward.layout
    with torch.device("meta"):
        model = _MODELS.from_config(fast.config, dtype=fast.dtype)
    weights = sum(x.nbytes for x in model.parameters()) / MIB
    gc.collect()
    torch.cuda.empty_cache()
    token_microseconds(fast, length, options | {"streamer": gauge})
    places = layout.capacity_for(length + NEW_TOKENS)
    cache = sum(x.nbytes for x in layout.empty_cache(1, places, torch.device("meta"))) / MIB
    used = gauge.mebibytes - idle
    return {"weights": weights, "cache": cache, "used": used, "ratio": used / (weights + cache)}


def llama(sizes: Record, device: str) -> Any:
    config = transformers.LlamaConfig(**sizes, max_position_embeddings=LARGE)
    with torch.device(device):
        return _MODELS.from_config(config, dtype=torch.bfloat16).eval()


def compiled(layers: int, max_batch: int, level: int) -> Any:
    model = llama(LLAMA_1B | {"num_hidden_layers": layers}, "cuda")
    limits = cupola.Generation(max_batch, LARGE)
    return cupola.compile(model, limits, optimization_level=level, verify=False)


def idle_mebibytes() -> float:
    """With the kernels and libraries that PyTorch itself loads to generate."""
    sizes = LLAMA_1B | {"num_hidden_layers": 1, "vocab_size": 1000}
    llama(sizes, "cuda").generate(torch.ones(1, 4, dtype=torch.int64).cuda(), max_new_tokens=2)
    gc.collect()
    torch.cuda.empty_cache()
    return memory_mib("cuda")["gpu"]


def main() -> None:
    parser = argparse.ArgumentParser(description="generate() on Llama 1B with random weights.")
    parser.add_argument("--layers", type=int, default=LLAMA_1B["num_hidden_layers"])
    parser.add_argument("--max-batch", type=int, default=1, help="a request still has one sequence")
    parser.add_argument("--level", type=int, default=3, help="of optimization (%(default)s)")
    parser.add_argument("--save", type=Path, metavar="FILE", help="only compile, to this file")
    parser.add_argument("--load", type=Path, metavar="FILE", help="measure such a file")
    parser.add_argument("--output", type=Path, help="a JSON file to write")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")

    build = partial(compiled, arguments.layers, arguments.max_batch, arguments.level)
    if arguments.save:
        cupola.save(build(), arguments.save)
        return
    idle = idle_mebibytes()
    fast = cupola.load(arguments.load) if arguments.load else build()
    record = {
        "device": torch.cuda.get_device_name(),
        "layers": fast.config.num_hidden_layers,
        "kernels": len(fast.report.kernels),
        "memory_mib": memory(fast, idle),
        **speeds(fast),
    }
    show(record, arguments.output)


if __name__ == "__main__":
    main()
