"""What the engine takes and gives: uint8 [batch, SIDE, SIDE, 3], and [batch, classes]."""

from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

SIDE = 224
MOST_IMAGES = 32

Pixels = NDArray[np.uint8]


def decode(source: Path | IO[bytes]) -> Pixels:
    """The middle of the picture as a viewer shows it. Raises ValueError, with the cause."""
    try:
        with Image.open(source) as stored:
            picture = ImageOps.exif_transpose(stored)
        if picture.mode.startswith("I"):  # Conversion would clip 16-bit grey, not scale it.
            picture = picture.convert("I").point(lambda level: level / 257)
        picture = ImageOps.fit(picture.convert("RGBA"), (SIDE, SIDE))
    except UnidentifiedImageError as error:
        raise ValueError("not an image format that Pillow knows") from error
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(str(error)) from error
    white = Image.new("RGBA", picture.size, "white")
    return np.asarray(Image.alpha_composite(white, picture).convert("RGB"))


def classify(model: Any, pixels: Pixels) -> list[dict[str, Any]]:
    """The likeliest class of each image."""
    import torch  # Here, so that the processes that only decode start quickly.

    device = "cpu" if model.report.target.architecture == "cpu" else "cuda"
    probabilities, classes = model(torch.tensor(pixels, device=device)).max(dim=1)
    return [
        {"class": index, "probability": round(probability, 4)}
        for index, probability in zip(classes.tolist(), probabilities.tolist(), strict=True)
    ]
