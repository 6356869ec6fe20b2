"""A compiled module in the place of its model, in the pipelines of three libraries."""

import gc
import io
import re
import weakref

import pytest
import torch
import transformers
from PIL import Image
from support.harness import assert_matches, build, eager_precision

import cupola
from examples import sentiment

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film"]
TEXTS = ["a good film", "bad", "a bad bad film"]
IDS = cupola.Input(min_shape=(1, 2), opt_shape=(2, 5), max_shape=(8, 16), dtype=torch.int64)


def reloaded(fast):
    cupola.save(fast, file := io.BytesIO())
    return cupola.load(io.BytesIO(file.getvalue()))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """The folder of a small classifier and its tokenizer."""
    folder = tmp_path_factory.mktemp("someones-home")
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.5,
        id2label={0: "sour", 1: "sweet"},
    )
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return str(folder)


def test_the_example(bert, monkeypatch, capsys, asked):
    monkeypatch.setattr("sys.argv", ["sentiment", "--model", bert, *TEXTS])
    sentiment.main()
    output = capsys.readouterr().out
    assert re.findall(r"(?:sour|sweet) [\d.]+  (.*)", output) == TEXTS
    assert float(re.search(r"at most (\S+)", output)[1]) < 1e-4


def test_transformers(bert, device):
    pipe = transformers.pipeline("text-classification", bert, device=device)
    expected, model = pipe(TEXTS[0]), pipe.model
    tokens = pipe.tokenizer(TEXTS[0], return_tensors="pt").to(device)
    fast = pipe.model = build(model, (), tokens)
    assert fast.config is model.config and (fast.device, fast.dtype) == (model.device, model.dtype)
    assert_matches(fast, model, (), {**tokens, "return_dict": True, "output_attentions": None})
    with pytest.raises(cupola.InputError, match="'return_dict' is not at its default"):
        fast(**tokens, return_dict=False)

    weight = weakref.ref(model.classifier.weight)
    del model
    gc.collect()
    assert weight() is None

    cupola.save(fast, file := io.BytesIO())
    assert b"someones-home" not in file.getvalue()
    loaded = reloaded(fast)
    assert type(loaded.config) is transformers.BertConfig
    anew = transformers.pipeline(pipe.task, loaded, tokenizer=pipe.tokenizer, device=device)
    for each in (pipe, anew):
        assert each(TEXTS[0]) == [pytest.approx(expected[0], abs=1e-5)]
        assert "CompiledModule" in repr(each)


def test_a_pipeline_that_reads_the_signature(bert):
    """It passes `use_cache=False` only to a model that has that parameter."""
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": len(WORDS), "pad_token_id": 0}
    model = transformers.GPT2ForSequenceClassification(transformers.GPT2Config(**sizes)).eval()
    pipe = transformers.pipeline("text-classification", model, tokenizer=bert, device="cpu")
    expected, tokens = pipe(TEXTS[0]), pipe.tokenizer(TEXTS[0], return_tensors="pt")
    pipe.model = build(model, (), {**tokens, "use_cache": False})
    assert pipe(TEXTS[0]) == [pytest.approx(expected[0], abs=1e-5)]


def test_sentence_transformers(bert, device):
    library = pytest.importorskip("sentence_transformers")
    encoder = library.SentenceTransformer(bert, device=device).eval()
    expected = encoder.encode(TEXTS, convert_to_tensor=True)
    tokens = dict.fromkeys(encoder.tokenizer(""), IDS)
    encoder[0].model = build(encoder[0].model, (), tokens | {"return_dict": True})
    assert encoder.device.type == device and encoder[0].get_embedding_dimension() == 8
    for size in (1, 3):
        found = encoder.encode(TEXTS, batch_size=size, convert_to_tensor=True)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def stable_diffusion(**parts):
    """A tiny pipeline, with a denoiser and those `parts`."""
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=8,
        attention_head_dim=1,
    ).eval()
    absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "safety_checker"])
    return diffusers.StableDiffusionPipeline(
        unet=unet,
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        feature_extractor=None,
        requires_safety_checker=False,
        **absent | parts,
    )


def test_the_example_of_a_whole_diffusers_pipeline(tmp_path, monkeypatch, capsys, asked):
    diffusers = pytest.importorskip("diffusers")
    from examples import text_to_image

    words = {
        word: index for index, word in enumerate(["<|endoftext|>", "<|startoftext|>", "a</w>"])
    }
    config = transformers.CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        bos_token_id=1,
        eos_token_id=0,
    )
    stable_diffusion(
        vae=diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2),
        text_encoder=transformers.CLIPTextModel(config),
        tokenizer=transformers.CLIPTokenizer(vocab=words, merges=[], model_max_length=8),
    ).save_pretrained(tmp_path)

    picture = tmp_path / "a picture.png"
    arguments = ["a a", str(picture), "--model", str(tmp_path), "--steps", "2"]
    monkeypatch.setattr("sys.argv", ["text_to_image", *arguments])
    text_to_image.main()
    output = capsys.readouterr().out
    assert re.findall(r"Compiled the (\w+)", output) == ["text_encoder", "unet", "decoder"]
    assert re.search(r"Eager takes [\d.]+ s, and Cupola [\d.]+ s", output)
    bound = 0.05 if torch.cuda.is_available() else 1e-4  # There it is in bfloat16.
    assert float(re.search(r"on average (\S+)", output)[1]) < bound
    assert Image.open(picture).size == (8, 8)


def test_diffusers(device):
    pipe = stable_diffusion().to(device)
    unet = pipe.unet
    text, latents = torch.randn(2, 3, 8, device=device), torch.randn(1, 4, 4, 4, device=device)

    def draw():
        prompts = {"prompt_embeds": text[:1], "negative_prompt_embeds": text[1:]}
        with eager_precision("fp32", device):
            return pipe(**prompts, latents=latents, num_inference_steps=2, output_type="latent")[0]

    expected, step = draw(), torch.tensor(1, device=device)
    fast = build(
        unet, (latents.repeat(2, 1, 1, 1), step, text), {"return_dict": False}, precision="fp32"
    )
    for pipe.unet in (fast, reloaded(fast)):
        assert pipe.to(device).device == unet.device and pipe.dtype == torch.float32
        assert pipe.unet.time_embedding.linear_1.in_features == 8
        torch.testing.assert_close(draw(), expected, atol=1e-3, rtol=1e-3)
