"""What an op is called, and where in the user's model it came from."""

import operator
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import fx

from cupola.base.text import printable
from cupola.base.torch_private import OpOverload
from cupola.options import Submodules

_AS_NAME = "cupola_source_is_name"
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_PYTORCH = os.path.dirname(torch.__file__) + os.sep
_CUPOLA = os.path.dirname(os.path.dirname(__file__)) + os.sep


def op_name(node: fx.Node) -> str:
    """Such as "aten.sort" or "cond"."""
    if node.op == "placeholder":
        return f"the tensor '{node.name}'"
    if node.target is operator.getitem:
        return op_name(node.all_input_nodes[0])
    if isinstance(op := op_of(node), OpOverload):
        return str(op.overloadpacket)
    return getattr(op, "__name__", str(op))


def op_of(node: fx.Node) -> object:
    """A custom op that writes is another's argument."""
    return next(
        (x for x in (node.target, *node.args[:1]) if isinstance(x, OpOverload)), node.target
    )


def place(node: fx.Node) -> str:
    line, module = source_line(node), module_path(node)
    return printable(f"{line} in '{module}'" if module else line or node.name)


def module_path(node: fx.Node) -> str:
    """Such as "layer1.0.conv1", and empty for the model itself."""
    return _encodable("".join(module_paths(node)[-1:]))


def module_paths(node: fx.Node) -> list[str]:
    """Those of all the modules that a node is in, the outermost first."""
    return [str(path) for path, _ in node.meta.get("nn_module_stack", {}).values()]


def is_within(node: fx.Node, chosen: Submodules) -> bool:
    stack = node.meta.get("nn_module_stack", {}).values()
    return any(chosen.has(str(path), str(cls)) for path, cls in stack)


def source_line(node: fx.Node) -> str:
    if _AS_NAME in node.meta:
        return node.name
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return user_line([(file, int(line)) for file, line in frames])


@contextmanager
def sources_as_node_names(nodes: Sequence[fx.Node]) -> Iterator[None]:
    """Has an engine's notes tell the very nodes of each kernel, where a line may have many."""
    for node in nodes:
        node.meta[_AS_NAME] = True
    try:
        yield
    finally:
        for node in nodes:
            del node.meta[_AS_NAME]


def user_line(frames: Sequence[tuple[str, int]]) -> str:
    """Such as "resnet.py:146": the innermost frame outside PyTorch and Cupola, if any is.

    The folder is left out, as this is saved in engine files.
    """
    own = [(file, line) for file, line in frames if not file.startswith((_PYTORCH, _CUPOLA, "<"))]
    for file, line in reversed(own or frames):
        return _encodable(f"{os.path.basename(file)}:{line}")
    return ""


def _encodable(name: str) -> str:
    """The core takes UTF-8, which a file's name need not be."""
    return name.encode(errors="backslashreplace").decode()
