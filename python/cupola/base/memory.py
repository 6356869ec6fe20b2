"""How tensors lie in memory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch.utils.dlpack import from_dlpack

from cupola.errors import raise_if_out_of_memory


def dtype_name(dtype: torch.dtype) -> str:
    """As an attribute of `torch`."""
    return str(dtype).removeprefix("torch.")


def dense(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """Row-major and aligned on `device`, with no pending negation. Copied only if need be."""
    tensor = tensor.detach().resolve_neg().resolve_conj().to(device).contiguous()
    # A tensor that is mapped from a safetensors file may lie at any address.
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor


def as_reals(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor as an engine stores it, with a last axis for the two parts."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_bytes(tensor: torch.Tensor, device: torch.device | str = "cpu") -> torch.Tensor:
    flat = dense(tensor, device).view(-1)
    return flat.as_strided(flat.shape, [1]).view(torch.uint8)  # A lone element has any stride.


def from_bytes(data: object, dtype: str, shape: Sequence[int]) -> torch.Tensor:
    """The inverse of `as_bytes`, from any array on the CPU."""
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    as_bytes(tensor).copy_(from_dlpack(data))
    return tensor


def fill(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`copy_`, and a wait for it, since the next call of a module may come on another stream."""
    tensor.copy_(source)
    if tensor.is_cuda and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream(tensor.device).synchronize()
    return tensor


def own_copy(
    tensor: torch.Tensor, device: torch.device | str, strides: Sequence[int] | None = None
) -> torch.Tensor:
    """A copy that may be written to in or out of inference mode, and used at once on any stream.

    It has `strides`, if those give each element a place of its own, and is otherwise row-major.
    """
    try:
        with torch.inference_mode(False), torch.no_grad():
            if strides is not None and _are_disjoint(tensor.shape, strides):
                copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)
            else:
                copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
            return fill(copy, tensor)
    except torch.OutOfMemoryError as error:
        raise_if_out_of_memory(error)
        raise


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is neither sparse nor of a subclass, other than a parameter."""
    return tensor.layout == torch.strided and type(tensor.data) is torch.Tensor


def identity(tensor: torch.Tensor) -> object:
    """What tied weights have in common."""
    if not is_plain(tensor) or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def strided_copy(tensor: torch.Tensor, device: str | None = None) -> torch.Tensor:
    """A copy with the same strides, whatever gaps or overlaps they make."""
    if tensor.layout != torch.strided or is_dense(tensor):
        return tensor.detach().to(device=device, copy=True)
    start, end = _span(tensor)
    span = tensor.detach().as_strided([(end - start) // tensor.element_size()], [1])
    return span.to(device=device, copy=True).as_strided(tensor.shape, tensor.stride())


def laid_out(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """A copy with these strides. An axis whose stride is 0 repeats its first slice."""
    copy = tensor.new_empty_strided(tensor.shape, strides)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct] = tensor[distinct]
    return copy


def resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Cropped or repeated, so that it holds only values that it had."""
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if old != new:
            tensor = tensor.index_select(axis, torch.arange(new, device=tensor.device) % old)
    return tensor


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it has neither gaps nor repeats, in whatever order its axes lie."""
    return tensor.permute(tensor.dim_order()).is_contiguous()


def find_overlap(tensors: Sequence[torch.Tensor], written: Iterable[int]) -> tuple[int, int] | None:
    """The index of a written tensor, and of another whose span of bytes meets its span."""
    neighbours = defaultdict(list)
    storages = [x.untyped_storage().data_ptr() if x.layout == torch.strided else 0 for x in tensors]
    for index, storage in enumerate(storages):
        neighbours[storage].append(index)
    for index in written:
        for other in neighbours[storages[index]]:
            if other != index and storages[index]:
                (start, end), (other_start, other_end) = (
                    _span(tensors[index]),
                    _span(tensors[other]),
                )
                if max(start, other_start) < min(end, other_end):
                    return index, other
    return None


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    count = 1 + sum((size - 1) * stride for size, stride in axes) if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + count * tensor.element_size()


def _are_disjoint(shape: Sequence[int], strides: Sequence[int]) -> bool:
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if stride < 0 or (size > 1 and stride <= reach):
            return False
        reach += (size - 1) * stride
    return True
