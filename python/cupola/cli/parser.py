"""The command line's grammar."""

import math
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cupola import _core
from cupola.cli import shapes, trtexec

PEERS = ("eager", "inductor")

_STATUSES = (
    "Exit status: 0 for success; 1 for a slowdown, or something missing; 2 for a bad argument or "
    "file; 3 for a model that cannot be compiled; 4 for a device that is missing or has failed."
)


def parse(argv: Sequence[str] | None) -> Namespace:
    parser = _make_parser()
    arguments = parser.parse_args(argv)
    trtexec.translate(parser, arguments)
    return arguments


def _make_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="cupola",
        description="Compiles PyTorch models for NVIDIA GPUs, and measures the engines.",
        epilog=_STATUSES,
    )
    parser.add_argument("--version", action="version", version=f"cupola {_core.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary, epilog=_STATUSES)
        own.add_argument("--json", action="store_true", help="print JSON, and nothing else")
        return own

    _describe_compile(command("compile", "Compile an exported program or TorchScript file."))
    _describe_bench(command("bench", "Measure an engine, or a model once it is compiled."))
    inspect = command("inspect", "Show an engine's signature and report. Needs no GPU.")
    _add_file(inspect, "an engine")
    _add_report_options(inspect)
    _describe_triton(command("triton", "Add an engine to a Triton Inference Server's repository."))
    command("doctor", "Show the driver, GPUs and libraries, and what to install.")
    return parser


def _describe_compile(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=path, help="from torch.export.save or torch.jit.save")
    parser.add_argument("-o", "--output", type=path, help="the engine (default: FILE.cupola)")
    _add_input_options(parser)
    building = _add_build_options(parser)
    building.add_argument("--target", metavar="ARCH", help="sm_90 and the like, or cpu")
    building.add_argument("--no-verify", action="store_true", help="do not compare with PyTorch")
    building.add_argument(
        "--dry-run", action="store_true", help="only list what would run in PyTorch"
    )
    trtexec.add_build_options(parser, path, saved_as="output")
    _add_report_options(parser)


def _describe_bench(parser: ArgumentParser) -> None:
    _add_file(parser, "an engine, an exported program or TorchScript")
    parser.add_argument("-o", "--output", type=path, help="also write the results here, as JSON")
    _add_input_options(parser)
    group = parser.add_argument_group("measuring")
    group.add_argument(
        "--duration", type=_positive, default=2.0, metavar="SECONDS", help="(default: 2)"
    )
    group.add_argument(
        "--against",
        type=_peers,
        action="extend",
        default=[],
        metavar="PEERS",
        help=f"for a model, also measure any of {','.join(PEERS)}",
    )
    group.add_argument(
        "--baseline", type=path, metavar="JSON", help="fail if slower than these earlier results"
    )
    group.add_argument(
        "--tolerance",
        type=lambda text: _positive(text.removesuffix("%")),
        default=3.0,
        metavar="PERCENT",
        help="the least slowdown that fails (default: 3)",
    )
    _add_build_options(parser)
    trtexec.add_build_options(parser, path, saved_as="saveEngine")
    _add_report_options(parser)


def _describe_triton(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=path, help="an engine")
    parser.add_argument(
        "repository", type=lambda text: path(os.path.normpath(text)), help="it is made if need be"
    )
    parser.add_argument("--name", help="the model's name (default: the file's)")
    parser.add_argument(
        "--model-version", type=_count, metavar="N", help="(default: one after the newest)"
    )
    parser.add_argument("--instances", type=_count, metavar="N", help="on each device (default: 1)")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: as the engine was built)")


def _add_file(parser: ArgumentParser, meaning: str) -> None:
    parser.add_argument("file", type=path, nargs="?", help=meaning)
    parser.add_argument("--loadEngine", type=path, metavar="FILE", help="the same, as for trtexec")


def _add_input_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("inputs, by name or in order")
    group.add_argument(
        *("-s", "--shape", "--shapes"),
        dest="shapes",
        type=shapes.parse,
        action="extend",
        default=[],
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="such as 1x3x224x224, or ids=1..8..32x128:int64 for a range of min..usual..max",
    )
    group.add_argument(
        *("-i", "--inputs", "--input"),
        dest="inputs",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="values from a .npy, .npz or .safetensors file",
    )
    group.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU, if there is one)")


def _add_build_options(parser: ArgumentParser) -> Any:
    group = parser.add_argument_group("compiling a model")
    group.add_argument("-p", "--precision", help="fp32, tf32, fp16 or bf16, for float32 layers")
    group.add_argument(
        "--quantize", metavar="MODE", help="int8, fp8, int8-weights, fp8-weights or int4-weights"
    )
    group.add_argument(
        "--calibration",
        action="append",
        default=[],
        metavar="FILE",
        help="real inputs for --quantize, as for --inputs, in a batch of any size",
    )
    group.add_argument(
        "--max-error",
        type=lambda text: math.inf if text.lower() == "none" else _positive(text),
        metavar="ERROR",
        help="the most that --quantize may cause, or none (default: 0.1)",
    )
    group.add_argument(
        "-O", "--optimization-level", type=int, metavar="LEVEL", help="0 to 5 (default: 3)"
    )
    group.add_argument(
        "--no-fallback", action="store_true", help="fail if any op would run in PyTorch"
    )
    group.add_argument(
        "--torch-executed-ops",
        type=_words,
        action="extend",
        default=[],
        metavar="OPS",
        help="ops to leave in PyTorch, such as aten.relu,aten.sort",
    )
    group.add_argument(
        "--torch-executed-modules",
        type=_words,
        action="extend",
        default=[],
        metavar="MODULES",
        help="submodules to leave in PyTorch, by name or class, such as layer1.0,torch.nn.LSTM",
    )
    group.add_argument(
        "--import",
        dest="imports",
        type=_words,
        action="extend",
        default=[],
        metavar="MODULES",
        help="import these first, for their custom ops or classes",
    )
    return group


def _add_report_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("the report")
    group.add_argument("--kernels", action="store_true", help="give each kernel a row")
    group.add_argument("--trace", type=path, metavar="FILE", help="write a trace for Perfetto")


def path(text: str) -> Path:
    """The shell leaves a `~` alone in quotes, and after `=`."""
    found = Path(os.path.expanduser(text))
    if text.endswith(os.sep) and not found.is_dir():
        raise ArgumentTypeError(f"there is no folder {text}")
    return found


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _peers(text: str) -> list[str]:
    peers = _words(text.lower())
    if not peers or not set(peers) <= set(PEERS):
        raise ArgumentTypeError(f"expected any of {','.join(PEERS)}, not {text!r}")
    return peers


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def _positive(text: str) -> float:
    try:
        if 0 < (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise ArgumentTypeError(f"expected a positive number, not {text!r}")
