"""Measures layers in waves of worker processes, which build side by side and time in turns."""

import argparse
import fcntl
import json
import multiprocessing
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks import layers
from benchmarks.layers.layer import Layer
from benchmarks.layers.measure import Built, line, mean_gain, shortfall
from benchmarks.layers.named import LAYERS
from benchmarks.layers.sweep import FAMILIES, Draw
from benchmarks.results import Record, tidy
from benchmarks.worker import leave, machine_lock

_AT_ONCE = 10
"""How many built layers a worker holds."""


def make(name: str, device: str) -> tuple[Layer, Record]:
    """A named layer, or one such as "pool/3": a family's with that seed, and what was drawn."""
    torch.manual_seed(0)
    with torch.device(device):
        if name in LAYERS:
            return LAYERS[name](), {}
        draw = Draw(name)
        module, inputs = FAMILIES[name.partition("/")[0]](draw)
    shape, dtype = "x".join(map(str, inputs[0].shape)), str(inputs[0].dtype).removeprefix("torch.")
    return (module, inputs), {"drawn": ", ".join([f"{dtype} {shape}", *draw.words])}


def _name_of(device: str) -> str:
    return torch.cuda.get_device_name() if device == "cuda" else device


@torch.no_grad()
def _work(names: Sequence[str], device: str, cache: str | None, parent: Connection) -> None:
    def fail(name: str, error: Exception) -> None:
        parent.send((name, {"failure": f"{type(error).__name__}: {error}".splitlines()[0]}))

    if cache:
        os.environ["CUPOLA_CACHE_DIR"] = os.environ["CUDA_CACHE_PATH"] = cache
    ready = {}
    with machine_lock(fcntl.LOCK_SH):
        for name in names:
            try:
                layer, notes = make(name, device)
                ready[name] = Built(*layer), notes
            except Exception as error:
                fail(name, error)
            torch.cuda.empty_cache()
    with machine_lock(fcntl.LOCK_EX):
        for name, (built, notes) in ready.items():
            try:
                parent.send((name, built.record() | notes | {"device": _name_of(device)}))
            except Exception as error:
                fail(name, error)
        leave(0)


def _wave(
    shares: Sequence[Sequence[str]], device: str, cache: str | None = None
) -> Iterator[tuple[str, Record]]:
    context, inboxes = multiprocessing.get_context("forkserver"), []
    for names in shares:
        inbox, outbox = context.Pipe(duplex=False)
        context.Process(target=_work, args=(names, device, cache, outbox)).start()
        outbox.close()
        inboxes.append(inbox)

    def collect(names: Sequence[str], inbox: Connection) -> dict[str, Record]:
        records = {name: {"failure": "its worker died"} for name in names}
        while True:
            try:
                name, records[name] = inbox.recv()
            except EOFError:
                return records
            print(line(name, records[name]), flush=True)

    with ThreadPoolExecutor(len(shares)) as pool:
        for records in pool.map(collect, shares, inboxes):
            yield from records.items()


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.layers", None, layers.__doc__, None, [], argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a layer, a family, or one draw such as pool/3")
    add("--sweep", type=int, default=0, metavar="N", help="N draws of each family")
    add("--seed", type=int, default=0, help="that of the first draw")
    add("--jobs", type=int, default=1, metavar="N", help="builds at once; more tune less well")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--output", type=Path, metavar="JSON", help="a file to merge into")
    arguments = parser.parse_args(argv)

    seeds = range(arguments.seed, arguments.seed + max(arguments.sweep, 1))
    names: list[str] = []
    for name in arguments.names or (FAMILIES if arguments.sweep else LAYERS):
        if name not in LAYERS and name.partition("/")[0] not in FAMILIES:
            parser.error(f"{name!r} is none of {', '.join([*LAYERS, *FAMILIES])}")
        names += [f"{name}/{seed}" for seed in seeds] if name in FAMILIES else [name]
    arguments.names = names
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a layer loses to eager, is wrong, or is slow to build."""
    arguments = parse(argv)
    names, jobs, path = arguments.names, arguments.jobs, arguments.output
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # The imports must not start the driver.
    multiprocessing.set_forkserver_preload(["benchmarks.layers.run", "torch._dynamo"])
    stored = json.loads(path.read_text()) if path and path.exists() else {}
    records: dict[str, Record] = {}
    for first in range(0, len(names), jobs * _AT_ONCE):
        wave = names[first : first + jobs * _AT_ONCE]
        records.update(
            _wave([wave[i::jobs] for i in range(min(jobs, len(wave)))], arguments.device)
        )
        # Other builds may have held one up, so it is built again alone, from an empty cache.
        for name in wave if jobs > 1 else ():
            if shortfall(records[name]) == "slow to build":
                with tempfile.TemporaryDirectory() as cache:
                    records.update(_wave([[name]], arguments.device, cache))
        if path:
            path.write_text(json.dumps(tidy(stored | records), sort_keys=True, indent=1) + "\n")

    print(f"\nIn the geometric mean, {mean_gain(records.values()):.2f} times as fast as eager.")
    losers = [line(name, record) for name, record in records.items() if shortfall(record)]
    print(f"{len(losers)} of {len(records)} fall short.", *losers, sep="\n")
    return 1 if losers else 0
