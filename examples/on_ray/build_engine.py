"""Compiles a pretrained timm classifier for the two Ray examples."""

import argparse
from pathlib import Path

import torch
from timm.data.config import resolve_model_data_config
from timm.models import create_model
from torch import Tensor, nn

import cupola
from images import MOST_IMAGES, SIDE


class OnPixels(nn.Module):
    """From bytes to probabilities, so that workers send a quarter of the data and do no math."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        config = resolve_model_data_config(model)  # type: ignore[no-untyped-call]
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(config[name]))

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.model(((pixels - self.mean) / self.std).permute(0, 3, 1, 2))
        return logits.softmax(dim=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=Path, help="the file to write")
    parser.add_argument("--model", default="resnet50.a1_in1k", help="default: %(default)s")
    arguments = parser.parse_args()

    device, precision = ("cuda", "fp16") if torch.cuda.is_available() else ("cpu", None)
    model = OnPixels(create_model(arguments.model, pretrained=True)).eval().to(device)
    one, full = ((batch, SIDE, SIDE, 3) for batch in (1, MOST_IMAGES))
    pixels = cupola.Input(min_shape=one, opt_shape=full, max_shape=full, dtype=torch.uint8)
    fast = cupola.compile(model, (pixels,), precision=precision)
    cupola.save(fast, arguments.engine)
    print(fast.report)


if __name__ == "__main__":
    main()
