"""Measures what `quantize=` costs four pretrained models in accuracy, beside torchao's recipes.

python -m benchmarks.accuracy --output accuracy.json

It needs scikit-image and scikit-learn for their photographs, and downloads the models.
"""

import argparse
import copy
import importlib.util
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

import cupola
from benchmarks.results import Record, show

Call = tuple[Tensor, ...]

# No photograph, and no topic of Python's reference, is on both sides.
_PHOTOGRAPHS = {
    "calibration": "skimage/coffee.png skimage/camera.png skimage/motorcycle_left.png "
    "skimage/grass.png sklearn/flower.jpg skimage/coins.png",
    "test": "skimage/astronaut.png skimage/chelsea.png skimage/rocket.jpg sklearn/china.jpg "
    "skimage/brick.png skimage/clock_motion.png",
}
_FOLDERS = {"skimage": "data", "sklearn": "datasets/images"}
_SENTENCE_TOKENS, _WINDOW_TOKENS = 32, 128


@dataclass(frozen=True)
class Task:
    """`scores` compares a contender's outputs on `test` with the float model's."""

    model: nn.Module
    calibration: list[Call]
    test: list[Call]
    scores: Callable[[Tensor, Tensor], Record]
    modes: Sequence[str]


class Adapter(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self._function = model, function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._function(self.model, *inputs)


def crops(side: str, count: int, transform: Any) -> list[Call]:
    """Squares of half a photograph's shorter side or more, in batches of two."""
    generator, names, found = torch.Generator().manual_seed(0), _PHOTOGRAPHS[side].split(), []
    for index in range(count):
        package, name = names[index % len(names)].split("/")
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None:
            raise SystemExit("this needs: pip install scikit-image scikit-learn")
        photograph = Image.open(Path(spec.origin).parent / _FOLDERS[package] / name).convert("RGB")
        share, x, y = torch.rand(3, generator=generator).tolist()
        size = min(photograph.size) * (1 + share) / 2
        left, top = x * (photograph.width - size), y * (photograph.height - size)
        found.append(transform(photograph.crop((left, top, left + size, top + size))))
    return [(batch,) for batch in torch.split(torch.stack(found), 2)]


def sentences(side: str) -> Iterator[str]:
    """Those of the topics that `help()` shows, less any that both sides have."""
    names = sorted(topics)
    own, other = (names[::2], names[1::2]) if side == "test" else (names[1::2], names[::2])

    def of(chosen: Sequence[str]) -> list[str]:
        text = " ".join(" ".join(topics[name].split()) for name in chosen)
        return re.findall(r"(?<=\. )[A-Z][A-Za-z ,;’-]{40,}\.(?= )", text)  # noqa: RUF001

    shared = set(of(other))
    return (sentence for sentence in dict.fromkeys(of(own)) if sentence not in shared)


def classifier(name: str, counts: tuple[int, int]) -> Task:
    from timm.data.transforms_factory import create_transform

    if name.startswith("timm/"):
        from timm.models import create_model

        model, transform = create_model(name.removeprefix("timm/"), True), create_transform(224)
    else:
        from transformers import AutoModelForImageClassification

        whole = AutoModelForImageClassification.from_pretrained(name)
        model = Adapter(whole, lambda m, x: m(x).logits)
        transform = create_transform(224, mean=(0.5,) * 3, std=(0.5,) * 3)

    def scores(ours: Tensor, exact: Tensor) -> Record:
        return {"top_class": float((ours.argmax(1) == exact.argmax(1)).float().mean())}

    calls = (crops(side, n, transform) for side, n in zip(_PHOTOGRAPHS, counts, strict=True))
    return Task(model, next(calls), next(calls), scores, ["int8"])


def embedder(name: str) -> Task:
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)

    def calls(side: str) -> list[Call]:
        texts = list(sentences(side))[:64]
        fixed = {"padding": "max_length", "truncation": True, "max_length": _SENTENCE_TOKENS}
        tokens = tokenizer(texts, return_tensors="pt", **fixed)
        return list(zip(tokens.input_ids.split(8), tokens.attention_mask.split(8), strict=True))

    def embed(model: nn.Module, ids: Tensor, mask: Tensor) -> Tensor:
        hidden = model(ids, attention_mask=mask).last_hidden_state
        return nn.functional.normalize((hidden * mask[..., None]).sum(1))

    def scores(ours: Tensor, exact: Tensor) -> Record:
        cosines = torch.cosine_similarity(ours, exact)
        return {"cosine": float(cosines.mean()), "least_cosine": float(cosines.min())}

    model = Adapter(AutoModel.from_pretrained(name), embed)
    return Task(model, calls("calibration"), calls("test"), scores, ["int8", "fp8"])


def language_model(name: str) -> Task:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)

    def calls(side: str, count: int) -> list[Call]:
        ids = tokenizer(" ".join(list(sentences(side))[:200]), return_tensors="pt").input_ids
        return [(window,) for window in ids.split(_WINDOW_TOKENS, 1)[:count]]

    test = calls("test", 16)
    tokens = torch.cat([ids for (ids,) in test])[:, 1:].flatten()

    def scores(ours: Tensor, exact: Tensor) -> Record:
        losses = (
            nn.functional.cross_entropy(x[:, :-1].flatten(0, 1), tokens) for x in (ours, exact)
        )
        perplexity, of_floats = (math.exp(loss) for loss in losses)
        return {"perplexity": perplexity, "perplexity_in_floats": of_floats}

    whole = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = Adapter(whole, lambda m, ids: m(ids, use_cache=False).logits)
    modes = ["int8", "fp8", "int4-weights"]
    return Task(model, calls("calibration", 8), test, scores, modes)


TASKS: dict[str, Callable[[str], Task]] = {
    "timm/resnet50.a1_in1k": partial(classifier, counts=(24, 60)),
    "google/vit-base-patch16-224": partial(classifier, counts=(12, 36)),
    "sentence-transformers/all-MiniLM-L6-v2": embedder,
    "HuggingFaceTB/SmolLM2-135M-Instruct": language_model,
}


def by_torchao(task: Task, mode: str) -> Any:
    """Its usual recipe for a mode, or None if it has none that runs on a CPU."""
    from torchao import quantization as ao
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    model = copy.deepcopy(task.model)
    if not isinstance(model, Adapter):  # Only PT2E takes convolutions.
        quantizer = x86.X86InductorQuantizer()
        quantizer.set_global(x86.get_default_x86_inductor_quantization_config())
        program = torch.export.export(model, task.calibration[0], strict=True)
        observed = prepare_pt2e(program.module(), quantizer)
        for call in task.calibration:
            observed(*call)
        return convert_pt2e(observed)
    int4 = torch.int4  # type: ignore[attr-defined]
    configs = {
        "int8": ao.Int8DynamicActivationInt8WeightConfig,
        "int4-weights": partial(ao.IntxWeightOnlyConfig, int4, ao.PerGroup(64)),
    }
    if mode not in configs:
        return None
    ao.quantize_(model, configs[mode]())
    return model


@torch.no_grad()
def measure(task: Task) -> Iterator[tuple[str, Record]]:
    model = task.model.eval().requires_grad_(False)
    exact = torch.cat([model(*call) for call in task.test])

    def judged(contender: Callable[..., Tensor]) -> Record:
        ours = torch.cat([contender(*call) for call in task.test])
        return task.scores(ours, exact) | {"error": float((ours - exact).norm() / exact.norm())}

    def by_cupola(mode: str, **options: Any) -> Record:
        options |= {"quantize": mode, "calibration": task.calibration, "verify": False}
        fast = cupola.compile(model, task.calibration[0], **options)
        found = fast.report.quantization
        assert found is not None
        layers = {
            "layers": len(found.layers),
            "quantized": sum(bool(x.weights) for x in found.layers),
        }
        return judged(fast) | layers | {"reported_error": found.error}

    for mode in task.modes:
        record = {"cupola": by_cupola(mode)}
        if mode == "int4-weights":  # At the default, few layers are.
            record["cupola_every_layer"] = by_cupola(mode, max_error=None)
        if (peer := by_torchao(task, mode)) is not None:
            record["torchao"] = judged(peer)
        yield mode, record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS), metavar="NAME")
    parser.add_argument("--output", type=Path, metavar="JSON")
    arguments = parser.parse_args()
    results: Record = {}
    for name in arguments.models:
        task, results[name] = TASKS[name](name), {}
        for mode, record in measure(task):
            print(name, mode, record, flush=True)
            results[name][mode] = record
    show({"torch": str(torch.__version__), "models": results}, arguments.output)


if __name__ == "__main__":
    main()
