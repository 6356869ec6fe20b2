"""Ranks sentences by likeness to a query, with one engine for every batch size and length."""

import argparse
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import cupola

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, LENGTH = 32, 256
SENTENCES = [
    "The central bank left interest rates where they were.",
    "A kitten dozes on the windowsill in the afternoon sun.",
    "Whisk the eggs, then fold in the flour.",
    "Compilers turn programs that people can read into ones that machines can run quickly.",
]


class Embedder(nn.Module):
    """A sentence is the mean of its tokens' vectors, scaled to length 1."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.encoder(input_ids, attention_mask=attention_mask).last_hidden_state
        return nn.functional.normalize((tokens * attention_mask[..., None]).sum(1))


def main() -> None:
    arguments = parse_arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer, encoder = download(arguments.model)
    model = Embedder(encoder).eval().requires_grad_(False).to(device)

    ids = cupola.Input(
        min_shape=(1, 2), opt_shape=(8, 32), max_shape=(BATCH, LENGTH), dtype=torch.int64
    )
    fast = cupola.compile(model, (ids, ids), fallback=False)
    print(f"Compiled {arguments.model} on {device} in {fast.report.build_seconds:.1f} s.\n")

    def embed(texts: list[str]) -> Tensor:
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=LENGTH, return_tensors="pt"
        ).to(device)
        vectors: Tensor = fast(batch.input_ids, batch.attention_mask)
        distance = (vectors - model(batch.input_ids, batch.attention_mask)).norm(dim=1).max()
        count, length = batch.input_ids.shape
        print(f"{count} x {length} tokens: at most {distance:.1e} from eager's vectors")
        return vectors

    sentences = arguments.sentences or SENTENCES
    (query,) = embed([arguments.query])
    batches = [sentences[start : start + BATCH] for start in range(0, len(sentences), BATCH)]
    scores = torch.cat([embed(batch) for batch in batches]) @ query
    print(f"\n{arguments.query}")
    for score, sentence in sorted(zip(scores.tolist(), sentences, strict=True), reverse=True):
        print(f"  {score:5.2f}  {sentence}")


def download(name: str) -> tuple[Any, nn.Module]:
    try:
        return AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {name}: {str(error).splitlines()[0]}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="Where is the cat sleeping?")
    parser.add_argument("sentences", nargs="*", help="what to rank")
    parser.add_argument(
        "--model", default=MODEL, help="a name on the Hugging Face hub, or a folder (%(default)s)"
    )
    return parser.parse_args()


if __name__ == "__main__":
    main()
