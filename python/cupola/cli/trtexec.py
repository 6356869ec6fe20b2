"""The spellings of TensorRT's `trtexec`, as other names for the command line's own options."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

from cupola.cli import shapes
from cupola.cli.shapes import Shape

_NARROW = ("int8", "fp8")
_BOUNDS = ("minShapes", "optShapes", "maxShapes")


def add_build_options(parser: ArgumentParser, path: Callable[[str], Path], saved_as: str) -> None:
    """`saved_as` names the option that `--saveEngine` sets."""
    group = parser.add_argument_group("as for trtexec")
    for name in ("fp16", "bf16"):
        group.add_argument(f"--{name}", action="store_true", help=f"--precision {name}")
    for name in _NARROW:
        group.add_argument(f"--{name}", action="store_true", help=f"--quantize {name}")
    for name, meaning in zip(_BOUNDS, ("least", "usual", "greatest"), strict=True):
        group.add_argument(
            f"--{name}",
            type=shapes.parse,
            action="extend",
            default=[],
            metavar="NAME:SHAPE,...",
            help=f"the {meaning} shape of each input",
        )
    group.add_argument(
        "--saveEngine", dest=saved_as, type=path, metavar="FILE", help="write the engine here"
    )


def translate(parser: ArgumentParser, arguments: Namespace) -> None:
    """Rewrites `arguments` in the command's own terms, or exits as the parser does."""
    given = vars(arguments)
    if "loadEngine" in given:
        if bool(arguments.file) == bool(arguments.loadEngine):
            parser.error("name one file: as an argument, or with --loadEngine")
        arguments.file = arguments.file or arguments.loadEngine
    if "int8" not in given:
        return
    modes = {name for name in _NARROW if given[name]} | {arguments.quantize} - {None}
    if len(modes) > 1:
        parser.error(f"choose one way to quantise, not {' and '.join(sorted(modes))}")
    arguments.quantize = next(iter(modes), None)
    precisions = {name for name in ("fp16", "bf16") if given[name]} | {arguments.precision} - {None}
    if len(precisions) > 1:
        parser.error(f"choose one precision, not {' and '.join(sorted(precisions))}")
    arguments.precision = next(iter(precisions), None)
    try:
        arguments.shapes += _ranges(*(given[name] for name in _BOUNDS))
    except ValueError as error:
        parser.error(str(error))


def _ranges(low: list[Shape], usual: list[Shape], high: list[Shape]) -> list[Shape]:
    """An input with only a usual shape has just that one."""
    if any(len(axis) > 1 for shape in (*low, *usual, *high) for axis in shape.axes):
        raise ValueError("--minShapes, --optShapes and --maxShapes take sizes, and no ranges")
    lows, usuals, highs = (_by_input(each) for each in (low, usual, high))
    ranges = []
    for key in usuals | lows | highs:
        name = f"'{key}'" if isinstance(key, str) else f"input {key + 1}"
        if key not in usuals or (key in lows) != (key in highs):
            raise ValueError(f"{name} needs --optShapes, and both or neither of the other two")
        bounds = [each.get(key, usuals[key]) for each in (lows, usuals, highs)]
        if len({len(shape.axes) for shape in bounds}) > 1:
            raise ValueError(f"the least, usual and greatest shapes of {name} differ in rank")
        axes = [a + b + c for a, b, c in zip(*(shape.axes for shape in bounds), strict=True)]
        if any(list(axis) != sorted(axis) for axis in axes):
            raise ValueError(f"{name} needs --minShapes <= --optShapes <= --maxShapes on each axis")
        dtype = next(filter(None, (shape.dtype for shape in bounds)), None)
        ranges.append(Shape(bounds[1].name, [x[:1] if x[0] == x[2] else x for x in axes], dtype))
    return ranges


def _by_input(given: list[Shape]) -> dict[str | int, Shape]:
    """By name, or for those with none by position."""
    found = {shape.name or index: shape for index, shape in enumerate(given)}
    if len(found) < len(given):
        raise ValueError("an input has two shapes: Cupola builds one range for each")
    return found
