"""Compiles a pretrained ResNet-50, saves and loads the engine, and classifies a photograph."""

import argparse
import copy
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NoReturn

import safetensors.torch
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from timm.data.config import resolve_model_data_config
from timm.data.imagenet_info import ImageNetInfo
from timm.data.transforms_factory import create_transform
from timm.models import create_model
from torch import Tensor, nn

import cupola

MODEL = "resnet50.a1_in1k"


def main() -> None:
    arguments = parse_arguments()
    photograph = read_photograph(arguments.photograph)
    model = read_model(arguments.weights) if arguments.weights else download_model()

    if torch.cuda.is_available():
        device, dtype = "cuda", torch.float16
        print(f"Running on the GPU ({torch.cuda.get_device_name()}), in float16.")
    else:
        device, dtype = "cpu", torch.float32
        print("No GPU found: running on the CPU back end, in float32.")
    model = model.eval().requires_grad_(False).to(device, dtype)
    config = resolve_model_data_config(model)  # type: ignore[no-untyped-call]
    transform = create_transform(**config)
    image = transform(photograph).unsqueeze(0).to(device, dtype)
    crops = (
        [transform(x).unsqueeze(0) for x in crops_of(photograph)] if arguments.quantize else None
    )

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "resnet50.cupola"
        start = time.perf_counter()
        try:
            fast = cupola.compile(model, (image,), quantize=arguments.quantize, calibration=crops)
        except cupola.Error as error:
            fail(str(error))
        print(f"Compiled timm/{MODEL} in {time.perf_counter() - start:.1f} s.")
        if found := fast.report.quantization:
            count = sum(layer.weights is not None for layer in found.layers)
            print(f"Quantised {count} of {len(found.layers)} layers, on crops of the photograph.")

        cupola.save(fast, path)
        start = time.perf_counter()
        fast = cupola.load(path)
        seconds, megabytes = time.perf_counter() - start, path.stat().st_size / 1e6
        print(f"Saved the engine ({megabytes:.0f} MB), and loaded it in {seconds:.2f} s.")

        print(f"\n{arguments.photograph.name}:")
        print_top_five(fast(image))
        print_comparison(model, fast, image)


def crops_of(photograph: Image.Image) -> list[Image.Image]:
    """They stand in for the few hundred varied photographs that a real calibration should have."""
    width, height = photograph.size
    corners = [(x * width // 8, y * height // 8) for x in range(3) for y in range(3)]
    return [
        photograph.crop((x, y, x + width * 3 // 4 + 1, y + height * 3 // 4 + 1)) for x, y in corners
    ]


def print_top_five(logits: Tensor) -> None:
    labels = ImageNetInfo()
    probabilities, classes = logits[0].float().softmax(dim=0).topk(5)
    for probability, index in zip(probabilities.tolist(), classes.tolist(), strict=True):
        print(f"  {probability:6.1%}  {labels.index_to_description(index)}")


def print_comparison(model: nn.Module, fast: nn.Module, image: Tensor) -> None:
    exact = copy.deepcopy(model).double()(image.double())
    print(f"\n{'':8}{'ms a call':>10}{'error':>10}")
    for name, contender in (("Eager", model), ("Cupola", fast)):
        milliseconds = cupola.benchmark(contender, (image,)).time_us / 1000
        error = float((contender(image) - exact).norm() / exact.norm())
        print(f"{name:8}{milliseconds:10.3f}{error:10.1e}")
    print("Error is the relative L2 distance from the model run in float64.")


def read_photograph(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in RGB, with any transparency over white."""
    try:
        with Image.open(path) as stored:
            picture = ImageOps.exif_transpose(stored)
        if picture.mode.startswith("I"):  # Conversion would clip 16-bit grey, not scale it.
            picture = picture.convert("I").point(lambda level: level / 257)
        white = Image.new("RGBA", picture.size, "white")
        return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
    except UnidentifiedImageError:
        fail(f"cannot read {path}: not an image format that Pillow knows; try JPEG or PNG")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        fail(f"cannot read {path}: {brief(error)}")


def download_model() -> nn.Module:
    try:
        return create_model(MODEL, pretrained=True)
    except Exception as error:  # The hub's client and its HTTP library share no base class.
        fail(f"cannot download timm/{MODEL} ({brief(error)}); --weights FILE needs no network")


def read_model(path: Path) -> nn.Module:
    weights: Any
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        if is_safetensors:
            weights = safetensors.torch.load_file(path)
        else:
            weights = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        fail(f"cannot read {path}: {brief(error)}")
    except Exception:  # Unpickling a damaged file can raise nearly anything.
        fail(f"cannot read {path}: not a whole safetensors or weights-only PyTorch file")
    model = create_model(MODEL)
    try:
        model.load_state_dict(weights.get("state_dict", weights))
    except (AttributeError, RuntimeError, TypeError):
        fail(f"{path} does not hold the state_dict of a ResNet-50 with 1000 classes")
    return model


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "photograph", nargs="?", type=Path, default=Path(__file__).with_name("cat.jpg")
    )
    parser.add_argument(
        "--weights",
        type=Path,
        metavar="FILE",
        help=f"a safetensors or PyTorch file (default: timm/{MODEL} from the Hugging Face hub)",
    )
    parser.add_argument(
        "--quantize", metavar="MODE", help="int8, fp8, int8-weights, fp8-weights or int4-weights"
    )
    return parser.parse_args()


def brief(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).partition("\n")[0]


def fail(message: str) -> NoReturn:
    sys.exit(f"error: {message}")


if __name__ == "__main__":
    main()
