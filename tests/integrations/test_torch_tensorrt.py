"""Scripts that were written for Torch-TensorRT, with only their import changed."""

import importlib.util
import io
import json
import pickle
import re
import warnings
from pathlib import Path

import pytest
import torch
from support.harness import Parts, assert_matches
from support.quantized import SIGNED, Layer
from support.scripting import trace
from torch import nn

import cupola
from cupola import torch_tensorrt
from cupola.torch_tensorrt import Device, Input, _settings, dtype, dynamo, logging, runtime

HALF = {torch.half}
QUICK = {"optimization_level": 0}

pytestmark = pytest.mark.usefixtures("drop_in")


def convnet():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).eval()


class Attention(nn.Module):
    def forward(self, query, key, value):
        scores = torch.bmm(query, key.transpose(1, 2)) / query.size(-1) ** 0.5
        return torch.bmm(torch.softmax(scores, dim=-1), value)


class Bessel(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x + 1) * 2


@pytest.mark.parametrize("extra", [{}, {"output_format": "fx"}])
def test_an_input_spec_with_old_and_invented_settings(device, asked, extra):
    model, x = convnet().to(device), torch.randn(1, 3, 8, 8, device=device)
    with pytest.warns(UserWarning, match="'opt_level'.*nearest is 'optimization_level'") as caught:
        fast = torch_tensorrt.compile(
            model,
            inputs=[Input(shape=torch.Size([1, 3, 8, 8]), dtype=torch.float)],
            ir="dynamo",
            truncate_long_and_double=True,
            enabled_precisions={torch.half},
            opt_level="max",
            **extra,
        )
    assert [each.filename for each in caught] == [__file__]
    assert (asked[0]["precision"], asked[0]["optimization_level"]) == ("fp16", 3)
    assert_matches(fast, model, (x,), precision="fp16")


@pytest.mark.parametrize("backend", ["tensorrt", "torch_tensorrt"])
def test_the_back_ends(device, asked, backend):
    model, x = convnet().to(device), torch.randn(1, 3, 8, 8, device=device)
    options = {"truncate_long_and_double": True, "enabled_precisions": {torch.half}}
    fast = torch.compile(model, backend=backend, options=options)
    assert_matches(fast, model, (x,), precision="fp16")
    assert [each["precision"] for each in asked] == ["fp16"]


@pytest.mark.parametrize("ir", ["torchscript", "torch_compile", "dynamo"])
def test_each_ir(device, asked, ir, capsys):
    model, x = convnet().to(device), torch.randn(1, 3, 8, 8, device=device)
    source = trace(model, x) if ir == "torchscript" else model
    extra = {"optimization_level": 5, "debug": True} if ir == "dynamo" else {}
    fast = torch_tensorrt.compile(source, ir=ir, inputs=[x], enabled_precisions=HALF, **extra)
    assert len(asked) == (ir != "torch_compile")
    assert_matches(fast, model, (x,), precision="fp16")
    assert [each["optimization_level"] for each in asked] == [extra.get("optimization_level", 3)]
    assert ("all in one engine" in capsys.readouterr().err) == (ir == "dynamo")


def test_one_tensor_three_times(device):
    t = torch.randn(2, 64, 32, device=device)
    fast = torch_tensorrt.compile(Attention(), inputs=[t, t, t]).to(t.device)
    inputs = [torch.randn_like(t) for _ in range(3)]
    assert_matches(fast, Attention(), inputs, precision="tf32")
    assert any("attention" in each.ops for each in fast.report.kernels)


def test_a_program_exported_with_one_tensor_three_times_is_refused(asked):
    t = torch.randn(2, 4, 8)
    with pytest.raises(cupola.UnsupportedError, match="would ignore query, key:"):
        dynamo.compile(torch.export.export(Attention(), (t, t, t)))


def test_an_exported_program_in_inference_mode(device, tmp_path):
    with torch.inference_mode():
        model, inputs = mlp().to(device), [torch.randn(2, 8, device=device)]
        fast = dynamo.compile(
            torch.export.export(model, tuple(inputs)),
            inputs,
            enabled_precisions={torch.half},
            debug=False,
            min_block_size=1,
            timing_cache_path=str(tmp_path / "timing_cache.bin"),
        )
        assert_matches(fast, model, inputs, precision="fp16")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"precision": "tf32", "optimization_level": 3, "fallback": True}),
        ({"disable_tf32": True, "enabled_precisions": {torch.float}}, {"precision": "fp32"}),
        ({"enabled_precisions": [dtype.float, dtype.half]}, {"precision": "fp16"}),
        ({"enabled_precisions": torch.bfloat16}, {"precision": "bf16"}),
        ({"precision": torch.half}, {"precision": "fp16"}),
        (
            {"enable_autocast": True, "autocast_low_precision_type": torch.bfloat16},
            {"precision": "bf16"},
        ),
        ({"autocast_low_precision_type": torch.bfloat16}, {"precision": "tf32"}),
        ({"optimization_level": None}, {"optimization_level": 3}),
        ({"optimization_level": 9}, {"optimization_level": 5}),
        ({"require_full_compilation": True}, {"fallback": False}),
        (
            {"torch_executed_ops": {"prim::ListConstruct", "aten::relu"}},
            {"torch_executed_ops": ["aten::relu"]},
        ),
        ({"dla_sram_size": 1 << 20, "calibrator": None, "torch_executed_modules": []}, {}),
        ({"capability": torch_tensorrt.EngineCapability.default}, {}),
    ],
)
def test_settings_become_options(settings, expected):
    with warnings.catch_warnings(action="error"):
        assert _settings.Settings.parse(settings).options.items() >= expected.items()


@pytest.mark.parametrize(
    ("attempt", "reason"),
    [
        (lambda: Device("dla:0", allow_gpu_fallback=True), "DLA"),
        (lambda: Device(gpu_id=0, dla_core=0), "DLA"),
        (lambda: torch_tensorrt.compile(mlp(), inputs=[], dla_sram_size=4096), "DLA"),
        (lambda: torch_tensorrt.compile(mlp(), enable_weight_streaming=True), "stream"),
        (lambda: torch_tensorrt.compile(mlp(), enabled_precisions={dtype.f4}), "4-bit"),
        (lambda: runtime.weight_streaming(mlp()), "stream"),
        (lambda: torch_tensorrt.convert_method_to_trt_engine(mlp()), "no TensorRT engines"),
        (lambda: dynamo.convert_exported_program_to_serialized_trt_engine(0), "no TensorRT"),
        (lambda: dynamo.conversion.dynamo_tensorrt_converter("aten.gelu"), "converters"),
        (lambda: dynamo.conversion.plugins.custom_op("my::op"), "plugins"),
        (lambda: torch_tensorrt.save(mlp(), "x", output_format="executorch"), "executorch"),
        (lambda: torch_tensorrt.distributed.distributed_context(0), "distributed_context.*one"),
        (lambda: dynamo.lowering.TORCH_TRT_DECOMPOSITIONS.pop(0), "DECOMPOSITIONS.*passes"),
        (lambda: dynamo.utils.unwrap_tensor_shape(0), "dynamo.utils.unwrap_tensor_shape"),
        (lambda: dynamo.CompilationSettings(cpu_memory_budget=9), "cpu_memory_budget"),
    ],
)
def test_refusals_give_their_reason(attempt, reason):
    with pytest.raises(cupola.UnsupportedError, match=reason):
        attempt()


def test_int8_leaves_a_model_that_came_quantised_as_it_is():
    settings = {"inputs": [torch.randn(3, 8)], "enabled_precisions": {torch.int8}, **QUICK}
    with pytest.warns(UserWarning, match="No layer is quantised"):
        torch_tensorrt.compile(mlp(), **settings)
    model = Parts(lambda m, x: m.layer(SIGNED(x)), layer=Layer(4, 8))
    with warnings.catch_warnings(action="error", category=UserWarning):
        compiled = torch_tensorrt.compile(model, **settings)
    assert torch.equal(compiled(*settings["inputs"]), model(*settings["inputs"]))


@pytest.mark.parametrize(
    ("attempt", "name"),
    [
        (lambda: torch_tensorrt.compile(mlp(), workspace_size="1GB"), "workspace_size"),
        (lambda: torch_tensorrt.compile(mlp(), dryrun=["a.txt"]), "dryrun"),
        (lambda: torch_tensorrt.save(mlp(), "x", extra_files={"blob": b"\xff"}), "'blob'"),
        (lambda: torch_tensorrt.MutableTorchTensorRTModule(torch.relu), "nn.Module"),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(attempt, name):
    with pytest.raises(cupola.InputError, match=name):
        attempt()


def test_devices_and_dtypes():
    assert [Device(x).gpu_id for x in ("cuda:1", "GPU:2", "cuda")] == [1, 2, 0]
    oldest = {"device_type": torch_tensorrt.DeviceType.GPU, "gpu_id": 99, "dla_core": 0}
    for device in (oldest, Device(gpu_id=99), "cuda:99", torch.device("cuda:99"), 99):
        with pytest.raises(cupola.DeviceError, match="there is no cuda:99"):
            torch_tensorrt.compile(mlp(), inputs=[Input((1, 8))], device=device)
    assert dtype.half is dtype.f16 is dtype._from(torch.half) is dtype._from("float16")
    assert dtype.long.to(torch.dtype) is torch.int64


def test_input():
    ids = Input((4, 50), dtype=torch.int32, tensor_domain=(3, 6), name="ids")
    assert ids.shape == (4, 50) and ids.dtype is dtype.i32
    assert ids.example_tensor().unique().tolist() == [3, 4, 5]
    image = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)
    (spec,) = Input.from_tensors([image])
    assert spec.torch_tensor is image and spec.example_tensor().stride() == image.stride()
    assert Input.equivalent_spec(spec, Input(image.shape, dtype=dtype.f32, format=spec.format))
    bounds = ("min_shape", "opt_shape", "max_shape")
    profiles = [dict(zip(bounds, x, strict=True)) for x in ([[2], [4], [8]], [[1], [1], [3]])]
    assert Input(profiles=profiles).shape == dict(zip(bounds, [(1,), (4,), (8,)], strict=True))
    assert Input(shape_ranges=[([1], [2], [3])]).example_tensor("max_shape").shape == (3,)
    with pytest.raises(ValueError, match="all of min_shape"):
        Input(min_shape=(1,), max_shape=(2,))


def test_ranges_through_trace(device, asked):
    model = mlp().to(device)
    inputs = [Input(min_shape=(1, 8), opt_shape=(1, 8), max_shape=(6, 8), shared_dims={0: "n"})]
    fast = dynamo.compile(dynamo.trace(model, inputs), arg_inputs=inputs, disable_tf32=True)
    for batch in (1, 6):
        assert_matches(fast, model, (torch.randn(batch, 8, device=device),))
    with pytest.raises(cupola.InputError):
        fast(torch.randn(7, 8, device=device))


def test_keyword_inputs_for_a_model_with_no_weights(device, asked):
    spec = Input((2, 4, 8))
    fast = torch_tensorrt.compile(
        Attention(), arg_inputs=spec, kwarg_inputs={"key": spec, "value": spec}, disable_tf32=True
    )
    q, k, v = torch.randn(3, 2, 4, 8, device=device)
    assert_matches(fast, Attention(), (q,), {"key": k, "value": v})


def test_half_inputs_convert_a_copy_of_a_float_model(device, asked):
    model, x = convnet().to(device), torch.randn(1, 3, 8, 8, device=device).half()
    spec = Input(x.shape, dtype=torch.half)
    fast = torch_tensorrt.ts.compile(trace(model, x.float()), [spec], enabled_precisions=HALF)
    assert model[0].weight.dtype == torch.float32
    assert_matches(fast, model.half(), (x,))


@pytest.mark.gpu
def test_what_is_on_the_cpu_is_compiled_for_the_gpu(asked):
    model, x = mlp(), torch.randn(2, 8)
    sources = (model, torch.export.export(model, (x,)))
    results = [torch_tensorrt.compile(each, inputs=[x], disable_tf32=True) for each in sources]
    assert model[0].weight.is_cpu
    for fast in results:
        assert_matches(fast, model.cuda(), (x.cuda(),))
    torch_tensorrt.compile(model, inputs=[x], offload_module_to_cpu=True)
    assert model[0].weight.is_cpu


class Ramp(nn.Module):
    def forward(self, input):
        ramp = torch.arange(input.size(0), device=input.device)
        return input + ramp.to(input.device, input.dtype)


def test_a_program_from_another_device_is_moved_as_a_copy():
    shapes = [{0: torch.export.Dim("n", max=9)}]
    program = torch.export.export(Ramp(), (torch.ones(4, device="meta"),), dynamic_shapes=shapes)
    program.example_inputs, before = None, str(program)
    fast = dynamo.compile(program, [torch.randn(4)], require_full_compilation=True, **QUICK)
    assert fast.report.comparison.error == 0 and str(program) == before
    assert_matches(fast, Ramp(), (torch.randn(7),))


def test_a_dry_run_builds_nothing(asked, tmp_path, capsys):
    model, x, path = Bessel(), torch.randn(4), tmp_path / "dry run.txt"
    assert torch_tensorrt.compile(model, inputs=[x], dryrun=str(path)) is model
    assert re.search(r"bessel_j0 at test_torch_tensorrt.py:\d+", path.read_text())
    assert capsys.readouterr().out == path.read_text() and not asked
    with pytest.warns(UserWarning, match="left as it is"):
        torch_tensorrt.compile(mlp(), inputs=[torch.randn(8)], dryrun=path)
    assert "bessel" in path.read_text()


def test_logging_levels(asked, caplog):
    with warnings.catch_warnings(action="error"), logging.errors():
        torch_tensorrt.compile(Bessel(), inputs=[torch.randn(4)])
    assert "in PyTorch" not in caplog.text
    with pytest.warns(UserWarning, match="bessel_j0"), logging.debug():
        assert logging.get_reportable_log_level() is logging.Level.Debug
        torch_tensorrt.compile(Bessel(), inputs=[torch.randn(4)])
    assert "1 op in PyTorch" in caplog.text
    logging.set_logging_prefix("[app] ")
    logging.log(logging.Level.Error, "50% done")
    logging.set_logging_prefix("")
    assert caplog.messages[-1] == "[app] 50% done"
    assert logging.get_reportable_log_level() is logging.Level.Warning


def test_the_debugger_and_the_profiler_write_files(tmp_path):
    x = torch.randn(2, 8)
    wanted = {"save_engine_profile": True, "save_layer_info": True, "capture_fx_graph_after": ["x"]}
    with dynamo.Debugger("error", logging_dir=tmp_path / "logs", **wanted):
        fast = torch_tensorrt.compile(mlp(), inputs=[x], **QUICK)
    assert json.loads((tmp_path / "logs/engine_layer_info.json").read_text())["kernels"]
    assert len(list((tmp_path / "logs").iterdir())) > 2
    assert isinstance(fast, runtime.TorchTensorRTModule)
    fast.enable_profiling(str(tmp_path))
    fast(x)
    for folder in (tmp_path, tmp_path / "logs"):
        assert json.loads((folder / "engine_profile.trace").read_text())["traceEvents"]


def test_build_failures_pass_through_only_if_asked(monkeypatch):
    def fail(*arguments, **options):
        raise cupola.UnsupportedError("planted")

    monkeypatch.setattr(cupola, "compile", fail)
    model, x = mlp(), torch.randn(8)
    with pytest.warns(UserWarning, match="planted"):
        assert torch.equal(torch.compile(model, backend="tensorrt")(x), model(x))
    with pytest.raises(cupola.UnsupportedError, match="planted"):
        torch.compile(model, backend="tensorrt", options={"pass_through_build_failures": True})(x)


def test_save_load_refit_and_the_runtime_switches(device, asked, tmp_path):
    model, other, x = mlp().to(device), mlp().to(device), torch.randn(2, 8, device=device)
    fast = torch_tensorrt.compile(model, inputs=[x], immutable_weights=False, disable_tf32=True)
    path, extra = tmp_path / "trt.ep", {}
    torch_tensorrt.save(fast, path, inputs=[x], retrace=False, extra_files={"labels": "é"})
    loaded = torch_tensorrt.load(path, extra)
    assert extra == {"labels": "é"}
    with runtime.enable_cudagraphs(loaded.module()) as graphed:
        assert runtime.get_cudagraphs_mode()
        with (
            runtime.enable_pre_allocated_outputs(graphed) as switch,
            runtime.set_multi_device_safe_mode(True),
        ):
            switch.set_pre_allocated_output(False)
            runtime.enable_output_allocator(graphed).set_output_allocator_output(True)
            assert_matches(graphed, model, (x,))
    assert not runtime.get_cudagraphs_mode()

    program = torch.export.export(other, (x,))
    refitted = dynamo.refit_module_weights(loaded, program, arg_inputs=[x], verify_output=True)
    assert_matches(pickle.loads(pickle.dumps(refitted)).module(), other, (x,))
    assert_matches(loaded, model, (x,))
    assert dynamo.refit_module_weights(loaded, program, in_place=True) is loaded
    assert_matches(loaded, other, (x,))
    other[1] = nn.Tanh()
    with pytest.raises(cupola.Error, match="differs from the new model"):
        dynamo.refit_module_weights(loaded, other, [x * 9], verify_output=True)

    torch_tensorrt.save(program, tmp_path / "plain.pt2")
    torch.testing.assert_close(torch_tensorrt.load(tmp_path / "plain.pt2").module()(x), loaded(x))
    (tmp_path / "old.engine").write_bytes(b"ftrt" + bytes(60))
    with pytest.raises(cupola.EngineFileError, match="a TensorRT engine"):
        torch_tensorrt.load(tmp_path / "old.engine")


def test_submodules_import_in_every_way():
    import cupola.torch_tensorrt as by_path
    from cupola.torch_tensorrt.dynamo.conversion import dynamo_tensorrt_converter

    assert by_path is torch_tensorrt
    if importlib.util.find_spec("torch_tensorrt").name == by_path.__name__:  # None is installed.
        from torch_tensorrt.distributed._nccl_utils import initialize_nccl_comm
        from torch_tensorrt.dynamo import conversion
        from torch_tensorrt.dynamo._defaults import TIMING_CACHE_PATH
        from torch_tensorrt.dynamo._engine_cache import BaseEngineCache
        from torch_tensorrt.dynamo.lowering.passes._aten_lowering_pass import _aten_lowering_pass
        from torch_tensorrt.dynamo.runtime._TorchTensorRTModule import TorchTensorRTModule
        from torch_tensorrt.dynamo.utils import COSINE_THRESHOLD

        assert TorchTensorRTModule is runtime.TorchTensorRTModule and COSINE_THRESHOLD == 0.99
        assert TIMING_CACHE_PATH.endswith("timing_cache.bin")
        for attempt in (
            initialize_nccl_comm,
            _aten_lowering_pass,
            lambda: torch_tensorrt.compile(mlp(), custom_engine_cache=BaseEngineCache()),
        ):
            with pytest.raises(cupola.UnsupportedError):
                attempt()
        assert conversion.dynamo_tensorrt_converter is dynamo_tensorrt_converter


def test_the_manual_lists_every_setting_and_name():
    page = (Path(__file__).parents[2] / "docs/torch-tensorrt.md").read_text()
    sections = {x.partition("\n")[0]: x for x in re.split(r"^#+ ", page, flags=re.MULTILINE)}

    def listed(section):
        cells = re.findall(r"^\| (`.*?) \|", sections[section], re.MULTILINE)
        return sorted(re.findall(r"`([\w.]+)`", " ".join(cells)))

    assert listed("Honoured") == sorted(_settings.HONOURED)
    assert listed("Accepted") == sorted(_settings.ACCEPTED)
    assert listed("Refused") == sorted(_settings.REFUSED)
    modules = {"": torch_tensorrt} | {
        f"{name}.": getattr(torch_tensorrt, name)
        for name in ("dynamo", "runtime", "logging", "ts", "ptq")
    }
    names = {prefix + name for prefix, module in modules.items() for name in module.__all__}
    assert listed("Names") == sorted(names - {prefix.rstrip(".") for prefix in modules})


class Positions(nn.Module):
    def forward(self, ids, mask=None, position_ids=None):
        return ids - position_ids


def test_a_programs_keywords_may_be_given_by_position_or_as_a_dict(device):
    ids, positions = torch.randn(2, 1, 4, device=device)
    program = torch.export.export(Positions(), (ids,), {"position_ids": positions})
    fast = torch_tensorrt.dynamo.compile(program, inputs=[ids, positions], optimization_level=0)
    for result in (fast(ids, positions), fast(ids, position_ids=positions)):
        assert torch.equal(result, ids - positions)

    given = {"position_ids": positions, "ids": ids}
    program = torch.export.export(Positions(), (), given)
    fast = torch_tensorrt.dynamo.compile(program, inputs=given, optimization_level=0)
    assert torch.equal(fast(**given), ids - positions)
    with pytest.raises(cupola.InputError, match="positional"):
        fast(ids, positions)


def test_offloading_has_no_effect_under_torch_compile(device):
    model, x = nn.Linear(4, 4).to(device), torch.randn(2, 4, device=device)
    options = {"offload_module_to_cpu": True, "disable_tf32": True}
    with pytest.warns(UserWarning, match="offload_module_to_cpu has no effect"):
        assert_matches(torch.compile(model, backend="tensorrt", options=options), model, (x,))
    assert model.weight.device.type == device


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_model_with_weight_norm_is_converted(device):
    model = nn.utils.weight_norm(nn.Conv1d(4, 8, 3)).eval().to(device)
    x = torch.randn(1, 4, 9, device=device)
    fast = torch_tensorrt.compile(model, inputs=[x.half()], optimization_level=0)
    torch.testing.assert_close(fast(x.half()).float(), model(x), atol=1e-2, rtol=1e-2)


def test_file_objects(device):
    model, x = nn.Linear(4, 4).eval().to(device), torch.randn(2, 4, device=device)
    fast = torch_tensorrt.compile(model, inputs=[x], disable_tf32=True, optimization_level=0)
    for saved in (fast, torch.export.export(model, (x,))):
        file, texts = io.BytesIO(), {"note": ""}
        torch_tensorrt.save(saved, file, extra_files={"note": "kept"})
        file.seek(0)
        assert_matches(torch_tensorrt.load(file, texts).module(), model, (x,))
        assert texts["note"] == "kept"


def test_the_helpers(device, asked):
    utils, model, x = dynamo.utils, mlp().to(device), torch.randn(2, 8, device=device)
    defaults = {name: getattr(dynamo._defaults, name.upper()) for name in _settings.DEFAULTS}
    with warnings.catch_warnings(action="error"):
        settings = vars(dynamo.CompilationSettings(**defaults | {"disable_tf32": True}))
        fast = torch_tensorrt.compile(model, inputs=utils.prepare_inputs([x]), **settings)
    with dynamo.runtime.ResourceAllocationStrategy(fast, dynamically_allocate_resources=False):
        assert utils.check_module_output(model, fast, [x])
    assert not utils.check_output_equal([x, x], [x, x + 1])
    pairs = [(x, 2 * x), (x, -x), (x * 0, x * 0), (x * 0, x)]
    assert [utils.cosine_similarity(*pair) for pair in pairs] == pytest.approx([1, -1, 1, 0])
    span = Input(min_shape=(1,), opt_shape=(2,), max_shape=(3,))
    assert utils.get_torch_inputs({"x": span}, device, "max_shape")["x"].shape == (3,)
    assert utils.get_model_device(fast) == x.device and utils.get_cpu_memory_usage() > 10
    utils.deallocate_module(model)
    assert model[0].weight.is_cpu


def test_the_caches_are_where_the_settings_say(plant, tried, tmp_path):
    plant({"ops": ["matmul"], "estimate": 1e-3, "alone": 1})

    def is_timed(**settings):
        model, inputs = nn.Linear(8, 8), [torch.randn(4, 8)]
        torch_tensorrt.compile(model, inputs=inputs, optimization_level=1, **settings)
        return bool(tried())

    folder, file = tmp_path / "my engines", tmp_path / "new" / "timings.bin"
    assert [is_timed(engine_cache_dir=folder) for _ in range(2)] == [True, False]
    assert [is_timed(timing_cache_path=str(file)) for _ in range(2)] == [True, False]
    assert list(folder.glob("timings/*")) and not list(tmp_path.glob("cache/timings/*"))
    assert not is_timed(timing_cache_path=file.rename(tmp_path / "moved.bin"))
    file.write_bytes(b"TensorRT's own")
    with pytest.warns(UserWarning, match="left as it is"):
        assert is_timed(timing_cache_path=file)
    assert file.read_bytes() == b"TensorRT's own" and is_timed()


class Sized(nn.Linear):
    def forward(self, x, length, shape=(2, 2)):
        ramp = torch.arange(length, device=x.device)[:, None] + super().forward(x) * length
        return ramp, x.new_full(shape, 3)


@pytest.mark.parametrize("source", ["module", "program", "trace"])
def test_shape_tensors(source, device, tmp_path):
    model, x = Sized(4, 4).to(device), torch.randn(4, device=device)
    length = Input(min_shape=(2,), opt_shape=(7,), max_shape=(10,), is_shape_tensor=True)
    shape = Input(min_shape=(2, 3), opt_shape=(3, 4), max_shape=(4, 5), is_shape_tensor=True)
    given, calls = model, [(x, 2, [4, 3]), (x, 10, [2, 5])]
    if source == "trace":
        given = dynamo.trace(model, [x, length, shape])
    elif source == "program":
        varies = torch.export.Dim.DYNAMIC
        given = torch.export.export(model, calls[0], dynamic_shapes=(None, varies, [varies] * 2))
    fast = torch_tensorrt.compile(given, inputs=[x, length, shape], disable_tf32=True, **QUICK)
    with pytest.warns(UserWarning, match="shape tensor"):
        torch_tensorrt.save(fast, tmp_path / "sized.ep")
    for call in calls:
        assert_matches(cupola.load(tmp_path / "sized.ep"), model, call)
    model.weight.data.neg_()
    fast.refit(model.state_dict())
    torch.testing.assert_close(fast(x, torch.tensor(5), torch.tensor([2, 3])), model(x, 5, [2, 3]))
    for wrong in (11, -1, 2.5):
        with pytest.raises(cupola.InputError, match="length"):
            fast(x, wrong, [2, 3])
