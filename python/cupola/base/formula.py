"""Arithmetic on dynamic sizes, as plain data that an engine file can hold.

A formula is a number, a symbol's name, or `[function, *formulas]` with SymPy's name for the
function. It evaluates on numbers at a call and, if it is integral, on the core's symbolic sizes
while lowering.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

from cupola._core import Size
from cupola.errors import UnsupportedError

Formula: TypeAlias = "int | float | str | list[Formula]"
Extent: TypeAlias = Size | int

_Table: TypeAlias = dict[str, tuple[str, Callable[..., Any]]]

_INTEGRAL: _Table = {
    "Add": ("+", operator.add),
    "Mul": ("*", operator.mul),
    "Pow": ("**", lambda base, exponent: math.prod([base] * exponent)),
    "FloorDiv": ("//", operator.floordiv),
    "CleanDiv": ("//", operator.floordiv),
    "Mod": ("%", operator.mod),
    "PythonMod": ("%", operator.mod),
    "Min": ("min", lambda a, b: Size.min(a, b) if Size in (type(a), type(b)) else min(a, b)),
    "Max": ("max", lambda a, b: Size.max(a, b) if Size in (type(a), type(b)) else max(a, b)),
    "Equality": ("==", operator.eq),
    "Unequality": ("!=", operator.ne),
    "StrictLessThan": ("<", operator.lt),
    "LessThan": ("<=", operator.le),
    "StrictGreaterThan": (">", operator.gt),
    "GreaterThan": (">=", operator.ge),
    "And": ("and", operator.and_),
    "Or": ("or", operator.or_),
}
_OPERATORS: _Table = _INTEGRAL | {
    "IntTrueDiv": ("/", operator.truediv),
    "FloatTrueDiv": ("/", operator.truediv),
    "FloatPow": ("**", operator.pow),
    "PowByNatural": ("**", operator.pow),
    "Not": ("not", operator.not_),
    "Abs": ("abs", abs),
    "ToFloat": ("float", float),
    "TruncToInt": ("int", math.trunc),
    "FloorToInt": ("floor", math.floor),
    "CeilToInt": ("ceil", math.ceil),
    "RoundToInt": ("round", round),
    "OpaqueUnaryFn_sqrt": ("sqrt", math.sqrt),
    "OpaqueUnaryFn_log2": ("log2", math.log2),
}
_OPPOSITES = {
    "Equality": "Unequality",
    "LessThan": "StrictGreaterThan",
    "GreaterThan": "StrictLessThan",
    "Unequality": "Equality",
    "StrictGreaterThan": "LessThan",
    "StrictLessThan": "GreaterThan",
}
_ROUNDINGS = ("TruncToInt", "FloorToInt", "CeilToInt")
# A size times a float with no more digits than this is exact in float64.
_MOST_DIGITS = 2**16


@dataclass(frozen=True)
class Source:
    """Where a call finds a symbol: `inputs[input].shape[axis] == scale * symbol + offset`."""

    input: int
    axis: int
    scale: int
    offset: int

    def solve(self, size: int) -> int:
        return (size - self.offset) // self.scale


def from_size(size: Any) -> Formula:
    """Of a number, or of PyTorch's symbolic int, float or bool."""
    return size if isinstance(size, int | float) else from_sympy(size.node.expr)


def from_extent(extent: Extent) -> Formula:
    return extent if isinstance(extent, int) else extent.formula()


@functools.lru_cache(maxsize=4096, typed=True)
def from_sympy(expression: Any) -> Formula:
    function = type(expression).__name__
    if expression.is_Integer:
        return int(expression)
    if expression.is_Number and expression.is_finite:
        return float(expression)
    if expression.is_Symbol:
        return str(expression)
    if function in ("BooleanTrue", "BooleanFalse"):
        return bool(expression)
    if function == "Pow" and not (expression.exp.is_Integer and expression.exp.is_positive):
        function = "FloatPow"
    if function not in _OPERATORS:
        raise UnsupportedError(f"this arithmetic on a dynamic size: {expression}")
    operands = [from_sympy(each) for each in expression.args]
    if function in _ROUNDINGS and (ratio := _as_ratio(operands[0])):
        return _rounded(function, *ratio)
    return [function, *operands]


def is_integral(formula: Formula) -> bool:
    """Whether the core's sizes can express it."""
    if isinstance(formula, list):
        return formula[0] in _INTEGRAL and all(map(is_integral, formula[1:]))
    return not isinstance(formula, float)


def symbols_in(formula: Formula) -> set[str]:
    if isinstance(formula, list):
        return set().union(*map(symbols_in, formula[1:]))
    return {formula} if isinstance(formula, str) else set()


def evaluate(
    formula: Formula, bindings: Mapping[str, Any], functions: Mapping[str, Callable[..., Any]] = {}
) -> Any:
    """`functions` take the place of the usual ones, by name."""
    if not isinstance(formula, list):
        return bindings[formula] if isinstance(formula, str) else formula
    function = functions.get(name := str(formula[0])) or _OPERATORS[name][1]
    operands = [evaluate(each, bindings, functions) for each in formula[1:]]
    return functools.reduce(function, operands) if operands[1:] else function(*operands)


def all_hold(conditions: Iterable[Formula], sizes: Mapping[str, int]) -> bool:
    """One that divides by zero does not, as the model would fail there."""
    try:
        return all(evaluate(each, sizes) for each in conditions)
    except ZeroDivisionError:
        return False


def substitute(formula: Formula, replacements: Mapping[str, Formula]) -> Formula:
    if isinstance(formula, list):
        return [formula[0], *(substitute(each, replacements) for each in formula[1:])]
    return replacements.get(formula, formula) if isinstance(formula, str) else formula


def all_of(conditions: Sequence[Formula]) -> Formula:
    return ["And", *conditions] if conditions[1:] else next(iter(conditions), True)


def negated(condition: Formula) -> Formula:
    if isinstance(condition, list) and condition[0] in _OPPOSITES:
        return [_OPPOSITES[str(condition[0])], *condition[1:]]
    return ["Not", condition]


def is_certain(condition: Formula, symbols: Mapping[str, Extent]) -> bool:
    """Whether a condition can be proved over the whole range of its symbols."""
    if not isinstance(condition, list):
        return bool(condition)
    if not is_integral(condition):
        return False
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


def greatest(extent: Extent) -> int:
    return extent if isinstance(extent, int) else extent.range[1]


def spell(formula: Formula, names: Mapping[str, str]) -> str:
    """The formula as Python would write it, with `names` for its symbols."""
    if not isinstance(formula, list):
        return names[formula] if isinstance(formula, str) else str(formula)
    sign, _ = _OPERATORS[str(formula[0])]
    parts = [spell(part, names) for part in formula[1:]]
    if sign in ("min", "max") or not parts[1:]:
        return f"{sign}({', '.join(parts)})"
    return f"({f' {sign} '.join(parts)})"


def _as_ratio(formula: Formula) -> "tuple[Formula, int] | None":
    """An integral numerator and a denominator that round as the real does, such as `1.5 * size`."""
    match formula:
        case ["ToFloat", size] if is_integral(size):
            return size, 1
        case ["IntTrueDiv", size, int(divisor)] if is_integral(size) and divisor > 0:
            return size, divisor
        case ["FloatTrueDiv", ["ToFloat", size], float(divisor)] if divisor.is_integer():
            return _as_ratio(["IntTrueDiv", size, int(divisor)])
        case ["Mul", float(factor), ["ToFloat", size]] if is_integral(size):
            ratio = Fraction(factor)
            if max(abs(ratio.numerator), ratio.denominator) <= _MOST_DIGITS:
                return ["Mul", ratio.numerator, size], ratio.denominator
    return None


def _rounded(rounding: str, numerator: Formula, denominator: int) -> Formula:
    if denominator == 1:
        return numerator
    floor: Formula = ["FloorDiv", numerator, denominator]
    ceiling: Formula = ["FloorDiv", ["Add", numerator, denominator - 1], denominator]
    if rounding == "TruncToInt":
        return ["Add", ["Max", floor, 0], ["Min", ceiling, 0]]
    return floor if rounding == "FloorToInt" else ceiling
