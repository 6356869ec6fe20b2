"""Draws a picture with a diffusers pipeline whose text encoders, denoiser and VAE are compiled."""

import argparse
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from torch import nn

import cupola

MODEL = "stable-diffusion-v1-5/stable-diffusion-v1-5"
PARTS = ("text_encoder", "text_encoder_2", "text_encoder_3", "unet", "transformer")

Call = tuple[tuple[Any, ...], dict[str, Any]]


def main() -> None:
    arguments = parse_arguments()
    pipe = download(arguments.model)
    draw = partial(timed_picture, pipe, arguments.prompt, arguments.steps)

    # The pipeline calls `vae.decode()`, so the decoder inside is what can be replaced.
    places = [(pipe, name) for name in PARTS if getattr(pipe, name, None) is not None]
    places.append((pipe.vae, "decoder"))
    parts = [getattr(owner, name) for owner, name in places]
    calls: dict[nn.Module, Call] = {}

    def record(part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.setdefault(part, (args, kwargs))

    with ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(part.register_forward_pre_hook(record, with_kwargs=True))
        draw()
    expected, eager_seconds = draw()

    for (owner, name), part in zip(places, parts, strict=True):
        fast = cupola.compile(part, *calls[part])
        setattr(owner, name, fast)
        print(f"Compiled the {name} in {fast.report.build_seconds:.0f} s.")
    draw()
    picture, seconds = draw()

    pipe.numpy_to_pil(picture)[0].save(arguments.output)
    print(f"\nEager takes {eager_seconds:.3f} s, and Cupola {seconds:.3f} s.")
    distance = np.abs(picture - expected).mean()
    print(f"The pixels of {arguments.output} are on average {distance:.1e} from eager's.")


def timed_picture(pipe: Any, prompt: str, steps: int) -> tuple[Any, float]:
    """The pixels come back to the host, so the time includes all of the GPU's work."""
    noise, start = torch.Generator().manual_seed(0), time.perf_counter()
    result = pipe(prompt, num_inference_steps=steps, generator=noise, output_type="np")
    return result.images[0], time.perf_counter() - start


def download(name: str) -> Any:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float)
    pipelines: Any = diffusers.AutoPipelineForText2Image
    try:
        pipe = pipelines.from_pretrained(name, dtype=dtype)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {name}: {str(error).splitlines()[0]}")
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(device)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompt", help="what to draw")
    add("output", type=Path, help="the PNG file to write")
    add("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder (%(default)s)")
    add("--steps", type=int, default=25, help="of the denoiser (%(default)s)")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be positive")
    if arguments.output.suffix.lower() != ".png" or not arguments.output.parent.is_dir():
        parser.error(f"{arguments.output} must end in .png, and be in a folder that exists")
    return arguments


if __name__ == "__main__":
    main()
