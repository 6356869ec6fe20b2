"""Compiles a model that calls a Triton kernel into one engine, which C++ can run too."""

import argparse
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

import cupola

WIDTH = 256


@triton.autotune([triton.Config({"BLOCK": size}) for size in (256, 1024)], key=["count"])  # type: ignore
@triton.jit  # type: ignore
def snake_kernel(x, alphas, out, count, width, BLOCK: tl.constexpr):  # type: ignore
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value, alpha = tl.load(x + at, at < count), tl.load(alphas + at % width)
    wave = tl.sin(alpha * value)
    tl.store(out + at, value + wave * wave / alpha, at < count)


class Snake(nn.Module):
    """The activation of neural vocoders."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.alphas = nn.Parameter(1 + torch.rand(width))

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        out, count = torch.empty_like(x), x.numel()
        launch = snake_kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)]
        launch(x, self.alphas, out, count, x.shape[-1])
        return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the engine file to write")
    path = parser.parse_args().path
    device, target = ("cuda", None) if torch.cuda.is_available() else ("cpu", "sm_90")
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Snake(WIDTH), nn.Linear(WIDTH, 10))
    model = model.eval().to(device)

    rows = cupola.Input(min_shape=(1, WIDTH), opt_shape=(64, WIDTH), max_shape=(512, WIDTH))
    fast = cupola.compile(model, (rows,), fallback=False, target=target)
    for kernel in fast.report.kernels:
        print(f"{kernel.tactic}: {', '.join(kernel.ops)}")
    cupola.save(fast, path)
    print(f"Wrote {path}, for {fast.report.target.architecture}.")

    if device == "cuda":
        x = torch.randn(100, WIDTH, device=device)
        with torch.no_grad():
            distance = (cupola.load(path)(x) - model(x)).abs().max()
        print(f"The loaded engine is at most {distance:.1e} from eager.")


if __name__ == "__main__":
    main()
