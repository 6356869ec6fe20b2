"""Answers what a trace asks of dynamic sizes, and notes who asked.

Export would try to prove each answer with SymPy, which takes minutes once sizes nest, and would
take every size for at least 2. Here the traced sizes give the answer, and sizes start at 1.
`sifting` later finds the answers that the graph depends on.
"""

import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from cupola.base import torch_private
from cupola.base.patch import patched
from cupola.base.torch_private import FakeTensor, pytree
from cupola.capture.origin import user_line
from cupola.capture.snapshot import is_models_frame

# Between whoever asks and the answer.
_MESSENGERS = (
    *("torch", "torch.fx.experimental.sym_node", "torch.fx.experimental.symbolic_shapes"),
    *("torch.fx.experimental.recording", torch_private.__name__, __name__),
)


@dataclass(frozen=True)
class TensorType:
    """Stands for a fake tensor, as PyTorch copies a new one that someone else holds."""

    shape: Sequence[Any]
    strides: Sequence[Any] | None
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(x: torch.Tensor) -> "TensorType":
        if x.layout != torch.strided or x.is_nested:
            return TensorType((), None, x.dtype, x.device)
        return TensorType(x.shape, torch.Tensor.stride(x), x.dtype, x.device)  # Unobserved.


@dataclass(eq=False)
class OpCall:
    """An op that works out its results' types.

    If it `has_asked`, or an op within it has, its `arguments` and `results` are noted at its end.
    It has no results if it raises. It holds its `operands` themselves only while it runs.
    """

    op: Any
    caller: "OpCall | None"
    operands: Any
    has_asked: bool = False
    arguments: Any = None
    results: list[Any] | None = None


@dataclass(eq=False)
class Question:
    """The answer is a SymPy `condition` that the traced sizes meet.

    Attributes:
        call: The op that asked, for its results' types. Any other asker may choose among ops.
        is_models: Whether the model's own code asked.
        line: Where in the model, if it asked for a size's value and not for a truth.
    """

    condition: Any
    call: OpCall | None
    is_models: bool
    line: str | None


class Questions:
    """Those of one shape environment, in order. They are noted only while it `is_open`.

    Attributes:
        is_users: Whether it is of a program that the user exported, and may trace again.
        verdicts: For `sifting`, which is slow enough to want to see each question once.
    """

    def __init__(self, environment: Any, is_users: bool = False) -> None:
        self.environment, self.is_users = environment, is_users
        self.asked: list[Question] = []
        self.verdicts: dict[Question, Any] = {}
        self.is_open = True
        self._seen: set[tuple[Any, OpCall | None, bool]] = set()
        torch_private.answer_by(environment, self._answer)

    def note(self, condition: Any, is_models: bool = False, line: str | None = None) -> None:
        if (key := (condition, _now.call, is_models)) not in self._seen:
            self._seen.add(key)
            if _now.call:
                _now.call.has_asked = True
            self.asked.append(Question(condition, _now.call, is_models, line))

    def _answer(self, expression: Any, value: Any) -> Any:
        """None leaves it to PyTorch, which needs to know of sizes that are equal."""
        answer, is_truth = sympy.sympify(value), isinstance(value, bool)
        if self.is_users and not self.is_open:
            return None
        if not self.is_open or _now.is_idle:
            return answer
        is_models = _now.call is None and _model_asks()
        if not (is_models or _now.call or torch_private.get_proxy_mode()):
            return answer  # Export's own bookkeeping.
        if is_truth:
            condition = expression if value else _negated(expression)
        else:
            condition = sympy.Eq(expression, answer, evaluate=False)
        self.note(condition, is_models, None if is_truth else _models_line())
        return None if _is_plain_equality(condition) and not _is_of_strides(condition) else answer


class _Now(threading.local):
    """What this thread is doing.

    Attributes:
        traces: The questions of each trace that it has begun, if anyone is listening.
        is_idle: Whether answers now decide only strides, or only what is known already.
    """

    traces: list[Questions] | None = None
    call: OpCall | None = None
    is_idle = False


_now = _Now()


def questions_of(environment: Any) -> Questions | None:
    return getattr(torch_private.answerer_of(environment), "__self__", None)


@contextmanager
def collected() -> Iterator[list[Questions]]:
    """Gives the questions of the traces within, including those that fail."""
    outer, _now.traces = _now.traces, []
    try:
        yield _now.traces
    finally:
        _now.traces = outer


@contextmanager
def answered() -> Iterator[None]:
    """For a trace of a model, which makes its own shape environment."""
    thread, made = threading.get_ident(), list[Questions]()

    def adopt(environment: Any) -> None:
        if threading.get_ident() == thread and not made:
            torch_private.start_sizes_at_one(environment)
            made.append(Questions(environment))
            if _now.traces is not None:
                _now.traces += made

    try:
        with torch_private.shape_environments_seen_by(adopt), _calls_noted():
            yield
    finally:
        for questions in made:
            questions.is_open = False


@contextmanager
def answered_again(environment: Any, is_rewritten: Callable[[Any], bool]) -> Iterator[None]:
    """For a trace of a program. A node that stays as it is can ask nothing new."""
    questions = questions_of(environment)
    if questions is None or questions.is_users:  # Its ranges may differ from build to build.
        questions = Questions(environment, is_users=True)

    def by_node(run: Callable[..., Any]) -> Callable[..., Any]:
        def run_node(interpreter: Any, node: Any) -> Any:
            with _idle(not is_rewritten(node)):
                return run(interpreter, node)

        return run_node

    questions.is_open = True
    torch_private.forget_op_results(environment)
    try:
        with _calls_noted(), patched(fx.Interpreter, "run_node", by_node):
            yield
    finally:
        questions.is_open = False


@contextmanager
def _idle(is_idle: bool = True) -> Iterator[None]:
    outer, _now.is_idle = _now.is_idle, is_idle
    try:
        yield
    finally:
        _now.is_idle = outer


@contextmanager
def _calls_noted() -> Iterator[None]:
    def call(run: Callable[[], Any], op: Any, args: Any, kwargs: Any) -> Any:
        _now.call = current = OpCall(op, _now.call, (args, kwargs))
        try:
            result = run()
            if current.has_asked:
                current.results = pytree.tree_leaves(_types_of(result))
            return result
        finally:
            _now.call, current.operands = current.caller, None
            if current.has_asked:
                current.arguments = _types_of((args, dict(kwargs)))
                if current.caller:
                    current.caller.has_asked = True

    with ExitStack() as stack:
        stack.enter_context(torch_private.fake_ops_run_by(call))
        stack.enter_context(patched(FakeTensor, "contiguous", _idle()))  # `aliasing` sees to it.
        stack.enter_context(torch_private.layouts_noted_by(_idle()))
        yield


def _types_of(tree: Any) -> Any:
    with torch_private.no_torch_function():
        return pytree.tree_map_only(torch.Tensor, TensorType.of, tree)


def _model_asks() -> bool:
    frame = sys._getframe()
    while frame.f_globals.get("__name__") in _MESSENGERS and frame.f_back:
        frame = frame.f_back
    return is_models_frame(frame)


def _models_line() -> str:
    for frame, line in traceback.walk_stack(None):
        if is_models_frame(frame) and not str(frame.f_globals.get("__name__")).startswith(
            "cupola."
        ):
            return user_line([(frame.f_code.co_filename, line)])
    return "some line"


def _negated(condition: Any) -> Any:
    """`sympy.Not` would try to decide it again."""
    return condition.negated if condition.is_Relational else sympy.Not(condition)


def _is_of_strides(condition: Any) -> bool:
    """Whether an op asks of a size that it sees only in strides, as it may of `x[:, :n]`."""
    leaves = pytree.tree_leaves(_types_of(_now.call.operands)) if _now.call else ()
    tensors = [each for each in leaves if isinstance(each, TensorType)]
    in_shapes = _symbols_in(size for each in tensors for size in each.shape)
    in_strides = _symbols_in(stride for each in tensors for stride in each.strides or ())
    return bool(condition.free_symbols & (in_strides - in_shapes))


def _symbols_in(sizes: Iterable[Any]) -> set[Any]:
    return set().union(*(x.node.expr.free_symbols for x in sizes if isinstance(x, torch.SymInt)))


def _is_plain_equality(condition: Any) -> bool:
    """Whether it equates polynomials, or says that one is a multiple of a number."""
    if isinstance(condition, sympy.And):
        return any(map(_is_plain_equality, condition.args))
    if not isinstance(condition, sympy.Eq):
        return False
    sides = condition.args
    if sides[1] == 0 and type(sides[0]).__name__ == "Mod":
        sides = sides[0].args
    return not any(side.atoms(sympy.Function, sympy.core.function.Application) for side in sides)
