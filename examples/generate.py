"""Continues a prompt with GPT-2, whose cache of keys and values the engine updates in place."""

import argparse
import sys
import time
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import cupola

MODEL = "distilbert/distilgpt2"


class Decoder(nn.Module):
    """Takes the next tokens of one text, and gives the likeliest one to follow.

    All that it remembers is in buffers, which become the compiled module's state.
    """

    position: Tensor

    def __init__(self, model: Any, capacity: int) -> None:
        super().__init__()
        self.model, self.capacity = model, capacity
        config = model.config
        shape = (1, config.n_head, capacity, config.n_embd // config.n_head)
        for index in range(config.n_layer):
            self.register_buffer(f"keys{index}", torch.zeros(shape))
            self.register_buffer(f"values{index}", torch.zeros(shape))
        self.register_buffer("position", torch.zeros((), dtype=torch.int64))

    def forward(self, tokens: Tensor) -> Tensor:
        cache: Any = StaticCache(config=self.model.config, max_cache_len=self.capacity)
        for index, layer in enumerate(cache.layers):
            layer.keys = self.get_buffer(f"keys{index}")
            layer.values = self.get_buffer(f"values{index}")
            layer.cumulative_length, layer.device = self.position.clone(), tokens.device
            layer.is_initialized = True
        logits: Tensor = self.model(tokens, past_key_values=cache, logits_to_keep=1).logits
        self.position += tokens.shape[1]
        return logits.argmax(-1)


def main() -> None:
    arguments = parse_arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer, model = download(arguments.model)
    prompt = tokenizer(arguments.prompt or tokenizer.bos_token, return_tensors="pt").input_ids
    prompt, count = prompt.to(device), arguments.tokens
    capacity, limit = prompt.shape[1] + count, model.config.n_positions
    if count < 1 or capacity > limit:
        sys.exit(f"error: --tokens must be at least 1, and with the prompt's at most {limit}")
    decoder = Decoder(model, capacity).eval().requires_grad_(False).to(device)

    # One engine takes the whole prompt, and then a token at a time, which it is tuned for.
    tokens = cupola.Input(
        min_shape=(1, 1), opt_shape=(1, 1), max_shape=prompt.shape, dtype=torch.int64
    )
    fast = cupola.compile(decoder, (tokens,), fallback=False)
    print(f"Compiled {arguments.model} on {device} in {fast.report.build_seconds:.1f} s.\n")

    start, steps = time.perf_counter(), [prompt]
    for _ in range(count):
        steps.append(fast(steps[-1]))
    text = torch.cat(steps, 1)[0].tolist()
    seconds = time.perf_counter() - start
    print(tokenizer.decode(text))

    (greedy,) = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
    ).tolist()
    verdict = "the same as" if text == greedy else "not the same as"
    print(f"\n{count / seconds:.0f} tokens a second. They are {verdict} eager's greedy tokens.")


def download(name: str) -> tuple[Any, Any]:
    try:
        model = AutoModelForCausalLM.from_pretrained(name)
        if model.config.model_type != "gpt2":
            raise ValueError(f"it is a {model.config.model_type}, not a GPT-2")
        return AutoTokenizer.from_pretrained(name), model
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {name}: {str(error).splitlines()[0]}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The dome of the old cathedral was built")
    parser.add_argument("--tokens", type=int, default=24, help="how many to add (%(default)s)")
    parser.add_argument(
        "--model", default=MODEL, help="a name on the Hugging Face hub, or a folder (%(default)s)"
    )
    return parser.parse_args()


if __name__ == "__main__":
    main()
