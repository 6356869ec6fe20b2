"""A library's private names stand in one module, so that a new release is met in one place."""

import ast
from pathlib import Path

import pytest

import cupola

PACKAGE = Path(cupola.__file__).parent
HOMES = [
    PACKAGE / "base" / f"{library}_private.py" for library in ("torch", "transformers", "triton")
]
OF_PYTHON = {
    "_asdict",
    "_fields",
    "_make",
    "_replace",
    "_getframe",
    "_current_frames",
    "_at_fork_reinit",
}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def foreign_in(tree, own):
    """Private or experimental imports from PyTorch, and private attributes that are not `own`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                root, *steps = path.split(".")
                if root == "torch" and ("experimental" in steps or any(map(is_private, steps))):
                    yield node.lineno, path
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            path = ast.unparse(node)
            is_operator = path.startswith(("aten.", "torch.ops."))
            if not is_operator and (path.startswith("torch.") or node.attr not in own):
                yield node.lineno, path
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            name = getattr(node.args[1], "value", None)
            if isinstance(name, str) and is_private(name) and name not in own:
                yield node.lineno, name


def test_only_torch_private_names_them():
    trees = {
        path: ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py") if path not in HOMES
    }
    own = OF_PYTHON.union(*map(defined_in, trees.values()))
    found = [
        f"{path.relative_to(PACKAGE)}:{line}: {name}"
        for path, tree in trees.items()
        for line, name in foreign_in(tree, own)
    ]
    assert not found, "Move these into base/torch_private.py or its like:\n" + "\n".join(found)


@pytest.mark.parametrize(
    ("source", "is_found"),
    [
        ("import torch._dynamo", True),
        ("from torch.utils import _pytree", True),
        ("from torch.fx.experimental.proxy_tensor import make_fx", True),
        ("torch._ours()", True),
        ("tensor._version", True),
        ("hasattr(tensor, '_version')", True),
        ("module._ours", False),
        ("torch.ops.aten._to_copy.default", False),
    ],
)
def test_what_counts_as_private(source, is_found):
    assert any(foreign_in(ast.parse(source), {"_ours"})) == is_found
