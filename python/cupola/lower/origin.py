"""Where in the user's model an op came from."""

import os
import re
from collections.abc import Sequence

import torch
from torch import fx

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_PYTORCH = os.path.dirname(torch.__file__) + os.sep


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
