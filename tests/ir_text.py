"""Reads the IR as it is printed, so that tests can state graphs before and after."""

import re
import textwrap

from cupola import _core

NODE = re.compile(r"%(\w+): (\w+)(\[.*?\]) = (\w+)\((.*)\)")


def parse(text, **symbols):
    """Values may have any names. `symbols` are the sizes that the text mentions."""
    graph, values = _core.Graph(), {}
    scope = {"values": values, "inf": float("inf"), "call": lambda *a, **k: (a, k), **symbols}
    for line in textwrap.dedent(text).strip().splitlines():
        if line.startswith("return"):
            graph.outputs = [values[name] for name in re.findall(r"%(\w+)", line)]
            continue
        name, dtype, shape, op, arguments = NODE.fullmatch(line).groups()
        arguments = re.sub(r"%(\w+)", r"values['\1']", arguments)
        operands, attributes = eval(f"call({arguments})", scope)
        values[name] = graph.add(op, operands, attributes, dtype, eval(shape, scope))
        assert (graph.dtype(values[name]), graph.shape(values[name])) == (dtype, eval(shape, scope))
    return graph


def assert_text(printed, expected):
    assert str(printed).strip() == textwrap.dedent(expected).strip()
