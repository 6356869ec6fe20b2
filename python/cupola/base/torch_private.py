"""Every private or experimental name of PyTorch's that Cupola uses.

PyTorch may change any of these without notice, so look here first when a new release fails. Each
is needed by all of 2.11 to 2.16, unless its comment names other releases.

A plain name is PyTorch's own object, so it costs a call nothing. A function imports for itself
whatever would bring in SymPy or Dynamo, which running a saved engine does without.
"""

import copy
import functools
import importlib
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import _meta_registrations, fx, nn
from torch._decomp import decompositions
from torch._decomp import get_decompositions as get_decompositions
from torch._guards import active_fake_mode as active_fake_mode
from torch._guards import detect_fake_mode as detect_fake_mode
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch._subclasses import FakeTensor as FakeTensor
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode as get_proxy_mode
from torch.nn.modules import module as nn_module
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

from cupola.base.patch import patched

_torch: Any = torch  # Its stubs lack some of these names.

# Trees of tensors

pytree = _pytree
deregister_pytree_node = _pytree._deregister_pytree_node


def register_mapping(cls: Any) -> None:
    """With Python's pytrees alone, so that `deregister_pytree_node` undoes it."""
    _pytree._private_register_pytree_node(
        cls,
        lambda table: (list(table.values()), list(table)),
        lambda values, keys: cls(dict(zip(keys, values, strict=True))),
        flatten_with_keys_fn=lambda table: (
            [(_pytree.MappingKey(key), value) for key, value in table.items()],
            list(table),
        ),
    )


def serializable_classes() -> list[Any]:
    """The containers that `torch.export.save` has names for."""
    named = _pytree.SUPPORTED_SERIALIZED_TYPES.items()
    unnamed = _pytree.NO_SERIALIZED_TYPE_NAME_FOUND
    return [cls for cls, node in named if node.serialized_type_name != unnamed]


# Tensors and modules

version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
buffers_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
parameters_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
children_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
forward_hooks_of: Callable[[nn.Module], tuple[dict[int, Any], dict[int, Any]]] = (
    operator.attrgetter("_forward_hooks", "_forward_pre_hooks")
)
global_forward_hooks = nn_module._global_forward_hooks
global_forward_pre_hooks = nn_module._global_forward_pre_hooks
global_buffer_hooks = nn_module._global_buffer_registration_hooks
base_of: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")
is_functorch_wrapper = _torch._C._functorch.is_functorch_wrapped_tensor  # As under `vmap`.
any_requires_grad: Callable[..., bool] = _torch._C._any_requires_grad
MODULE_TABLES = ("_modules", "_parameters", "_buffers")  # In a module's `__dict__`.
CONVERT_MODULE = "_apply"  # The method that `to`, `half` and the like come down to.
RECURRENT_WEIGHTS = "_flat_weight"  # How the names of a recurrent layer's lists of them begin.


def storage_key(tensor: torch.Tensor) -> int:
    """What the tensors of one storage have in common while it lives, even if they are fake."""
    while is_functorch_wrapper(tensor):
        tensor = _torch._C._functorch.get_unwrapped(tensor)
    return int(tensor.untyped_storage()._cdata)


def replace_children(module: nn.Module, children: dict[str, Any]) -> None:
    """Gives a shallow copy of a module a table of its own."""
    module._modules = children


def share_tensors(module: nn.Module, source: nn.Module) -> None:
    """Gives a module the very tables of another's submodules, parameters and buffers."""
    names = (*MODULE_TABLES, "_non_persistent_buffers_set")
    vars(module).update({name: vars(source)[name] for name in names})


def call_with_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """What `nn.Module.__call__` does, in a form that Dynamo traces into."""
    return module._call_impl(*args, **kwargs)  # type: ignore[no-untyped-call]


# Operators

schema_of: Callable[[OpOverload], torch.FunctionSchema] = operator.attrgetter("_schema")
overload_name_of: Callable[[OpOverload], str] = operator.attrgetter("_overloadname")
parse_schema = torch._C.parse_schema
has_dispatch_kernel = torch._C._dispatch_has_kernel
COMPOSITE_IMPLICIT = torch._C.DispatchKey.CompositeImplicitAutograd
set_grad_enabled = torch._C._set_grad_enabled  # As a node of Dynamo's graph has it.
enter_autocast, exit_autocast = _torch.amp._enter_autocast, _torch.amp._exit_autocast  # Likewise.
sym_sqrt = _torch._sym_sqrt


def unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """What a call of an op comes down to, which saves a frame of Python."""
    return function._op if type(function) is OpOverload else function


def has_composite_kernel(op: OpOverload) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op._name, COMPOSITE_IMPLICIT)


def call_composite(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Runs an op as the calls of other ops that C++ makes of it."""
    return op._op_dk(COMPOSITE_IMPLICIT, *args, **kwargs)


# Modes

dispatch_mode_count = torch._C._len_torch_dispatch_stack
no_autocast = torch._C._DisableAutocast
no_torch_function = torch._C.DisableTorchFunction
no_torch_dispatch = torch._C._DisableTorchDispatch
no_dispatch_modes: Callable[[], AbstractContextManager[Any]] = _disable_current_modes


def fake_tensors() -> Any:
    """A mode in which ops work out only their results' types, from real tensors too."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)


def current_tracer() -> Any:
    """What records the graph of the trace that is under way."""
    return get_proxy_mode().tracer  # type: ignore[union-attr]


def traced_node(value: object, tracer: Any) -> torch.fx.Node | None:
    """The node that gives a tensor, or a number that was read from one."""
    from torch.fx.experimental.proxy_tensor import get_proxy_slot

    if isinstance(value, torch.Tensor):
        return get_proxy_slot(value, tracer, None, lambda slot: slot.proxy.node)
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) and depends_on_data(value):
        return get_proxy_slot(value, tracer, None, lambda slot: slot.force().node)
    return None


RUN_BACKWARD = "_engine_run_backward"  # In `torch.autograd`: what `grad` and `backward` call.


def traces_above_autograd() -> bool:
    """As export does."""
    return bool(getattr(get_proxy_mode(), "pre_dispatch", False))


def trace_below_autograd(call: Callable[..., Any], fakes: Sequence[torch.Tensor]) -> fx.GraphModule:
    """`make_fx` on the tensors of an export that is under way, which sees nothing of it."""
    from torch.fx.experimental.proxy_tensor import make_fx

    # Export would leave these whole, whatever its table says.
    table: Any = get_decompositions([torch.ops.aten.mish_backward, torch.ops.aten.silu_backward])
    mode: Any = detect_fake_mode(fakes)
    with no_dispatch_modes(), mode, ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            stack.enter_context(_torch.overrides._pop_mode_temporarily())
        return make_fx(call, table, record_stack_traces=True)(*fakes)


def current_raw_stream(device: int) -> int:
    """Far faster than `torch.cuda.current_stream`."""
    return _torch._C._cuda_getCurrentRawStream(device)  # type: ignore[no-any-return]


def pause_gpu(cycles: int) -> None:
    """Queues a kernel that spins, on the current stream."""
    _torch.cuda._sleep(cycles)


# Dynamic sizes

assume: Callable[..., None] = torch._check


def size_oblivious() -> AbstractContextManager[Any]:
    return shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined,no-any-return]


def shape_environments_seen_by(see: Callable[[Any], None]) -> AbstractContextManager[None]:
    """`see` is given each one as it is made."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    def seen(initialize: Callable[..., None]) -> Callable[..., None]:
        def initialize_and_show(environment: Any, /, **settings: Any) -> None:
            initialize(environment, **settings)
            see(environment)

        return initialize_and_show

    return patched(ShapeEnv, "__init__", seen)


def start_sizes_at_one(environment: Any) -> None:
    from torch.utils._sympy.value_ranges import ValueRanges

    original = environment._default_value_range
    from_one = ValueRanges(1, original().upper)
    environment._default_value_range = lambda zero=False: original(zero) if zero else from_one


def answer_by(environment: Any, answer: Callable[[Any, Any], Any]) -> None:
    """`answer` is given each question on the inputs' sizes, and its value in this trace.

    Unless it returns None, the environment does no reasoning and records no guard.
    """
    original, known = environment.evaluate_expr, environment.backed_var_to_val.keys()

    def evaluate(expression: Any, value: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_ours = type(value) in (bool, int, float) and not environment._suppress_guards_tls()
        symbols = is_ours and expression.free_symbols
        found = answer(expression, value) if symbols and symbols <= known else None
        return original(expression, value, *args, **kwargs) if found is None else found

    environment.evaluate_expr, environment.cupola_answer = evaluate, answer


def answerer_of(environment: Any) -> Any:
    return getattr(environment, "cupola_answer", None)


def inputs_of(environment: Any) -> list[torch.Tensor]:
    """The fake tensors that export made of the arguments."""
    return [x.fake for x in environment.tracked_fakes if isinstance(x.fake, torch.Tensor)]


def forget_op_results(environment: Any) -> None:
    """An op whose results' types are cached asks nothing of its operands' sizes."""
    environment.fake_tensor_cache.clear()


@contextmanager
def fake_ops_run_by(call: Callable[..., Any]) -> Iterator[None]:
    """`call(run, op, args, kwargs)` wraps each op that export records, and each on fake tensors."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental import proxy_tensor

    def on_fakes(dispatch: Callable[..., Any]) -> Callable[..., Any]:
        return lambda mode, op, types, args=(), kwargs=None: call(
            lambda: dispatch(mode, op, types, args, kwargs), op, args, kwargs or {}
        )

    def recorded(record: Callable[..., Any]) -> Callable[..., Any]:
        def proxy_call(mode: Any, op: Any, is_whole: bool, args: Any, kwargs: Any) -> Any:
            run = functools.partial(record, mode, op, is_whole, args, kwargs)
            return call(run, op, args, kwargs) if is_whole else run()  # Else it may decompose.

        return proxy_call

    with (
        patched(FakeTensorMode, "dispatch", on_fakes),
        patched(proxy_tensor, "proxy_call", recorded),
    ):
        yield


def layouts_noted_by(wrap: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Wraps the function with which export notes each result's layout, for its `tensor_meta`."""
    from torch.fx.experimental import proxy_tensor

    return patched(proxy_tensor, "_extract_tensor_metadata", wrap)


def respell(size: Any, expression: Any) -> None:
    """Gives a new symbolic number another expression with the same value."""
    size.node._expr = expression


def depends_on_data(size: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return bool(free_unbacked_symbols(size))


def traced_values(environment: Any) -> dict[Any, Any]:
    """The value that each symbol of a shape environment had in its trace."""
    return environment.backed_var_to_val  # type: ignore[no-any-return]


def sym_eq(a: Any, b: Any) -> Any:
    from torch.fx.experimental.symbolic_shapes import sym_eq

    return sym_eq(a, b)


def data_dependent_error() -> type[Exception]:
    """What tracing raises where the model branches on a tensor's value."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return GuardOnDataDependentSymNode


def is_constraint_violation(error: Exception) -> bool:
    """Whether export found that a guard does not hold over a whole range."""
    from torch._dynamo.exc import UserError, UserErrorType

    return isinstance(error, UserError) and error.error_type is UserErrorType.CONSTRAINT_VIOLATION


def paired_with_dims(
    model: nn.Module, args: Any, kwargs: Any, shapes: Any
) -> list[tuple[Any, Any]]:
    """Each leaf of the arguments, with what `dynamic_shapes` says of it. Raises as export would."""
    from torch.export import dynamic_shapes as specs

    named, pairs = specs._combine_args(model, args, kwargs), []
    specs._check_dynamic_shapes(named, shapes)
    if shapes:
        tree = named if isinstance(shapes, dict) else type(shapes)(named.values())
        specs._tree_map_with_path(lambda _, *pair: pairs.append(pair), tree, shapes)
    return pairs


def sympy_functions() -> Any:
    """The module of the functions that PyTorch adds to SymPy's."""
    from torch.utils._sympy import functions

    return functions


# Export


def switches_unfrozen() -> AbstractContextManager[None]:
    """PyTorch's test helpers forbid the setting of `torch.backends` switches, even for a while."""
    return vars(_torch.backends.m)["__allow_nonbracketed_mutation"]()  # type: ignore[no-any-return]


@contextmanager
def partial_graphs_unprinted() -> Iterator[None]:
    """Export prints the graph so far to standard error when the model branches on data."""
    from torch.export import _trace

    vars(_trace)["print"] = lambda *args, **kwargs: None
    try:
        yield
    finally:
        vars(_trace).pop("print", None)


@contextmanager
def unguarded_pooling() -> Iterator[None]:
    """2.11 works out a pool's size by a floor division that branches on the remainder.

    Export would then hold every call to the parity of the example's height and width.
    """
    shape_rules = vars(_meta_registrations)
    original = {name: shape_rules[name] for name in {"div_rtn"} & shape_rules.keys()}
    shape_rules.update(dict.fromkeys(original, operator.floordiv))
    try:
        yield
    finally:
        shape_rules.update(original)


@contextmanager
def ranges_beside_keywords() -> Iterator[None]:
    """2.11 counts twice what goes to `**kwargs`, and then fails if any size is dynamic."""
    owner: Any = importlib.import_module("torch.export._trace")
    original = owner._get_range_constraints

    def by_position(model: Any, artifact: Any, args: Any, kwargs: Any, shapes: Any) -> Any:
        bound = owner._combine_args(model, args, kwargs)
        if not shapes or kwargs.keys() <= bound.keys():
            return original(model, artifact, args, kwargs, shapes)
        specs = dict(shapes) if isinstance(shapes, dict) else dict(zip(bound, shapes, strict=True))
        rest, _ = bound.popitem()
        specs |= specs.pop(rest, None) or {}
        given = {name: x for name, x in bound.items() if name not in kwargs} | kwargs
        in_order = (tuple(map(specs.get, given)),)
        return original(lambda *args: None, artifact, tuple(given.values()), {}, in_order)

    if not hasattr(owner, "_combine_args_for_tracing"):
        owner._get_range_constraints = by_position
    try:
        yield
    finally:
        owner._get_range_constraints = original


@contextmanager
def recurrent_layers_run_by(run: Callable[..., Any]) -> Iterator[None]:
    """`run` stands in for the function that unrolls a recurrent layer, and is given it first."""
    owner: Any = decompositions
    unroll = owner._rnn_helper
    owner._rnn_helper = lambda *arguments: run(unroll, *arguments)
    try:
        yield
    finally:
        owner._rnn_helper = unroll


ASSERTIONS = (_torch.ops.aten._assert_async.default, _torch.ops.aten._assert_async.msg)
LINALG_CHECK = _torch.ops.aten._linalg_check_errors.default


@contextmanager
def assertions_kept() -> Iterator[None]:
    """PyTorch takes an assertion with no message for dead code, and a branch that only asserts."""
    kept: set[Any] = _torch.fx.node._side_effectful_functions
    added = {*ASSERTIONS, _torch.ops.higher_order.cond} - kept
    kept |= added
    try:
        yield
    finally:
        kept -= added


def sizes_from_data_start_at_zero() -> AbstractContextManager[None]:
    """A fake implementation that uses this deprecated method promises a size of at least 2."""
    from torch._library.fake_impl import FakeImplCtx

    return patched(FakeImplCtx, "create_unbacked_symint", lambda _: FakeImplCtx.new_dynamic_size)


def unique_gives_indices() -> AbstractContextManager[None]:
    """2.11 traces the inverse and the counts of `unique` in the dtype of its values."""
    from torch._subclasses import fake_impls

    def mended(unique: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            values, *rest = unique(*args, **kwargs)
            return values, *(x.new_empty(x.shape, dtype=torch.int64) for x in rest)

        return run

    return patched(fake_impls, "_unique", mended)


@contextmanager
def linalg_checks_kept() -> Iterator[None]:
    """2.11 takes the op that raises for a singular matrix, and the like, for dead code."""
    from torch._higher_order_ops import effects
    from torch._library.effects import EffectType

    before = effects._get_effect(LINALG_CHECK)
    effects._register_effectful_op(LINALG_CHECK, EffectType.ORDERED)
    try:
        yield
    finally:
        effects._register_effectful_op(LINALG_CHECK, before)


def without_effect_tokens(program: ExportedProgram) -> ExportedProgram:
    from torch.export._remove_effect_tokens_pass import _remove_effect_tokens

    return _remove_effect_tokens(program)


def copy_sharing_tensors(program: ExportedProgram) -> ExportedProgram:
    """A program with a graph and tables of its own."""
    twin = copy.copy(program)
    twin._graph_module = copy.deepcopy(program.graph_module)
    twin._state_dict, twin._constants = dict(program.state_dict), dict(program.constants)
    return twin


def guards_kept_as_text(program: ExportedProgram) -> list[str]:
    """What export assumed of sizes, as Python expressions, if nothing else is left of that.

    So it is with a program that was read from a file.
    """
    texts, spell = program._guards_code, _torch.export.exported_program._convert_guards_to_code
    alive = set(spell(program.graph_module)) if texts else set()
    return [text for text in texts if text not in alive]


def module_of(program: ExportedProgram) -> nn.Module:
    """`program.module()`, without the guards that it would run from a file's text."""
    twin = copy.copy(program)
    twin._guards_code = []
    return twin.module()


def aoti_package(program: ExportedProgram, path: str) -> str:
    from torch._inductor import aoti_compile_and_package

    return aoti_compile_and_package(program, package_path=path)


def load_pt2(path: Any) -> Any:
    from torch.export.pt2_archive._package import load_pt2

    return load_pt2(path)


# Triton


def triton_ops() -> Iterator[tuple[OpOverload, list[tuple[Any, str]], Callable[..., Any]]]:
    """Each `triton_op` that on a GPU does just what its body does.

    With it come the attributes that its calls go through, each with its owner, and that body.
    """
    from torch._library import custom_ops, triton

    overrides = (_torch._C.DispatchKey.CUDA, _torch._C.DispatchKey.AutocastCUDA)
    for name in triton.triton_ops_to_kernels.keys() & custom_ops.OPDEFS.keys():
        definition = custom_ops.OPDEFS[name]
        op = definition._opoverload
        if not any(torch._C._dispatch_has_kernel_for_dispatch_key(name, x) for x in overrides):
            yield op, [(op, "_op"), (op.overloadpacket, "_op")], definition._init_fn


def wrap_triton_skipped() -> AbstractContextManager[None]:
    """On this thread, `wrap_triton` gives the kernel itself."""
    from torch._library.triton import set_wrap_triton_enabled

    return set_wrap_triton_enabled(False)


def wrapped_triton_launch() -> type:
    """The class of the higher-order op that `wrap_triton` and Dynamo make of a launch."""
    from torch._higher_order_ops.triton_kernel_wrap import TritonKernelWrapperMutation

    return TritonKernelWrapperMutation


def wrapped_triton_kernel(call: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """From that op's keywords: the kernel, and those of its arguments that no graph can hold."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table as table

    return table.get_kernel(call["kernel_idx"]), table.get_constant_args(call["constant_args_idx"])


# TorchScript, which PyTorch is dropping piece by piece

is_jit_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", bool)
script_object_of: Callable[[Any], Any] = operator.attrgetter("_c")


def has_script_object(module: Any) -> bool:
    return hasattr(module, "_c")


def script_method(module: Any, name: str) -> Any:
    return module._c._get_method(name)


def script_method_names(module: Any) -> list[str]:
    return list(module._c._method_names())


def script_attributes(module: Any) -> list[tuple[str, Any]]:
    """Those of a module and of all below it, which C++ holds, without the modules themselves."""
    held = _torch._C._jit_debug_module_iterators(module._c)["named_attributes_r"]
    return [pair for pair in held if not isinstance(pair[1], torch._C.ScriptModule)]


def script_loader() -> Callable[..., Any] | None:
    """`torch.jit.load`, which 2.16 has only here. None if the release has dropped it."""
    try:
        from torch.jit._serialization import load
    except ImportError:
        return None
    return load


# Dynamo


def _owner_source(placeholder: fx.Node) -> Any:
    from torch._dynamo.source import UnspecializedParamBufferSource

    source: Any = getattr(placeholder, "_dynamo_source", None)
    while source is not None and not isinstance(source, UnspecializedParamBufferSource):
        source = getattr(source, "base", None)
    return source and source.base


def is_module_tensor(placeholder: fx.Node) -> bool:
    """Whether Dynamo found a graph's argument among a module's parameters or buffers."""
    return _owner_source(placeholder) is not None


def owner_of(placeholder: fx.Node) -> Any:
    """That module. It can be found only while Dynamo calls its back end."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    frame = InstructionTranslator.current_tx().output.root_tx
    return _owner_source(placeholder).get_value({"G": frame.f_globals, "L": frame.f_locals}, {}, {})


def modules_being_called() -> list[nn.Module]:
    """On this thread, the outermost first, from any that `torch.compile` wraps."""
    from torch._dynamo import OptimizedModule

    found: list[nn.Module] = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is nn.Module._call_impl.__code__:
            module = frame.f_locals["self"]
            if isinstance(module, OptimizedModule):
                return [module._orig_mod, *found]
            found.insert(0, module)
    return found


def register_backend(backend: Callable[..., Any], name: str) -> None:
    """Takes the name over from any back end that has it."""
    from torch._dynamo.backends import registry

    registry._COMPILER_FNS.pop(name, None)
    registry.register_backend(backend, name)


def import_dynamo() -> None:
    importlib.import_module("torch._dynamo")
