"""Sees the writes that PyTorch does not count, such as those through `.data` or a NumPy view."""

from collections.abc import Iterable, Iterator

import torch

from cupola.base import memory
from cupola.base.torch_private import storage_key


class Contents:
    """A copy of the bytes of some tensors' storages."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        distinct = {storage_key(x): x for x in tensors if memory.is_plain(x) and not x.is_meta}
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for x in distinct.values():
            view = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
            by_device.setdefault(x.device, []).append(view)
        self._views = list(by_device.values())
        self._known, self._is_written = list(self._read()), False

    def matches(self) -> bool:
        """Once they have differed it stays False, and waits for the GPU no more."""
        if not self._is_written:
            self._is_written = not all(map(torch.equal, self._known, self._read()))
        return not self._is_written

    def _read(self) -> Iterator[torch.Tensor]:
        return (torch.cat(views) for views in self._views)
