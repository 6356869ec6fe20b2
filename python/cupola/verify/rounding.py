"""Runs an eager model with less rounding than it has, or with more.

Both work on each ATen call as it comes, so the model is never copied and never changed.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from cupola.base.float8 import FLOAT8
from cupola.base.torch_private import OpOverload, TorchDispatchMode, pytree, schema_of
from cupola.lower.experts import GROUPED_PRODUCTS
from cupola.options import TF32

_MATMULS = {"addbmm", "addmm", "baddbmm", "bmm", "einsum", "linear", "matmul", "mm", "tensordot"}
_RECURRENT = {"gru", "lstm", "rnn_relu", "rnn_tanh"}
_SUMS = {
    *("addmv", "batch_norm", "cumsum", "dot", "group_norm", "instance_norm", "layer_norm"),
    *("linalg_vector_norm", "log_softmax", "logsumexp", "mean", "mv", "rms_norm", "softmax"),
    *("std", "sum", "var"),
}
_CHOICES = {"argmax", "argmin", "argsort", "kthvalue", "max", "median", "min", "sort", "topk"}
_QUANTIZERS = ("quantize_", "fake_quantize_")
_NARROW_PRODUCTS = ("_scaled_mm", "_weight_int")
_SPREAD_OF_SUMS = 1e-5  # How far long float32 sums differ when their order does.
_FUSED_LAYERS = {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"}


def grain(dtype: torch.dtype) -> float:
    """Four times the most that one rounding can change a number, relative to that number."""
    return 2 * torch.finfo(dtype).eps


@contextmanager
def widened(
    model: nn.Module, dtype: torch.dtype, written: Iterable[torch.Tensor], tf32: TF32
) -> Iterator[None]:
    """Computes every float in `dtype`. A weight is widened only while an op reads it.

    `written` are the tensors that the call writes to. Wide twins stand in for them.
    """
    # A recurrent layer checks in Python that its input has the dtype of its weights.
    recurrent = [vars(each) for each in model.modules() if isinstance(each, nn.RNNBase)]
    try:
        for attributes in recurrent:
            attributes["check_input"] = lambda *_: None
        with _Widened(dtype, written, tf32):
            yield
    finally:
        for attributes in recurrent:
            attributes.pop("check_input", None)


class _Widened(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self, dtype: torch.dtype, written: Iterable[torch.Tensor], tf32: TF32) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtype, self._tf32 = dtype, tf32
        with torch.inference_mode(False):  # A view of a normal tensor must be normal too.
            self._twins = {_place_of(x): self._widen(x.detach()) for x in written}

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = op.overloadpacket.__name__
        if self._twins:
            args = pytree.tree_map_only(torch.Tensor, self._twin, args)
        # A view of a weight stays narrow until it is read, and a write needs its own target.
        is_alias = op.is_view or schema_of(op).is_mutable
        kept, rest = (args[:1], args[1:]) if is_alias else ((), args)
        rest, kwargs = pytree.tree_map(self._widen, (rest, kwargs or {}))
        if self._dtype == torch.float32 and self._would_use_tf32(name):
            # PyTorch's switches belong to all threads, so float64 is the way around TF32.
            args = _converted((*kept, *rest), torch.float32, torch.float64)
            return _converted(op(*args, **kwargs), torch.float64, torch.float32)
        return op(*kept, *rest, **kwargs)

    def _twin(self, tensor: torch.Tensor) -> Any:
        return self._twins.get(_place_of(tensor), tensor) if _is_plain(tensor) else tensor

    def _widen(self, value: Any) -> Any:
        dtype = value.dtype if isinstance(value, torch.Tensor) else value
        if not isinstance(dtype, torch.dtype) or not (dtype.is_floating_point or dtype.is_complex):
            return value
        if dtype in FLOAT8:  # Rounding to it is part of what the model computes.
            return value
        wide = torch.promote_types(dtype, self._dtype)
        return value.to(wide) if isinstance(value, torch.Tensor) else wide

    def _would_use_tf32(self, name: str) -> bool:
        if name in _MATMULS:
            return self._tf32.matmul
        if name in _RECURRENT:
            return self._tf32.recurrent
        return self._tf32.convolution and name.startswith("conv")


class Shaken(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Changes each sum and product at random by up to a `grain`, and breaks ties at random.

    With `narrow`, a float32 product is shaken as if it and its operands had that dtype.

    Attributes:
        is_defined: False once two updates have overwritten one element, as either may win.
    """

    def __init__(self, narrow: torch.dtype | None, device: torch.device, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_defined = True
        self._narrow = narrow
        self._generator = torch.Generator(device).manual_seed(seed)

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        self.is_defined &= not _overwrites_twice(op, args, kwargs)
        if schema_of(op).is_mutable:
            return op(*args, **kwargs)
        if name in _CHOICES and self._can_shake(args[0]):
            return self._choose(op, args, kwargs)
        is_cast_to_fp8 = any(each in FLOAT8 for each in _dtypes_among(args, kwargs))
        if (name.startswith(_QUANTIZERS) or is_cast_to_fp8) and args and self._can_shake(args[0]):
            # What lies this near to a tie may round either way.
            noise = self._uniform(args[0], 1 - _SPREAD_OF_SUMS, 1 + _SPREAD_OF_SUMS)
            return op(args[0] * noise, *args[1:], **kwargs)
        is_product = name.startswith("conv") or name in _MATMULS | _RECURRENT | _FUSED_LAYERS
        if (
            is_product
            or name.startswith(_NARROW_PRODUCTS)
            or str(op) in GROUPED_PRODUCTS
            or name == "scaled_dot_product_attention"
        ):
            if self._narrow:  # A fourth operand would be a mask or a setting.
                args = [*(self._shake(x, self._narrow) for x in args[:3]), *args[3:]]
            return pytree.tree_map(lambda x: self._shake(x, self._narrow), op(*args, **kwargs))
        result = op(*args, **kwargs)
        return pytree.tree_map(self._shake, result) if name in _SUMS else result

    def _choose(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The values that the op gives, with the indices that it gives for a shaken operand."""
        x, limits = args[0], torch.finfo(args[0].dtype)
        apart = self._shake(x.clamp(limits.min / 2, limits.max / 2))
        apart = apart + limits.tiny * self._uniform(x, -1, 1)
        return pytree.tree_map(
            lambda plain, shaken: plain if plain.is_floating_point() else shaken,
            op(*args, **kwargs),
            op(apart, *args[1:], **kwargs),
        )

    def _shake(self, x: Any, narrow: torch.dtype | None = None) -> Any:
        if not self._can_shake(x):
            return x
        most = grain(narrow if narrow and x.dtype == torch.float32 else x.dtype)
        return x * self._uniform(x, 1 - most, 1 + most)

    def _can_shake(self, x: Any) -> bool:
        is_float = isinstance(x, torch.Tensor) and _is_plain(x) and x.is_floating_point()
        return is_float and x.dtype not in FLOAT8 and x.device.type == self._generator.device.type

    def _uniform(self, like: torch.Tensor, low: float, high: float) -> torch.Tensor:
        wide = torch.promote_types(like.dtype, torch.float32)
        drawn = torch.empty_like(like, dtype=wide).uniform_(low, high, generator=self._generator)
        return drawn.to(like.dtype)


def _dtypes_among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.dtype]:
    return [each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype)]


def _overwrites_twice(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    name = op.overloadpacket.__name__.rstrip("_")
    if name not in ("index_copy", "index_put", "scatter") or not torch.is_tensor(args[-1]):
        return False
    if "reduce" in kwargs or kwargs.get("accumulate"):
        return False
    hits = torch.zeros_like(args[0], dtype=torch.int32)
    if name == "index_put":
        torch.ops.aten.index_put_(hits, args[1], hits.new_ones(()), True)
    elif name == "index_copy":
        hits.index_add_(args[1], args[2], hits.new_ones(args[3].shape))
    else:
        hits.scatter_add_(args[1], args[2], hits.new_ones(args[2].shape))
    return bool((hits > 1).any())


def _converted(tree: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda x: x.to(new) if x.dtype == old else x, tree)


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _place_of(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
