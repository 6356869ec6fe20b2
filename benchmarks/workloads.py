"""The models and their inputs.

The small models' weights are random but not the default ones, under which a deep network forgets
its input and so would hide a wrong kernel. Libraries are imported on use, as each takes seconds.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks import large_models as big

Inputs = tuple[Tensor, ...]
Draw = Callable[[int, torch.device], Inputs]


@dataclass(frozen=True)
class Workload:
    """A model that returns one tensor, and a way to draw a batch of its inputs on a device."""

    build: Callable[[], nn.Module]
    draw: Draw
    batch: int = 1
    dtype: torch.dtype = torch.float16
    limits: str | None = None
    """An older architecture, whose features and shared memory Cupola must keep to."""
    as_fp16: bool = False
    """Whether Cupola is asked for `precision="fp16"`. Eager under autocast then sets the bound."""
    is_large: bool = False
    """Whether it is made on the device and judged against float32, to save time and memory."""
    quantize: str | None = None
    """With `max_error=None`, as random weights say nothing of accuracy."""

    def model(self, device: torch.device | str = "cpu") -> nn.Module:
        """In float32, with the same weights every time."""
        torch.manual_seed(0)
        with torch.no_grad(), torch.device(device if self.is_large else "cpu"):
            model = self.build()
        return model.to(device).eval().requires_grad_(False)

    def input_sets(self, device: torch.device, dtype: torch.dtype) -> list[Inputs]:
        """Four different sets of inputs, in PyTorch's default layout."""
        torch.manual_seed(1)
        return [cast(self.draw(self.batch, device), dtype) for _ in range(4)]

    def calibration(self, device: torch.device, dtype: torch.dtype) -> list[Inputs] | None:
        """Other inputs than those that are measured, if the mode has a use for them."""
        if self.quantize not in ("int8", "fp8"):
            return None
        torch.manual_seed(2)
        return [cast(self.draw(self.batch, device), dtype) for _ in range(4)]


def cast(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    return tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)


class MixerBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Sequential(nn.Linear(50, 200), nn.ReLU(), nn.Linear(200, 50))
        self.channels = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))

    def forward(self, x: Tensor) -> Tensor:
        x = self.tokens(x.transpose(1, 2)).transpose(1, 2)
        output: Tensor = self.channels(x)
        return output


class Mixer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(800, 256)
        self.blocks = nn.Sequential(*(MixerBlock() for _ in range(8)))
        self.head = nn.Linear(256, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(self.embed(x.transpose(0, 1)))
        output: Tensor = self.head(x.mean(dim=1))
        return output


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(1280, 8)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output: Tensor = self.attention(query, key, value, need_weights=False)[0]
        return output


class Bert(nn.Module):
    def __init__(self) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        self.bert = BertModel(BertConfig(), add_pooling_layer=False)  # type: ignore[no-untyped-call]

    def forward(self, ids: Tensor) -> Tensor:
        hidden: Tensor = self.bert(ids).last_hidden_state
        return hidden


def images(batch: int, device: torch.device, height: int = 224, width: int = 224) -> Inputs:
    """Noise over blocks over a tint. White noise alone would pool to the same features.

    Drawn on the CPU, so that every machine gets the same tints, and the same sensitivity.
    """
    tint = torch.randn(batch, 3, 1, 1)
    blocks = torch.randn(batch, 3, height // 16, width // 16)
    noise = torch.randn(batch, 3, height, width)
    return (0.6 * (tint + nn.functional.interpolate(blocks, (height, width)) + noise).to(device),)


def token_ids(batch: int, device: torch.device) -> Inputs:
    return (torch.randint(30522, (batch, 128), device=device),)


def mixer_features(batch: int, device: torch.device) -> Inputs:
    return (torch.randn(50, batch, 800, device=device),)


def query_key_value(batch: int, device: torch.device) -> Inputs:
    return tuple(torch.randn(64, batch, 1280, device=device) for _ in range(3))


def calibrate_batch_norms(model: nn.Module) -> nn.Module:
    """Gives every batch norm a random scale and shift, and the statistics of real activations."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
            # With the default scale and shift the network is chaotic, and amplifies rounding.
            norm.weight.uniform_(0.3, 0.7)
            norm.bias.normal_(0.3, 0.1)
    model.train()(*images(8, next(model.parameters()).device, 128, 128))
    return model.eval()


def scale_weights(model: nn.Module, gain: Callable[[str], float]) -> nn.Module:
    """Redraws each matrix to multiply the signal by `gain(name)`, and perturbs each vector."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            parameter.normal_(0, gain(name) / parameter.shape[1] ** 0.5)
        else:
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model


def transformer_gain(name: str) -> float:
    """Peaked attention, and branches small enough that the residual stream keeps its tokens."""
    if any(part in name for part in ("in_proj", "query", "key")):
        return 1.5
    return 0.3 if any(part in name for part in ("out_proj", "output.dense", "mlp.3")) else 1.0


def torchvision_convnet(name: str) -> nn.Module:
    from torchvision.models import get_model

    return calibrate_batch_norms(get_model(name))


def repvgg_a2_as_trained() -> nn.Module:
    from timm.models import create_model

    return calibrate_batch_norms(create_model("repvgg_a2"))


def repvgg_a2() -> nn.Module:
    from timm.utils.model import reparameterize_model

    return reparameterize_model(repvgg_a2_as_trained())


def convnext_tiny() -> nn.Module:
    from torchvision.models import get_model

    model = scale_weights(get_model("convnext_tiny"), lambda name: 1.0)
    for name, parameter in model.named_parameters():
        if name.endswith("layer_scale"):  # It starts at 1e-6, which would hide every block.
            parameter.uniform_(0.2, 0.4)
    return model


def vit_b_16() -> nn.Module:
    from torchvision.models import get_model

    return scale_weights(get_model("vit_b_16"), transformer_gain)


def bert_base() -> nn.Module:
    return scale_weights(Bert(), transformer_gain)


def mha() -> nn.Module:
    return scale_weights(Attention(), transformer_gain)


def mixer() -> nn.Module:
    # The first layer of each MLP makes up for the half of the variance that its ReLU drops.
    return scale_weights(Mixer(), lambda name: 2**0.5 if name.endswith(".0.weight") else 1.0)


def convnet(name: str, batch: int = 1, height: int = 224, width: int = 224) -> Workload:
    draw = partial(images, height=height, width=width)
    return Workload(partial(torchvision_convnet, name), draw, batch)


def large(
    build: Callable[[], nn.Module], draw: Draw, batch: int = 1, dtype: torch.dtype = torch.float16
) -> Workload:
    return Workload(build, draw, batch, dtype, is_large=True)


def noise(*shape: int) -> Draw:
    return lambda batch, device: (torch.randn(batch, *shape, device=device),)


def decode(sizes: dict[str, int], batch: int, position: int, length: int) -> Workload:
    build = partial(big.llama_decode, sizes, batch, length)
    return large(build, partial(big.token_at, position), batch, torch.bfloat16)


_SMALL_BATCHES = {
    "mobilenet_v2": convnet("mobilenet_v2", height=480, width=640),
    "mha": Workload(mha, query_key_value),
    "mha_fp32": Workload(mha, query_key_value, dtype=torch.float32),
    "resnet50": convnet("resnet50"),
    "resnet18": convnet("resnet18"),
    "repvgg_a2": Workload(repvgg_a2, images),
    "bert_base": Workload(bert_base, token_ids),
    "vit_b_16": Workload(vit_b_16, images),
}
_LARGE_BATCHES = {
    "mixer": Workload(mixer, mixer_features, batch=5000),
    "mixer_fp32": Workload(mixer, mixer_features, batch=5000, dtype=torch.float32),
    "resnet50_b64": convnet("resnet50", batch=64),
    "resnet50_b256": replace(convnet("resnet50", batch=256), is_large=True),
    "bert_base_b32": Workload(bert_base, token_ids, batch=32),
}
GROUPS = {
    "small batches": _SMALL_BATCHES,
    "large batches": _LARGE_BATCHES,
    "large models": {
        "sd_unet": large(big.sd_unet, big.sd_inputs, 2),
        "sdxl_unet": large(big.sdxl_unet, big.sdxl_inputs, 2),
        "sd_vae": large(big.sd_vae, noise(4, 64, 64)),
        "flux_blocks": large(big.flux_blocks, big.flux_inputs, dtype=torch.bfloat16),
        "sam_b": large(big.sam_b, noise(3, 1024, 1024)),
        "unet_3d": large(big.UNet3d, noise(1, 96, 96, 96)),
        "upscaler": large(big.upscaler, noise(3, 256, 256)),
        "recommender": large(big.Recommender, big.recommender_inputs, 2048),
        "llama_1b_prefill": large(
            partial(big.llama_prefill, big.LLAMA_1B), partial(big.tokens, 512), dtype=torch.bfloat16
        ),
        "llama_1b_decode": decode(big.LLAMA_1B, batch=1, position=256, length=4096),
        "llama_1b_decode_b16": decode(big.LLAMA_1B, batch=16, position=1024, length=2048),
        "llama_8b_decode": decode(big.LLAMA_8B, batch=1, position=1024, length=4096),
    },
    "more networks": {
        "repvgg_a2_trained": Workload(repvgg_a2_as_trained, images),
        "efficientnet_b0": convnet("efficientnet_b0"),
        "mobilenet_v3_large": convnet("mobilenet_v3_large"),
        "convnext_tiny": Workload(convnext_tiny, images),
        "resnet50_b4_300": convnet("resnet50", batch=4, height=300, width=300),
    },
    "other settings": {
        "mixer_fp32_as_fp16": replace(_LARGE_BATCHES["mixer_fp32"], as_fp16=True),
        **{
            f"{name}_portable": replace((_SMALL_BATCHES | _LARGE_BATCHES)[name], limits="sm_89")
            for name in ("mobilenet_v2", "resnet50", "bert_base", "mixer")
        },
        **{
            f"{name}_turing": replace(_SMALL_BATCHES[name], limits="sm_75")
            for name in ("resnet50", "bert_base")
        },
    },
}
_IN_FLOATS = {name: workload for group in GROUPS.values() for name, workload in group.items()}
_IN_FLOATS["resnet50_b64_portable"] = replace(_IN_FLOATS["resnet50_b64"], limits="sm_89")
GROUPS["quantised"] = {
    "resnet50_b64_portable": _IN_FLOATS["resnet50_b64_portable"],
    **{
        f"{name}_{mode.replace('-', '_')}": replace(_IN_FLOATS[name], quantize=mode)
        for name, modes in {
            "resnet50_b64_portable": ["int8"],
            "resnet50_b256": ["int8"],
            "resnet50": ["int8"],
            "bert_base_b32": ["int8", "fp8"],
            "flux_blocks": ["fp8"],
            "sdxl_unet": ["fp8"],
            "llama_8b_decode": ["int8-weights", "fp8-weights", "int4-weights"],
        }.items()
        for mode in modes
    },
}
WORKLOADS = {name: workload for group in GROUPS.values() for name, workload in group.items()}
CPU_WORKLOADS = ("resnet50", "bert_base")
