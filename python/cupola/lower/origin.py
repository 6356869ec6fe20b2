"""What an op is called, and where in the user's model it came from."""

import operator
import os
import re
from collections.abc import Sequence

import torch
from torch import fx
from torch._ops import OpOverload

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_PYTORCH = os.path.dirname(torch.__file__) + os.sep


def op_name(node: fx.Node) -> str:
    """Such as "aten.sort" or "cond"."""
    if node.op == "placeholder":
        return f"the tensor '{node.name}'"
    if node.target is operator.getitem:
        return op_name(node.all_input_nodes[0])
    for op in (node.target, *node.args[:1]):  # A custom op that writes is another's argument.
        if isinstance(op, OpOverload):
            return str(op.overloadpacket)
    return getattr(node.target, "__name__", str(node.target))


def place(node: fx.Node) -> str:
    line, module = source_line(node), module_path(node)
    return f"{line} in '{module}'" if module else line or node.name


def module_path(node: fx.Node) -> str:
    """Such as "layer1.0.conv1", and empty for the model itself."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return str(paths[-1]) if paths else ""


def source_line(node: fx.Node) -> str:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return user_line([(file, int(line)) for file, line in frames])


def user_line(frames: Sequence[tuple[str, int]]) -> str:
    """Such as "resnet.py:146": the innermost frame outside PyTorch, if there is one.

    The folder is left out, as this is saved in engine files.
    """
    own = [(file, line) for file, line in frames if not file.startswith((_PYTORCH, "<"))]
    for file, line in reversed(own or frames):
        return f"{os.path.basename(file)}:{line}"
    return ""
