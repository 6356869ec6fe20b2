"""Tiny transformers models with random weights, and requests for them."""

import copy
import math

import torch

VOCABULARY = 64
MODELS = ["llama", "qwen3", "gemma3", "gpt2", "mixtral", "qwen3_moe", "t5", "whisper"]

_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "head_dim": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
}
_WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_SPARSE = {
    "num_experts": 16,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "num_hidden_layers": 1,
}
_LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 16,
    "short_factor": [1 + i / 4 for i in range(8)],
    "long_factor": [3.0 + i for i in range(8)],
}
_DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
}
_WHISPER = {
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")},
    "d_model": 32,
    "num_mel_bins": 8,
    "max_source_positions": 10,
    "max_target_positions": 128,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "tie_word_embeddings": False,
}
_CONFIGS = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", _DECODER),
    "gemma3": ("Gemma3ForCausalLM", _DECODER | _WINDOWED),
    "mixtral": ("MixtralForCausalLM", _DECODER | {"num_local_experts": 4, "num_hidden_layers": 1}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _DECODER | _SPARSE),
    "gpt2": (
        "GPT2LMHeadModel",
        {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 128, "tie_word_embeddings": False},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2},
    ),
    "whisper": ("WhisperForConditionalGeneration", _WHISPER),
    "gemma3_with_vision": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _DECODER | _WINDOWED | {"vocab_size": VOCABULARY},
            "vision_config": _VISION,
            "mm_tokens_per_image": 1,
        },
    ),
    "gpt_neo": (
        "GPTNeoForCausalLM",
        {
            "hidden_size": 16,
            "num_layers": 1,
            "attention_types": [[["local"], 1]],
            "window_size": 50,
        },
    ),
    "longrope": ("LlamaForCausalLM", _DECODER | {"rope_parameters": _LONGROPE}),
    "dynamic": ("LlamaForCausalLM", _DECODER | {"rope_parameters": _DYNAMIC}),
    "scaled_by_layer": (
        "Gemma3ForCausalLM",
        _DECODER
        | _WINDOWED
        | {"rope_parameters": {"sliding_attention": {}, "full_attention": _DYNAMIC}},
    ),
    "windowed_by_its_cache": ("LlamaForCausalLM", _DECODER | {"sliding_window": 90}),
    "mamba": ("MambaForCausalLM", {"hidden_size": 8, "num_hidden_layers": 1}),
}


def tiny(name, seed=0):
    """Its weights are so large that a token depends on all before it. It never stops."""
    import transformers

    torch.manual_seed(seed)
    class_name, settings = _CONFIGS[name]
    cls = getattr(transformers, class_name)
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    model = cls(cls.config_class(vocab_size=VOCABULARY, **tokens, **copy.deepcopy(settings))).eval()
    model.generation_config.suppress_tokens = [0, 1, 2]
    for weight in model.requires_grad_(False).parameters():
        if weight.dim() > 1:
            weight.normal_(0, 1.5 / math.sqrt(weight.shape[-1]))
    return model


def prompts(model, *lengths):
    """A request for a sequence of each length, padded where the model expects it."""
    generator = torch.Generator().manual_seed(sum(lengths))
    if model.main_input_name == "input_features":
        features = torch.randn(len(lengths), 8, 20, generator=generator)
        return {"input_features": features.to(model.device)}
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = (mask if model.config.is_encoder_decoder else mask.flip(1)).long()
    tokens = torch.randint(3, VOCABULARY, mask.shape, generator=generator) * mask
    return {"input_ids": tokens.to(model.device), "attention_mask": mask.to(model.device)}
