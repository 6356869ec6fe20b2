"""ModelOpt's op, by its schema and its arithmetic, as not every PyTorch can import it."""

import torch


def _quantize(x, amax, bits, exponent_bits, unsigned, narrow_range, *_):
    if exponent_bits:
        scale = 448 / amax.float().masked_fill(amax == 0, 1)
        narrow = (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return (narrow.float() * (1 / scale)).to(x.dtype)
    top = torch.tensor(2.0 ** (bits - 1 + unsigned) - 1, device=x.device)
    scale = (top / amax).masked_fill(amax <= 2**-24, 0)
    whole = (x.float() * scale).round().clamp(0 if unsigned else -top - 1 + narrow_range, top)
    return (whole / scale.masked_fill(scale == 0, 1)).to(x.dtype)


_library = torch.library.Library("tensorrt", "FRAGMENT")
_library.define(
    "quantize_op(Tensor input, Tensor amax, int num_bits, int exponent_bits, bool unsigned, "
    "bool narrow_range, str? trt_high_precision_dtype=None, int? block_size=None, "
    "int? axis=None) -> Tensor"
)
_library.impl("quantize_op", _quantize, "CompositeExplicitAutograd")
_library.impl("quantize_op", lambda x, *_: torch.empty_like(x), "Meta")
op = torch.ops.tensorrt.quantize_op


def int8(x, amax):
    return op(x, amax, 8, 0, False, False)


def int4(x, amax):
    return op(x, amax, 4, 0, False, False)


def fp8(x, amax):
    return op(x, amax, 8, 4, False, False)
