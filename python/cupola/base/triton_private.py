"""Every private name of Triton's that Cupola uses. Each is the same from 3.6 to 3.9.

Only a process that has imported Triton imports this.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.autotuner import Autotuner as Autotuner
from triton.runtime.jit import JITFunction as JITFunction
from triton.runtime.jit import create_function_from_signature

_WARP = 32
_LOADS = ("tt.load", "tt.descriptor_load", "tt.descriptor_gather")
_WRITES_AND_GIVES = ("tt.atomic_", "tt.call", "tt.elementwise_inline_asm", "tt.extern_elementwise")
_HAND_ON = ("scf.yield", "scf.condition")
_ONLY_LOOK = ("tt.print", "tt.assert", "llvm.intr.assume")


def compile_kernel(
    kernel: Any, arguments: Mapping[str, Any], options: Mapping[str, Any], architecture: str
) -> tuple[Any, dict[str, Any]]:
    """What a launch would compile, with no need of a GPU, and the type of each argument."""
    target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), _WARP)
    backend = make_backend(target)
    keywords = {"debug": kernel.debug or triton.knobs.runtime.debug, **options}
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    parsed, types, constants, hints = kernel._pack_args(
        backend, keywords, *bind(**arguments, **keywords)
    )
    source = ASTSource(kernel, types, constants, hints)
    return triton.compile(source, target, vars(parsed)), types


def written_arguments(compiled: Any) -> set[int] | None:
    """The positions, among those that are passed at a launch, of the pointers that it may write.

    None if the kernel makes a pointer from an integer, and so might reach any memory.
    """
    context = ir.context()
    ir.load_dialects(context)
    make_backend(compiled.metadata.target).load_dialects(context)
    (path,) = (x for name, x in compiled.metadata_group.items() if name.endswith(".ttir"))
    module = ir.parse_mlir_module(path, context)
    flow = _Flow()
    module.walk(flow.visit)
    if flow.makes_pointers:
        return None
    entry, written = module.get_function(module.get_entry_func_name()), flow.written()
    return {i for i in range(entry.get_num_args()) if entry.args(i).id() in written}


class _Flow:
    """Which values each may have been made from. An op is visited after those in its regions."""

    def __init__(self) -> None:
        self.makes_pointers = False
        self._sources: dict[int, list[int]] = defaultdict(list)
        self._stored_to: list[int] = []
        self._lists: dict[int, list[list[int]]] = defaultdict(list)  # That cross a region's edge.

    def visit(self, op: Any) -> None:
        name, block = op.get_name(), op.get_block()
        operands = [op.get_operand(i).id() for i in range(op.get_num_operands())]
        results = [op.get_result(i).id() for i in range(op.get_num_results())]
        self.makes_pointers |= name == "tt.int_to_ptr"
        if name in _HAND_ON:
            arguments = [block.get_argument(i).id() for i in range(block.get_num_arguments())]
            self._lists[block.get_parent().id()] += [arguments, operands]
        elif name.startswith("scf."):
            regions = (op.get_region(i).id() for i in range(op.get_num_regions()))
            self._join([operands, results, *(x for each in regions for x in self._lists[each])])
        elif name.startswith(_WRITES_AND_GIVES) or not (results or name in _ONLY_LOOK):
            self._stored_to += operands
        elif name not in _LOADS:
            for result in results:
                self._sources[result] += operands

    def written(self) -> set[int]:
        found, pending = set[int](), list(self._stored_to)
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                pending += self._sources[value]
        return found

    def _join(self, lists: Sequence[list[int]]) -> None:
        """What a loop or a branch carries has one place in each of its lists, from the end."""
        for place in range(1, max(map(len, lists)) + 1):
            same = [each[-place] for each in lists if len(each) >= place]
            for value in same:
                self._sources[value] += same


def tuning_key(tuner: Any, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
    """What an autotuner's `cache` knows a call by."""
    own = {name: x for name, x in arguments.items() if name in tuner.arg_names}
    dtypes = (str(x.dtype) for x in own.values() if hasattr(x, "dtype"))
    return (*(own[name] for name in tuner.keys if name in own), *dtypes)


def leaves(value: Any, types: Any) -> Iterator[tuple[Any, str]]:
    """The parts of an argument that are passed at a launch, each with its type."""
    if isinstance(types, tuple):
        for pair in zip(value, types, strict=True):
            yield from leaves(*pair)
    elif types != "constexpr":
        yield value, types
