"""The file format, its promise to last, and what happens to damaged files and caches."""

import json
import warnings
from pathlib import Path

import pytest
import torch
import xxhash
from harness import build
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn, randn

import cupola

ENGINES = Path(__file__).with_name("engines")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
        self.register_buffer("gain", randn(8, 1, 1), persistent=False)

    def forward(self, x):
        return self.norm(self.convolution(x)) * self.gain


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("engine") / "model.cupola"
    cupola.save(build(Model().eval(), [randn(1, 3, 5, 5)]), path)
    return path


def manifest_of(path):
    return json.loads(load_file(path)["manifest"].numpy().tobytes())


def test_it_is_a_safetensors_file_with_xxh64_checksums(saved):
    with safe_open(saved, "pt") as file:
        assert (file.metadata()["format"], file.metadata()["version"]) == ("cupola", "1")
    tensors = load_file(saved)
    checksums = manifest_of(saved)["checksums"]
    assert checksums.keys() == tensors.keys() - {"manifest"}
    for name, checksum in checksums.items():
        seed = xxhash.xxh64_intdigest(f"{name} f32{list(tensors[name].shape)}".encode())
        assert xxhash.xxh64_hexdigest(tensors[name].numpy().tobytes(), seed) == checksum


def test_it_holds_the_recipe_from_the_state_dict_to_the_folded_weights(saved):
    recipe, tensors = manifest_of(saved)["recipe"], load_file(saved)
    assert set(recipe["state_keys"]) == Model().state_dict().keys() - {"norm.num_batches_tracked"}
    stored = {f"weights/{name}" for name in recipe["names"]}
    assert tensors.keys() == stored | {"manifest", "constants/gain"}
    assert sorted(tuple(tensors[name].shape) for name in stored) == [(8,), (8, 3, 3, 3)]


def test_every_flipped_bit_and_every_cut_is_refused(saved, tmp_path):
    whole, damaged = saved.read_bytes(), tmp_path / "damaged.cupola"
    header_end = 8 + int.from_bytes(whole[:8], "little")
    places = [*range(len(whole[:header_end].rstrip())), *range(header_end, len(whole), 97)]
    for place in places:
        flipped = bytearray(whole)
        flipped[place] ^= 1
        for contents in (flipped, whole[:place]):
            damaged.write_bytes(contents)
            with pytest.raises(cupola.EngineFileError, match=r"damaged\.cupola"):
                cupola.load(damaged)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path, _: None, "No such file"),
        (lambda path, _: path.mkdir(), "directory"),
        (lambda path, _: path.touch(), "empty"),
        (lambda path, _: path.write_text("hello, this is no engine"), "not a file that"),
        (lambda path, _: torch.save({"w": randn(2)}, path), "torch.save"),
        (lambda path, _: save_file({"w": randn(2)}, path), "weights but no engine"),
        (
            lambda path, ours: path.write_bytes(ours.replace(b'"version":"1"', b'"version":"9"')),
            "Upgrade",
        ),
    ],
)
def test_another_kind_of_file_is_named_for_what_it_is(write, cause, saved, tmp_path):
    path = tmp_path / "other"
    write(path, saved.read_bytes())
    with pytest.raises(cupola.EngineFileError, match=cause):
        cupola.load(path)


@pytest.mark.parametrize("path", sorted(ENGINES.glob("*.cupola")), ids=lambda path: path.name)
def test_engines_of_earlier_releases_still_run(path, device):
    """Never rebuild these files: they stand for those that users have saved."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*planned again")
        compiled = cupola.load(path, device)
    sample = load_file(ENGINES / (path.stem.partition("_")[0] + ".safetensors"), device)
    result = compiled(sample["image"], ids=sample["ids"])
    torch.testing.assert_close(result["scores"], sample["scores"], rtol=5e-3, atol=5e-3)


def test_a_damaged_or_unusable_cache_only_costs_time(tmp_path, monkeypatch):
    def engine_bytes():
        path = tmp_path / "model.cupola"
        cupola.save(build(nn.Tanh(), [randn(8)], target="sm_80"), path)
        return {k: v.tolist() for k, v in load_file(path).items() if k.startswith("code/")}

    monkeypatch.setenv("CUPOLA_CACHE_DIR", str(tmp_path / "cache"))
    code = engine_bytes()
    (entry,) = (tmp_path / "cache" / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:-50])
    assert engine_bytes() == code
    monkeypatch.setenv("CUPOLA_CACHE_DIR", str(entry))  # A file, where a folder should be.
    assert engine_bytes() == code
