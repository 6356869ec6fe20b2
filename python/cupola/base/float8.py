"""The floats of eight bits that an engine holds. PyTorch has hardly any ops for them."""

import functools

import torch

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def comparable(x: torch.Tensor) -> torch.Tensor:
    """The same values, in a dtype that has arithmetic."""
    return x.float() if x.dtype in FLOAT8 else x


@functools.cache
def e4m3_saturates() -> bool:
    """Older releases of PyTorch cast a number that is out of range to NaN."""
    return not torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().isnan()
