"""Arithmetic on dynamic sizes, as plain data that an engine file can hold.

A formula is a number, a symbol's name, or `[function, *formulas]` with SymPy's name for the
function. It evaluates on integers at a call, and on the core's symbolic sizes while lowering.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from cupola._core import Size
from cupola.errors import UnsupportedError

Formula: TypeAlias = "int | str | list[Formula]"
Extent: TypeAlias = Size | int

_OPERATORS: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
    "Add": ("+", operator.add),
    "Mul": ("*", operator.mul),
    "Pow": ("**", lambda base, exponent: math.prod([base] * exponent)),
    "FloorDiv": ("//", operator.floordiv),
    "CleanDiv": ("//", operator.floordiv),
    "Mod": ("%", operator.mod),
    "PythonMod": ("%", operator.mod),
    "Min": ("min", lambda a, b: Size.min(a, b)),
    "Max": ("max", lambda a, b: Size.max(a, b)),
    "Equality": ("==", operator.eq),
    "Unequality": ("!=", operator.ne),
    "StrictLessThan": ("<", operator.lt),
    "LessThan": ("<=", operator.le),
    "StrictGreaterThan": (">", operator.gt),
    "GreaterThan": (">=", operator.ge),
    "And": ("and", operator.and_),
    "Or": ("or", operator.or_),
}


def from_size(size: int | torch.SymInt) -> Formula:
    return from_sympy(size.node.expr) if isinstance(size, torch.SymInt) else size


def from_sympy(expression: Any) -> Formula:
    function = type(expression).__name__
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return str(expression)
    if function in ("BooleanTrue", "BooleanFalse"):
        return bool(expression)
    if function not in _OPERATORS or (function == "Pow" and not expression.exp.is_positive):
        raise UnsupportedError(f"arithmetic on a dynamic size that is not integral: {expression}")
    return [function, *map(from_sympy, expression.args)]


def symbols_in(formula: Formula) -> set[str]:
    if isinstance(formula, list):
        return set().union(*map(symbols_in, formula[1:]))
    return {formula} if isinstance(formula, str) else set()


def evaluate(formula: Formula, bindings: Mapping[str, Extent]) -> Any:
    if isinstance(formula, list):
        _, function = _OPERATORS[str(formula[0])]
        return functools.reduce(function, (evaluate(each, bindings) for each in formula[1:]))
    return bindings[formula] if isinstance(formula, str) else formula


def is_certain(condition: Formula, symbols: Mapping[str, Extent]) -> bool:
    """Whether a condition can be proved over the whole range of its symbols."""
    if not isinstance(condition, list):
        return bool(condition)
    relation, _ = _OPERATORS[str(condition[0])]
    if relation in ("and", "or"):
        parts = [is_certain(part, symbols) for part in condition[1:]]
        return all(parts) if relation == "and" else any(parts)
    a, b = (evaluate(side, symbols) for side in condition[1:])
    if relation.startswith(">"):
        a, b = b, a
    if relation == "==":
        return same(a, b)
    if relation == "!=":
        return Size.is_less(a, b) or Size.is_less(b, a)
    return Size.is_less(a, b + 1 if relation.endswith("=") else b)


def same(a: Extent, b: Extent) -> bool:
    """Whether two sizes are known to be equal."""
    difference = a - b
    return isinstance(difference, int) and difference == 0


def spell(formula: Formula, names: Mapping[str, str]) -> str:
    """The formula as Python would write it, with `names` for its symbols."""
    if not isinstance(formula, list):
        return names[formula] if isinstance(formula, str) else str(formula)
    sign, _ = _OPERATORS[str(formula[0])]
    parts = [spell(part, names) for part in formula[1:]]
    if sign in ("min", "max"):
        return f"{sign}({', '.join(parts)})"
    return f"({f' {sign} '.join(parts)})"
