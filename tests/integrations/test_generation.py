"""`generate()` on engines, against the model's own."""

import copy
import functools
import io
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support.engine_files import ENGINES
from support.harness import build
from support.language_models import MODELS, VOCABULARY, prompts, tiny

import cupola
from cupola import _core
from cupola.backend import backend

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.xdist_group("generation")  # So that one worker compiles each model.

LIMITS = cupola.Generation(max_batch=4, max_length=100)


@functools.cache
def compiled(name, device):
    """Llama has the engines that choose tokens on any device."""
    model = tiny(name).to(device)
    if name == "qwen3_moe":  # This form does not export.
        model.set_experts_implementation("eager")
    options = {"optimization_level": 0, "verify": name in ("llama", "t5"), "precision": "fp32"}
    with mock.patch("cupola.build.generator._gains_by_choosing", return_value=name == "llama"):
        return model, cupola.compile(model, LIMITS, fallback=False, **options)


class Scores(list):
    """A logits processor that only looks, as a random model's tokens tell little."""

    def __call__(self, input_ids, scores):
        self.append(scores.clone())
        return scores


def assert_same(model, fast, request, **options):
    tokens, seen = [], [Scores(), Scores()]
    for each, scores in zip((model, fast), seen, strict=True):
        torch.manual_seed(1)
        processors = transformers.LogitsProcessorList([scores])
        given = {"max_new_tokens": 12, "logits_processor": processors} | options
        tokens.append(each.generate(**request, **given))
    assert torch.equal(*tokens)
    torch.testing.assert_close(*seen, rtol=2e-3, atol=2e-3)
    torch.manual_seed(1)  # With no processor of the user's, an engine may choose.
    assert torch.equal(fast.generate(**request, **{"max_new_tokens": 12} | options), tokens[0])


@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens_are_eager_s(name, device):
    model, fast = compiled(name, device)
    for lengths in ([1], [9, 2, 5], [60, 3]):  # The last outgrows any window.
        assert_same(model, fast, prompts(model, *lengths))


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 1.5, "top_k": 20, "top_p": 0.9},
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"eos_token_id": list(range(10, 25))},
        {"eos_token_id": list(range(10, 25)), "min_new_tokens": 5, "do_sample": True},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
    ],
    ids=lambda options: ",".join(options),
)
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_it_takes_transformers_arguments(name, options, device):
    model, fast = compiled(name, device)
    assert_same(model, fast, prompts(model, 6, 3), **options)


def test_a_model_that_could_read_images_generates_from_text():
    model, fast = compiled("gemma3_with_vision", "cpu")
    assert_same(model, fast, prompts(model, 9, 2))
    with pytest.raises(cupola.UnsupportedError, match="cannot serve"):
        fast.generate(**prompts(model, 3), pixel_values=torch.randn(1, 3, 4, 4), max_new_tokens=2)


def test_a_window_that_only_the_cache_keeps_to_limits_the_length():
    model = tiny("windowed_by_its_cache")
    with pytest.raises(cupola.UnsupportedError, match="max_length=90"):
        cupola.compile(model, LIMITS)
    assert_same(model, build(model, cupola.Generation(max_length=90)), prompts(model, 78))


@pytest.mark.parametrize("name", ["longrope", "dynamic", "scaled_by_layer"])
def test_rotary_frequencies_may_follow_the_last_position(name, device):
    """The model has last seen a long text, and so holds that one's frequencies."""
    model = tiny(name).to(device)
    model(**prompts(model, 150))
    fast = build(model, LIMITS, verify=True, precision="fp32")
    for lengths in [(3,), (9, 2), (30,)]:  # Before longrope's switch, across it and after it
        assert_same(model, fast, prompts(model, *lengths))


def test_a_wrapped_rotary_embedding_is_right_or_refused():
    """Whether its own branch exports depends on the release of transformers."""
    model = tiny("longrope")
    own = model.model.rotary_emb.forward
    model.model.rotary_emb.forward = lambda x, position_ids: own(x, position_ids)
    try:
        fast = build(model, LIMITS)
    except cupola.UnsupportedError as refusal:
        assert "modeling_rope_utils.py" in str(refusal)
    else:
        assert_same(model, fast, prompts(model, 30))


def test_a_position_that_dynamic_scaling_would_stretch_is_refused():
    fast, tokens = build(tiny("dynamic"), LIMITS), torch.tensor([[5]])
    assert fast(tokens, position_ids=torch.tensor([[127]])).logits.isfinite().all()
    with pytest.raises(cupola.InputError, match="out of range"):
        fast(tokens, position_ids=torch.tensor([[128]]))


def test_guessed_tokens_are_checked_and_taken_back(device):
    model, fast = compiled("llama", device)
    request = {"input_ids": torch.tensor([[5, 6, 7, 5, 6, 7, 5, 6]], device=device)}
    assert_same(model, fast, request, prompt_lookup_num_tokens=3)


def test_scores_and_a_cache_that_is_used_again(device):
    model, fast = compiled("gemma3", device)
    request, options = prompts(model, 11), {"max_new_tokens": 4, "return_dict_in_generate": True}
    theirs, ours = (x.generate(**request, **options, output_logits=True) for x in (model, fast))
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-3, atol=1e-3)

    longer = {"input_ids": torch.cat([ours.sequences, request["input_ids"]], 1)}
    longer["attention_mask"] = torch.ones_like(longer["input_ids"])
    expected = model.generate(**longer, max_new_tokens=5)
    (name,) = {"cache", "past_key_values"} & ours.keys()
    for cache in (copy.deepcopy(ours[name]), ours[name], theirs[name]):
        assert torch.equal(fast.generate(**longer, max_new_tokens=5, **{name: cache}), expected)


def test_a_plain_call_gives_every_logit(device):
    model, fast = compiled("llama", device)
    request = prompts(model, 4, 4)
    torch.testing.assert_close(
        fast(**request).logits, model(**request).logits, rtol=1e-3, atol=1e-3
    )


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


def test_a_streamer_and_a_stopping_rule_see_what_they_would(device):
    class AtEight(transformers.StoppingCriteria):
        def __call__(self, input_ids, scores, **_):
            return input_ids.new_full([len(input_ids)], input_ids.shape[1] == 8).bool()

    model, fast = compiled("llama", device)
    streamers = Streamer(), Streamer()
    for each, streamer in zip((model, fast), streamers, strict=True):
        each.generate(**prompts(model, 3), streamer=streamer, stopping_criteria=[AtEight()])
    assert streamers[0] == streamers[1]
    assert len(streamers[1]) == 7


def test_an_engine_chooses_and_a_streamer_sees_the_padding(device):
    (model, fast), streamers = compiled("llama", device), (Streamer(), Streamer())
    options = {"do_sample": True, "top_p": 0.9, "eos_token_id": list(range(10, 25))}
    for each, streamer in zip((model, fast), streamers, strict=True):
        torch.manual_seed(2)
        with mock.patch("cupola.generation.choice.in_pytorch", side_effect=AssertionError):
            each.generate(**prompts(model, 3, 4, 5), streamer=streamer, **options)
    assert streamers[0] == streamers[1]
    if device == "cpu":  # This seed ends one sequence before another. A GPU draws other numbers.
        assert 0 in streamers[1][-2]


def test_sampling_from_nan_is_an_error(device):
    model, fast = compiled("llama", device)
    broken, weights = pickle.loads(pickle.dumps(fast)), model.state_dict()
    broken.refit(weights | {"lm_head.weight": weights["lm_head.weight"] * torch.nan})
    with pytest.raises(RuntimeError, match="NaN"):
        broken.generate(**prompts(model, 3), do_sample=True)


def test_the_cache_grows_within_a_request(device, monkeypatch):
    monkeypatch.setattr("cupola.generation.decoding._RESERVED_CAPACITY", 64)
    model, fast = compiled("llama", device)
    assert_same(model, fast, prompts(model, 60, 3))


def test_experts_keep_the_form_that_the_model_had(device):
    assert compiled("qwen3_moe", device)[0].get_experts_implementation() == {"": "eager"}


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([3] * 5, {}, "5 sequences.*max_batch=4"),
        ([3, 3], {"num_beams": 3}, "6 sequences"),
        ([95], {"max_new_tokens": 6}, "101 tokens.*max_length=100"),
        ([3], {"max_length": 101}, "101 tokens"),
        ([3], {"cache_implementation": "quantized"}, "no 'quantized' one"),
    ],
)
def test_a_request_past_the_limits_is_refused_before_any_work(lengths, options, message):
    (model, fast), streamer = compiled("llama", "cpu"), Streamer()
    with pytest.raises(cupola.InputError, match=message):
        fast.generate(**prompts(model, *lengths), streamer=streamer, **options)
    assert not streamer
    assert fast.generate(**prompts(model, 95), max_new_tokens=5).shape == (1, 100)


def test_what_needs_more_than_logits_is_refused_by_name():
    model, fast = compiled("llama", "cpu")
    options = {"output_hidden_states": True, "return_dict_in_generate": True}
    with pytest.raises(cupola.UnsupportedError, match="output_hidden_states"):
        fast.generate(**prompts(model, 3), **options)
    with pytest.raises(cupola.UnsupportedError, match="inputs_embeds"):
        fast.generate(inputs_embeds=torch.randn(1, 3, model.config.hidden_size))


def test_threads_see_only_their_own_requests(device):
    model, fast = compiled("llama", device)
    requests = [prompts(model, length) for length in range(2, 8)]
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda x: fast.generate(**x, max_new_tokens=6), requests)
    for request, result in zip(requests, results, strict=True):
        assert torch.equal(result, model.generate(**request, max_new_tokens=6))


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "t5"])
def test_it_saves_pickles_and_refits(name, device):
    (model, fast), file = compiled(name, device), io.BytesIO()
    cupola.save(fast, file)
    file.seek(0)
    loaded, request = cupola.load(file), prompts(model, 5, 2)
    for each in (loaded, pickle.loads(pickle.dumps(fast))):
        assert_same(model, each, request)
    assert (loaded.device, loaded.dtype) == (model.device, model.dtype)
    assert loaded.config.vocab_size == model.config.vocab_size

    other = tiny(name, seed=1).to(device)
    loaded.refit(other.state_dict())
    assert_same(other, loaded, request)
    assert_same(model, fast, request)


def test_a_stored_file_still_generates(device):
    """Never rebuild it: it stands for those that users have saved."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*planned again")
        fast = cupola.load(ENGINES / "generation" / "format4_t5.cupola", device)
    sample = load_file(ENGINES / "generation" / "format4_t5.safetensors", device)
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    logits = torch.stack(fast.generate(sample["input_ids"], **options).logits)
    torch.testing.assert_close(logits, sample["logits"], rtol=5e-3, atol=5e-3)


def test_a_model_in_sixteen_bits_with_the_default_limits(device):
    model = tiny("gpt2").to(device, torch.bfloat16)
    fast, request = (
        cupola.compile(model, cupola.Generation(), optimization_level=0),
        prompts(model, 5),
    )
    assert pickle.loads(pickle.dumps(fast)).dtype == torch.bfloat16
    torch.testing.assert_close(fast(**request).logits, model(**request).logits, rtol=0.1, atol=0.1)
    assert fast.generate(**request, max_length=128).shape == (1, 128)


def test_transformers_compiles_its_own_step_with_the_back_end(device, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(_core, "compile", builds := mock.Mock(wraps=_core.compile))
    model, config = tiny("llama").to(device), transformers.CompileConfig(backend=backend)
    config._compile_all_devices = True
    request = prompts(model, 5, 3) | {"max_new_tokens": 6}
    tokens = model.generate(**request, cache_implementation="static", compile_config=config)
    assert builds.call_count == 1
    assert torch.equal(tokens, model.generate(**request))


def tokenizer_of(words):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({x: i for i, x in enumerate(words)}, words[3]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=words[0])


def test_it_stops_at_a_string():
    model, fast = compiled("llama", "cpu")
    words = [f"w{i}x" for i in range(VOCABULARY - 1)] + ["abcdef"]  # transformers needs the last.
    request = prompts(model, 3) | {"max_new_tokens": 12, "tokenizer": tokenizer_of(words)}
    fifth = words[model.generate(**request)[0, 7]]
    tokens = fast.generate(**request, stop_strings=fifth)
    assert torch.equal(tokens, model.generate(**request, stop_strings=fifth))
    assert tokens.shape[1] <= 8


def test_it_drafts_for_another_model():
    (model, fast), other = compiled("llama", "cpu"), tiny("llama", seed=1)
    for target in (model, other):
        request = prompts(target, 5) | {"max_new_tokens": 9}
        expected = target.generate(**request)
        assert torch.equal(target.generate(**request, assistant_model=fast), expected)


def test_a_pipeline_takes_it(device):
    tokenizer = tokenizer_of(list(map(str, range(VOCABULARY))))
    model, fast = compiled("llama", device)
    pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=device)
    expected = pipe("5 9 11", max_new_tokens=6, do_sample=False)
    pipe.model = fast
    assert pipe("5 9 11", max_new_tokens=6, do_sample=False) == expected


def test_a_prompt_and_a_token_share_the_weights(device):
    model, fast = compiled("llama", device)
    assert fast.report.memory.weights < 1.1 * sum(x.nbytes for x in model.parameters())
    assert fast.report.comparison.error < 1e-4


def test_no_tactic_packs_a_large_weight_for_one_case_alone():
    """Left to itself, the planner folds a norm into the layer after it for some counts of rows."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=512, num_attention_heads=16, **sizes)
    model = transformers.LlamaForCausalLM(config).eval().half()
    with mock.patch("cupola.build.generator._gains_by_choosing", return_value=False):
        fast = build(model, LIMITS, target="sm_90")
    assert fast.report.memory.weights < 1.01 * sum(x.nbytes for x in model.parameters())


@pytest.mark.parametrize(
    ("model", "limits", "error", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), {}, cupola.InputError, "not a Linear"),
        (lambda: tiny("gpt2"), {"max_length": 500}, cupola.InputError, "only 128 positions"),
        (lambda: tiny("gpt2"), {"max_batch": 0}, cupola.InputError, "max_batch"),
        (lambda: tiny("gpt2").train(), {}, cupola.UnsupportedError, r"model\.eval\(\)"),
        (lambda: tiny("gpt_neo"), {}, cupola.UnsupportedError, "a cache of fixed size changes"),
        (lambda: tiny("mamba"), {}, cupola.UnsupportedError, "cannot be compiled for generation"),
    ],
)
def test_what_cannot_generate_is_refused(model, limits, error, message):
    with pytest.raises(error, match=message):
        cupola.compile(model(), cupola.Generation(**limits))
