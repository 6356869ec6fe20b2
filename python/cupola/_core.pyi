"""The C++ core. Private: only this package calls it."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

__version__: str

class Size:
    """A symbolic integer. Any result that is a constant comes back as an int."""

    @staticmethod
    def symbol(name: str, min: int, max: int | None) -> Size | int: ...
    @staticmethod
    def index(name: str, extent: Size | int) -> Size: ...
    @staticmethod
    def min(a: Size | int, b: Size | int) -> Size | int: ...
    @staticmethod
    def max(a: Size | int, b: Size | int) -> Size | int: ...
    @staticmethod
    def is_less(a: Size | int, b: Size | int) -> bool:
        """True only if that can be proved."""
    @property
    def range(self) -> tuple[int, int]: ...
    def formula(self) -> Any: ...
    def depends_on(self, symbol: Size) -> bool: ...
    def evaluate(self, bindings: Mapping[str, int]) -> int: ...
    def join_digits(self) -> Size | int: ...
    def __add__(self, other: Size | int) -> Size | int: ...
    def __radd__(self, other: int) -> Size | int: ...
    def __sub__(self, other: Size | int) -> Size | int: ...
    def __rsub__(self, other: int) -> Size | int: ...
    def __mul__(self, other: Size | int) -> Size | int: ...
    def __rmul__(self, other: int) -> Size | int: ...
    def __floordiv__(self, other: Size | int) -> Size | int: ...
    def __rfloordiv__(self, other: int) -> Size | int: ...
    def __mod__(self, other: Size | int) -> Size | int: ...
    def __rmod__(self, other: int) -> Size | int: ...

class Rounding:
    """How the readers of a value see it: src/passes/fake_quantize.h has the meanings."""

    def __init__(
        self,
        value: int,
        axis: int,
        dtype: str | None,
        scale: int | None,
        smoothing: int | None,
        weights: str | None,
        group: int,
        mean: int | None,
        is_table: bool,
    ) -> None: ...

class Graph:
    """The IR, as docs/ir.md describes it. A value is an int, and a dtype is "f16" or the like."""

    outputs: list[int]

    def add(
        self,
        op: str,
        operands: Sequence[int] = (),
        attributes: Mapping[str, int | float | str | Sequence[Size | int]] = {},
        dtype: str = "f32",
        shape: Sequence[Size | int] = (),
    ) -> int:
        """Appends a node. `dtype` and `shape` count only where the op declares them."""
    def set_origin(self, module: str, source: str) -> None:
        """Says where the nodes added from now on came from."""
    def dtype(self, value: int) -> str: ...
    def shape(self, value: int) -> list[Size | int]: ...
    def padded(self, sizes: Mapping[str, int]) -> Graph:
        """With a bound for each size that a `prefix` counts, unless that is huge at `sizes`."""
    def fake_quantized(self, roundings: Sequence[Rounding]) -> Graph: ...

class Folded:
    """What an engine's recipe has made of a state_dict."""

class WeightPool:
    """Its engines hold each weight once. They must be refitted together, between calls."""

class Engine:
    @property
    def device(self) -> str | None:
        """Where it is loaded: "cpu", "cuda:0", or None if its target is not in this machine."""
    @property
    def size_binder(self) -> SizeBinder: ...
    def describe(self) -> str:
        """JSON of its `target`, `memory`, `steps` and more, at the `usual` sizes."""
    @property
    def state_keys(self) -> dict[str, tuple[str, list[int]]]:
        """What `fold` reads, each with its dtype as PyTorch names it, and its shape."""
    def fold(self, weights: Mapping[str, Any]) -> Folded:
        """Runs the recipe on dense CPU arrays, or raises InputError. Changes nothing."""
    def rebuilt(self, weights: Mapping[str, Any]) -> Engine | None:
        """Compiles it again, for weights that `fold` refuses. None if its file predates that."""
    @property
    def writes_inputs(self) -> bool: ...
    @property
    def is_captured(self) -> bool:
        """Whether a caller has captured one of its calls in a CUDA graph."""
    def refit(self, folded: Folded) -> None:
        """Takes new weights in place, once the calls in flight are done."""
    def copy(self, folded: Folded | None = None, pool: WeightPool | None = None) -> Engine:
        """An engine with the same plan, and weights that it shares only with those of `pool`."""
    def as_live(self, device: str, orders: Mapping[str, Sequence[int]]) -> Engine:
        """One with the same plan that reads its `state_keys` from tensors that a `Runner` is given.

        Those in `orders` are given permuted so. It cannot be saved, but its `copy` can.
        """
    @property
    def live_weights(self) -> list[str]: ...

def save_file(path: os.PathLike[str] | str, data: bytes) -> None:
    """Replaces the file whole, or leaves it as it was."""

class Bundle:
    """What one file holds."""

    def __init__(
        self,
        engines: Sequence[Engine],
        front: str,
        tensors: Mapping[str, Any] = {},
        in_pytorch: Sequence[str] = (),
    ) -> None:
        """`front` is the caller's own JSON, and `tensors` are its dense CPU arrays.

        `in_pytorch` names the ops that no engine runs, for the C++ API to refuse.
        """
    @property
    def engines(self) -> list[Engine]: ...
    @property
    def front(self) -> str: ...
    @property
    def tensors(self) -> dict[str, Any]:
        """New copies, for `from_dlpack`."""
    @property
    def version(self) -> int:
        """The format of the file that it came from."""
    def save(self, path: os.PathLike[str] | str) -> None: ...
    def to_bytes(self) -> bytes: ...
    @staticmethod
    def load(source: os.PathLike[str] | str | bytes, device: str | None) -> Bundle:
        """`device` is "cpu", "cuda:0" or "none". By default it is of the kind built for."""

class ArrayRunner:
    """Calls an engine on DLPack arrays, without PyTorch, and waits for the results."""

    def __init__(self, engine: Engine) -> None: ...
    def __call__(self, *inputs: object) -> tuple[Any, ...]:
        """The outputs that overwrite no input, for `from_dlpack`."""

class TensorWatch:
    """Tells whether tensors are the same objects as before, and lie as and where they did."""

    def __init__(self, tensors: Sequence[torch.Tensor], counts_writes: bool) -> None:
        """With `counts_writes`, a write that PyTorch counts is a change too."""
    def matches(self, tensors: Sequence[torch.Tensor]) -> bool: ...

class ObjectWatch:
    """Tells whether objects refer to the same others as before. It keeps none alive."""

    def __init__(self, objects: list[object], referents: list[object]) -> None:
        """Adds those others to `referents`. Both lists must outlive it, unchanged."""
    def matches(self) -> bool: ...

class SizeBinder:
    """Finds the dynamic sizes in the shapes of a call's inputs."""

    def __init__(self, names: Sequence[str], shapes: Sequence[Sequence[Size | int]]) -> None: ...
    def bind(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """Raises `InputError` if one does not fit. Static inputs at the end may be left out."""

class Gate:
    """Lets in many calls at once, or one change of weights."""

    def call(self, work: Callable[..., Any], /, *arguments: object) -> Any: ...
    def change(self, work: Callable[[], None], /) -> None: ...

class Runner:
    """Calls an engine on PyTorch's current stream, with every check.

    Outputs that overwrite an input are left out, here and in the results.
    """

    def __init__(
        self,
        engine: Engine,
        outputs: Sequence[torch.Tensor],
        scratch: torch.Tensor,
        live: Sequence[torch.Tensor] = (),
    ) -> None:
        """Results and the arena are the `new_empty` of these tensors; `scratch` is uint8.

        `live` are the engine's `live_weights`, dense and aligned. It keeps only their addresses.
        """
    def __call__(self, *inputs: object) -> tuple[torch.Tensor, ...]: ...
    def capture(self, stream: int, /, *inputs: object) -> tuple[torch.Tensor, ...]:
        """A call within a capture, for a graph that will be replayed on `stream` alone."""
    def check_faults(self) -> None:
        """Raises `InputError`, as a call would, if an earlier one met an index out of range."""
    def profile(self, *inputs: object) -> str:
        """The engine's description at these sizes, with a `profile`. It may write to the inputs."""

def compile(
    graph: Graph,
    weights: Mapping[str, torch.Tensor],
    *,
    state_keys: Sequence[str],
    input_names: Sequence[str],
    usual: Mapping[str, int],
    device: str | None,
    target: str | None,
    precision: str | None,
    level: int,
    progress: Callable[[str, int, int], None],
    without: Sequence[str] = (),
    is_live: bool = False,
    code: dict[str, bytes] = {},
    shares_weights: bool = False,
) -> Engine:
    """Builds an engine on `device`, or else for the architecture `target`.

    `weights` are dense CPU tensors, of which `state_keys` are in the model's state_dict. The
    engine keeps none of them. `precision` is "f16" or "bf16". `progress` is given a stage's name,
    the work done and its total, and may raise. With `is_live` it is planned for `as_live`, and is
    on no device until then.
    """

def optional_rewrites() -> list[str]:
    """The rewrites that can change rounding, in their order. `compile` skips those in `without`."""

def kernels_compiled() -> int:
    """How many kernels this process has asked NVRTC or the kernel cache for."""

# What the core would use of CUDA. Each raises DeviceError, which says what to install.
def check_driver() -> None: ...
def nvrtc_path() -> os.PathLike[str]: ...
def cublaslt_path() -> os.PathLike[str]: ...
def cudnn_path() -> os.PathLike[str]: ...
def cufft_path() -> os.PathLike[str]: ...

# Single stages of the compiler, for its tests.
def run_pass(
    name: str, graph: Graph, weights: Mapping[str, torch.Tensor] = {}, precision: str | None = None
) -> Graph: ...
def fold_constants(graph: Graph) -> tuple[Graph, Graph]: ...
def fuse(graph: Graph) -> list[Graph]: ...
def scalar_program(region: Graph) -> str: ...
