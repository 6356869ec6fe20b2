"""The `cupola` command, run in this process but for what needs one of its own."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
from support.engine_files import ENGINES
from support.harness import assert_matches
from support.scripting import script, trace
from torch import nn

import cupola
from cupola.cli import examples, main, shapes
from cupola.cli.baseline import Baseline

QUICK = ("--device", "cpu", "--duration", "0.02")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(10, 8), nn.Linear(8, 3)

    def forward(self, ids, gain):
        steps = torch.arange(ids.size(1), device=ids.device)[:, None]
        return self.head(self.table(ids) + steps) * gain


def tagger_inputs(batch, device="cpu"):
    return torch.randint(10, (batch, 5), device=device), torch.randn(3, device=device)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model, its exported program with a dynamic batch, and its engine."""
    folder, model = tmp_path_factory.mktemp("my models"), Tagger().eval()
    batch = {"ids": {0: torch.export.Dim("batch", min=1, max=64)}, "gain": None}
    program = torch.export.export(model, tagger_inputs(2), dynamic_shapes=batch)
    torch.export.save(program, folder / "tagger.pt2")
    assert main(["compile", str(folder / "tagger.pt2"), "--target", "cpu", "-s", "1..4..8x5"]) == 0
    return model, folder / "tagger.pt2", folder / "tagger.cupola"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command that must end with `status`. Gives its JSON, or else all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        capsys.readouterr()
        try:
            ended = main([str(word) for word in words])
        except SystemExit as exit:
            ended = exit.code
        out, err = capsys.readouterr()
        assert ended == status, out + err
        return json.loads(out) if "--json" in words else out + err

    return run


@pytest.mark.parametrize(
    "text", ["1x3x224", "1,3,224", "(1, 3, 224)", "[1,3,224]", "1X3\u00d7224", "1 3 224", "1*3*224"]
)
def test_a_shape_as_people_type_it(text):
    assert shapes.parse(text) == [shapes.Shape(None, [(1,), (3,), (224,)], None)]


def test_names_ranges_and_dtypes():
    assert shapes.parse("ids:1..8..32,128:int64,batch['mask']=1..4x2, x=()") == [
        shapes.Shape("ids", [(1, 8, 32), (128,)], "int64"),
        shapes.Shape("batch['mask']", [(1, 4), (2,)], None),
        shapes.Shape("x", [], None),
    ]


def test_compile_keeps_ranges_and_inspect_shows_them(saved, run):
    model, _, engine = saved
    for batch in (1, 8):
        assert_matches(cupola.load(engine), model, tagger_inputs(batch))
    found = run("inspect", engine, "--json", "--trace", "trace.json")
    assert found["signature"]["sizes"] == {"n0": {"min": 1, "usual": 4, "max": 8}}
    assert found["signature"]["outputs"][0]["shape"] == ["n0", 5, 3]
    assert found["report"]["comparison"]["error"] < 1e-5
    assert json.loads(Path("trace.json").read_text())["traceEvents"]
    text = run("inspect", engine, "--kernels")
    assert "int64 [n0, 5]" in text and "1 to 8, tuned for 4" in text and "head" in text


@pytest.mark.parametrize("path", sorted(ENGINES.glob("*.cupola")), ids=lambda path: path.stem)
def test_inspect_reads_every_format(path, run):
    image = run("inspect", path, "--json")["signature"]["inputs"][0]
    shapes = {"format1": ["n0", 3, 10, 10], "format2": ["n0", 3, 6, 6], "format3": [3, 3, 6, 6]}
    shapes["format4"] = shapes["format2"]
    assert (image["dtype"], image["shape"]) == ("float32", shapes[path.name.partition("_")[0]])


def test_compile_for_a_gpu_that_is_absent(saved, run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    words = ("compile", saved[1], "--output=~", "--target", "sm_80", "-p", "fp16", "-O0", "--json")
    assert run(*words, "--device", "cpu")["report"]["target"]["architecture"] == "sm_80"
    assert "sm_80" in run("inspect", "~/tagger.cupola")


@pytest.mark.parametrize("way", ["traced", "scripted"])
def test_compile_takes_torchscript(way, device, run):
    model = Tagger().eval()
    (trace(model, tagger_inputs(2)) if way == "traced" else script(model)).save("model.pt")
    words = ("compile", "model.pt", "--device", device, "-O0", "-p", "fp32")
    if way == "scripted":
        assert "--shape ids=" in run(*words, status=2)
        words += ("--shape", "gain=3", "--shape", "2,5:i64")
    assert "Wrote model.cupola" in run(*words)
    assert_matches(cupola.load("model.cupola"), model.to(device), tagger_inputs(2, device))


def test_a_dry_run_lists_fallbacks_and_writes_nothing(saved, run):
    words = ("compile", saved[1], "-o", "out.cupola", "--dry-run")
    assert "one engine" in run(*words)
    found = run(*words, "--torch-executed-ops", "aten.linear", "--no-fallback", "--json", status=3)
    assert [(each["op"], each["module"]) for each in found["fallbacks"]] == [
        ("aten.linear", "head")
    ]
    found = run(*words, "--torch-executed-modules", "head", "--json")
    assert [each["op"] for each in found["fallbacks"]] == ["aten.linear"]
    assert not os.listdir()


class Planted:
    """Unpickling it makes a folder."""

    def __reduce__(self):
        return os.mkdir, ("planted",)


FILES = {
    "only weights": lambda path: torch.save(nn.Linear(2, 2).state_dict(), path),
    "only weights,": lambda path: torch.save({}, path, _use_new_zipfile_serialization=False),
    "holds only": lambda path: safetensors.torch.save_file({"x": torch.ones(1)}, path),
    "pickled Python object": lambda path: torch.save([nn.ReLU(), Planted()], path),
    "an ONNX model": lambda path: path.write_bytes(b"\x08\x08\x12\x07pytorch"),
    "a TensorRT engine": lambda path: path.write_bytes(b"ftrt" + bytes(60)),
    "git lfs pull": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "incomplete": lambda path: path.write_bytes(b"PK\x03\x04" + bytes(99)),
    "is empty": Path.touch,
    "no kind of model": lambda path: path.write_text("import torch\n"),
    "Is a directory": Path.mkdir,
    "No such file": lambda path: None,
    "compiled already": lambda path: path.write_bytes(
        (ENGINES / "format2_cpu.cupola").read_bytes()
    ),
}


@pytest.mark.parametrize("words", FILES)
def test_a_wrong_file_is_named_for_what_it_is(words, run):
    FILES[words](Path("model.pt2"))
    assert words in run("compile", "model.pt2", "--json", status=2)["error"]
    assert not Path("planted").exists()


@pytest.mark.parametrize("place", ["weights", "name", "method"])
@pytest.mark.parametrize("way", ["exported", "scripted"])
def test_a_damaged_model_is_refused(way, place, saved, run):
    model, path = saved[0], Path("model.pt")
    path.write_bytes(saved[1].read_bytes()) if way == "exported" else script(model).save(str(path))
    data = bytearray(path.read_bytes())
    entry = data.rindex(b"PK\x01\x02")  # The last in the archive's directory
    weights = data.index(model.head.weight.detach().numpy().tobytes())
    data[{"weights": weights, "name": entry + 46, "method": entry + 10}[place]] ^= 0x80
    path.write_bytes(data)
    assert "damaged" in run("compile", path, "-s", "2x5:i64", "-s", "3", "--dry-run", status=2)


def test_a_script_whose_name_is_not_utf8(run):
    script(nn.ReLU()).save("model.pt")
    path = Path("model.pt").rename(os.fsdecode(b"mod\xe8le.pt"))
    assert run("compile", path, "-s", "3", "--dry-run", "--json")["engines"] == 1


def test_a_module_to_import_that_fails_or_is_given_as_a_file(saved, run):
    Path("my_ops.py").write_text("1 / 0")
    assert "module's name" in run("compile", saved[1], "--dry-run", "--import=my_ops.py", status=2)
    assert "ZeroDivision" in run("compile", saved[1], "--dry-run", "--import=my_ops", status=2)


def test_a_result_of_an_unknown_class_names_its_module(saved, run):
    leaf, unknown = rb"[1, {\"type\": null", rb"[1, {\"type\": \"library.outputs.Result\""
    path = edited(saved[1], "model.json", lambda data: data.replace(leaf, unknown))
    assert "(--import library.outputs)" in run("compile", path, "--dry-run", status=2)


def edited(source, entry, edit):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile("edited.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name.endswith(entry) else old.read(name))
    return "edited.pt2"


@pytest.mark.parametrize(
    ("entry", "old", "new"),
    [
        ("weights_config.json", '"use_pickle": false', '"use_pickle": true'),
        ("model.json", '"expr_str": "', "\"expr_str\": \"__import__('os').mkdir('planted') or "),
        ("model.json", '"guards_code": [', '"guards_code": ["open(\'planted\', \'w\')"], "x": ['),
        ("model.json", '"forward_arg_names": ["ids', '"forward_arg_names": ["ids=print()'),
    ],
)
def test_a_program_with_code_in_it_is_refused(entry, old, new, saved, run):
    path = edited(saved[1], entry, lambda data: data.replace(old.encode(), new.encode()))
    assert "could run any code" in run("compile", path, "--dry-run", status=2)
    assert not Path("planted").exists()


def test_pickled_examples_are_left_unread(saved, run):
    torch.save(((Planted(),), {}), "examples.pt")
    path = edited(saved[1], "sample_inputs/model.pt", lambda _: Path("examples.pt").read_bytes())
    assert "one engine" in run("compile", path, "--dry-run")
    assert not Path("planted").exists()


def test_a_gpus_program_loads_without_one(saved, run):
    on_cpu, on_gpu = b'"type": "cpu", "index": null', b'"type": "cuda", "index": 7'
    path = edited(saved[1], ".json", lambda data: data.replace(on_cpu, on_gpu))
    run("compile", path, "--target", "cpu", "--no-verify")
    assert_matches(cupola.load("edited.cupola"), saved[0], tagger_inputs(3))


def test_a_pytorch_without_torchscript_says_so(run, monkeypatch):
    script(nn.ReLU()).save("model.pt")
    monkeypatch.delattr("torch.jit._serialization.load")
    assert "cannot read: compile it with an older" in run("compile", "model.pt", status=3)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("compile MODEL -o MODEL", 2, "also uses"),
        ("compile MODEL -o missing/out.cupola", 2, "no folder missing"),
        ("compile MODEL -o missing/", 2, "no folder missing/"),
        ("compile MODEL -o out --trace ENGINE", 2, "will not overwrite"),
        ("compile MODEL -o out --shape=-1x5", 2, "is no shape"),
        ("compile MODEL -o out --shape 8..2x5", 2, "min..usual..max"),
        ("compile MODEL -o out --shape idz=2x5", 2, "the inputs are ids, gain"),
        ("compile MODEL -o out --shape 2x5:int65", 2, "no dtype"),
        ("compile MODEL -o out --shape 2x6", 2, "fixed size 5: export the model again"),
        ("compile MODEL -o out --precision int8", 2, "precision must be"),
        ("compile MODEL -o out --import no_such_module", 2, "cannot import"),
        ("compile MODEL -o out --device cuda:99", 4, "no cuda:99"),
        ("inspect MODEL", 2, "cupola compile"),
        ("bench ENGINE --against eager", 2, "--against needs a model"),
        ("bench ENGINE -O0", 2, "--optimization-level needs a model"),
        ("bench ENGINE --shape 9x5", 2, "ids"),
        ("bench ENGINE --shape 999999999999999x5", 4, "no memory"),
        ("bench ENGINE --inputs MODEL", 2, ".npy"),
        ("bench ENGINE --inputs gone.npy", 2, "gone.npy: No such file"),
        ("bench ENGINE --baseline MODEL", 2, "not the JSON"),
        ("bench ENGINE --duration nan", 2, "positive number"),
        ("bench --help", 0, "--baseline"),
    ],
)
def test_mistakes(words, status, message, saved, run):
    paths = {"MODEL": saved[1], "ENGINE": saved[2]}
    before = [path.read_bytes() for path in paths.values()]
    assert message in run(*(paths.get(word, word) for word in words.split()), status=status)
    assert [path.read_bytes() for path in paths.values()] == before and not os.listdir()


def test_an_engine_does_not_replace_a_pipe(saved, run):
    os.mkfifo("pipe")
    assert "no regular file" in run("compile", saved[1], "-o", "pipe", status=2)


def test_bench_takes_inputs_from_files(saved, run, monkeypatch):
    ids, gain = tagger_inputs(7)
    numpy.save("ids.npy", numpy.asfortranarray(ids.numpy().astype(">i4")))
    numpy.save("gain=1.npy", gain.double().numpy())
    safetensors.torch.save_file({"gain": gain, "ids": ids}, "both.safetensors")
    seen = []
    original = cupola.CompiledModule.profile
    monkeypatch.setattr(
        cupola.CompiledModule, "profile", lambda m, *x: seen.append(x) or original(m, *x)
    )
    run("bench", saved[2], *QUICK, "-i", "gain=1.npy", "-i", "ids=ids.npy")
    run("bench", saved[2], *QUICK, "--inputs", "both.safetensors")
    torch.testing.assert_close(seen, [(ids, gain)] * 2)
    assert "cannot hold" in run("bench", saved[2], *QUICK, "-i", "gain=1.npy", status=2)


def test_bench_a_model_against_its_peers(saved, device, run, monkeypatch):
    def noisy(module):
        print("A peer's chatter")
        return module

    monkeypatch.setattr(torch, "compile", noisy)  # Inductor itself takes half a minute.
    words = ("bench", saved[1], *QUICK, "--device", device, "-O0", "--against", "eager,inductor")
    found = run(*words, "--json")
    latencies = list(found["latency_us"].values())
    assert latencies == sorted(latencies) and latencies[0] > 0
    assert found["calls_per_second"] * found["time_us"] == pytest.approx(1e6)
    assert (found["gpu_us"] is None) == (device == "cpu")
    assert [x for x, peer in found["against"].items() if peer["time_us"]] == ["eager", "inductor"]
    assert any("matmul" in name for name in found["report"]["rows"])


def test_a_baseline_fails_a_slowdown_and_must_be_alike(saved, run):
    assert "p99" in run("bench", saved[2], *QUICK, "-o", "first.json")
    first = json.loads(Path("first.json").read_text())
    assert first["subject"]["inputs"][0]["shape"] == [4, 5]

    def against(status, subject=(), **changes):
        data = first | changes | {"subject": first["subject"] | dict(subject)}
        Path("old.json").write_text(json.dumps(data), "utf-16")
        return run("bench", saved[2], *QUICK, "--baseline", "old.json", status=status)

    text = against(1, time_us=1e-6, report={"rows": {"[b]gone\x1b": 9e6}})
    assert "SLOWER" in text and "[b]gone\\x1b" in text
    assert "another device: NVIDIA T4" in against(2, {"device": "NVIDIA T4"})
    assert "another model" in against(2, {"weights": 10**6})
    assert "another set of inputs" in against(2, {"inputs": []})
    assert "SLOWER" not in against(0, time_us=1e9)


@pytest.mark.parametrize(
    ("time", "spread", "is_slower"), [(102, 0, False), (104, 0, True), (104, 0.1, False)]
)
def test_what_counts_as_beyond_noise(time, spread, is_slower):
    baseline = Baseline(Path(), {}, 100, 0.01, {"a": 50, "b": 2, "c": 48})
    verdict = baseline.judge(time, spread, {"a": 52, "b": 3, "d": 47}, 0.03)
    assert verdict.is_slower == is_slower
    assert [each.name for each in verdict.moved] == ["c", "d", "b"]


def test_ctrl_c_leaves_the_old_engine(saved, run, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    before = saved[2].read_bytes()
    monkeypatch.setattr(cupola._core, "compile", interrupt)
    assert "Interrupted" in run("compile", saved[1], "--target", "cpu", status=130)
    assert saved[2].read_bytes() == before


def test_doctor_says_what_is_missing(run):
    found = {
        each["name"]: each
        for each in run("doctor", "--json", status=not torch.cuda.is_available())["findings"]
    }
    assert found["NVRTC"]["found"][:3] == torch.version.cuda[:3] and not found["NVRTC"]["remedy"]
    assert found["PyTorch"]["found"].startswith(torch.__version__)
    if not torch.cuda.is_available():
        assert "release 580" in run("doctor", status=1)


@pytest.mark.gpu
def test_doctor_finds_the_gpu(run):
    assert torch.cuda.get_device_name(0) in run("doctor")


def test_inspect_imports_no_pytorch_and_outlives_its_reader(saved):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-X", "importtime", "-m", "cupola", "inspect", saved[2]]
    ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert ended.returncode == 141 and "Error" not in ended.stderr
    assert "cupola.report.tables" in ended.stderr and " torch\n" not in ended.stderr


def test_trtexecs_spellings(saved, run):
    model, program, _ = saved
    ranges = ("--minShapes='ids':1x5", "--optShapes=ids:2x5,gain:3", '--maxShapes="ids":6x5')
    run("compile", program, "--device=cpu", "--bf16", "--saveEngine=a.plan", *ranges)
    found = run("inspect", "--loadEngine=a.plan", "--json")
    assert found["signature"]["sizes"] == {"n0": {"min": 1, "usual": 2, "max": 6}}
    assert "bf16" in {kernel["arithmetic"] for kernel in found["report"]["kernels"]}
    found = run("bench", "--loadEngine=a.plan", "--shapes=ids:6x5", "--json", *QUICK)
    assert found["subject"]["inputs"][0]["shape"] == [6, 5]
    run("bench", program, "--saveEngine=b.plan", *QUICK)
    assert_matches(cupola.load("b.plan"), model, tagger_inputs(2))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--fp16 --bf16", "one precision"),
        ("--fp16 -p tf32", "one precision"),
        ("--int8 --fp8", "one way to quantise"),
        ("--minShapes=ids:1x5 --maxShapes=ids:4x5", "'ids' needs --optShapes"),
        ("--minShapes=ids:1x5 --optShapes=ids:4x5", "both or neither"),
        ("--minShapes=ids:5x5 --optShapes=ids:4x5 --maxShapes=ids:8x5", "<= --optShapes"),
        ("--minShapes=ids:1 --optShapes=ids:4x5 --maxShapes=ids:8x5", "differ in rank"),
        ("--optShapes=ids:4x5 --optShapes=ids:2x5", "two shapes"),
        ("--loadEngine=a.plan", "name one file"),
    ],
)
def test_mistakes_in_trtexecs_spellings(words, message, saved, run):
    assert message in run("bench", saved[1], *words.split(), status=2)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (torch.tensor([1e6]), torch.float16),
        (torch.tensor([1e300], dtype=torch.float64), torch.float32),
        (torch.tensor([1j]), torch.float32),
        (torch.tensor([200], dtype=torch.uint8), torch.int8),
        (torch.tensor([0.5]), torch.int64),
        (torch.tensor([2]), torch.bool),
    ],
)
def test_values_that_do_not_fit_their_input_are_refused(value, dtype):
    with pytest.raises(cupola.InputError, match="cannot hold"):
        examples.converted("x", value, dtype)
