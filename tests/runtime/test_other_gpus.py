"""What the host does for GPUs, drivers and libraries that are not here, against a stand-in."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.engine_files import manifest_of, rewrite
from support.every_kernel import build_apart, mlp, nvrtc_in, persistent
from support.harness import Function, build
from torch import nn, randn

import cupola
from benchmarks.soak import library_path

pytestmark = pytest.mark.xdist_group("stand-in")

SOURCES = Path(__file__).parents[1] / "cpp"
H100 = {"capability": 90, "multiprocessors": 132, "clustered": 132}
USUAL = H100 | {"driver": 13000, "cublas": 130800, "splits": 1}


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """A folder with the driver and the launcher, and with the libraries in `cuda13`."""
    folder, package = tmp_path_factory.mktemp("stand_in"), Path(cupola.cmake_prefix_path)
    driver = ["-shared", "-fPIC", SOURCES / "stand_in_gpu.cpp", "-o", folder / "libcuda.so.1"]
    launcher = [SOURCES / "launcher.cpp", f"-I{package}/include", package / "lib/libcupola.so"]
    subprocess.run(["c++", *driver], check=True)
    subprocess.run(["c++", "-std=c++17", *launcher, "-o", folder / "launcher"], check=True)
    (folder / "cuda13").mkdir()
    for name in ("libcublasLt.so.13", "libcudnn.so.9"):
        shutil.copy(folder / "libcuda.so.1", folder / "cuda13" / name)
    return folder


def run(command, folders, machine, **variables):
    environment = os.environ | {name.upper(): str(x) for name, x in (USUAL | machine).items()}
    environment |= {"LD_LIBRARY_PATH": os.pathsep.join(map(str, folders)), **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture
def launch(stand_in):
    """Calls an engine once. Gives what the stand-in printed, and the launcher's messages."""
    folders = [stand_in, stand_in / "cuda13", Path(cupola.cmake_prefix_path, "lib"), library_path()]

    def launch(path, **machine):
        done = run([stand_in / "launcher", path], folders, machine)
        assert done.returncode in (0, 1), done.stderr
        return done.stdout, done.stderr

    return launch


def called(printed, kind):
    """The numbers of each launch or matmul of the call, with none of those of loading."""
    lines = [line.split() for line in printed[0].partition("call\n")[2].splitlines()]
    return [tuple(map(int, words[1:])) for words in lines if words[0] == kind]


def saved(compiled, path):
    cupola.save(compiled, path)
    return path


def kernels_of(path):
    [engine] = manifest_of(path)["engines"]
    return [step["parameters"] for step in engine["plan"]["variants"][0]["steps"]]


@pytest.fixture(scope="module")
def hopper(tmp_path_factory):
    return saved(build_apart(persistent(), "sm_90"), tmp_path_factory.mktemp("hopper") / "engine")


def test_on_the_gpu_that_was_planned_for_grids_are_the_plan_s(hopper, launch):
    kernels = kernels_of(hopper)
    assert all("persistent" in each for each in kernels)
    assert called(launch(hopper), "launch") == [(x["grid"][0], x["cluster"]) for x in kernels]


@pytest.mark.parametrize(("multiprocessors", "clustered"), [(114, 114), (144, 140), (2, 2)])
def test_persistent_grids_fill_the_gpu_that_loads_them(hopper, launch, multiprocessors, clustered):
    kernels = kernels_of(hopper)
    assert {each["cluster"] for each in kernels} == {1, 2}
    assert max(each["persistent"]["unit"] for each in kernels) > 1
    printed = launch(hopper, multiprocessors=multiprocessors, clustered=clustered)
    for kernel, (blocks, cluster) in zip(kernels, called(printed, "launch"), strict=True):
        room = clustered if cluster > 1 else multiprocessors
        together = kernel["persistent"]["unit"] * cluster
        assert blocks % together == 0 and room - together < blocks <= max(room, together)


def test_an_engine_for_a_typical_gpu_fills_a_larger_one(launch, tmp_path):
    path = saved(build_apart([(mlp(64, 256, 64), [randn(50_000, 64)])], "sm_89"), tmp_path / "new")
    rtx_4090 = {"capability": 89, "multiprocessors": 128}
    assert called(launch(path, **rtx_4090), "launch") == [(128, 1)]

    def as_in_format_3(engine):
        del engine["plan"]["variants"][0]["steps"][0]["parameters"]["persistent"]

    old = rewrite(path, tmp_path / "old", as_in_format_3)
    assert called(launch(old, **rtx_4090), "launch") == [(76, 1)]


def test_a_cluster_that_does_not_fit_is_refused_on_loading(hopper, launch):
    printed, message = launch(hopper, clustered=1)
    assert "no room for a cluster of 2 blocks" in message and "call" not in printed


@pytest.fixture(scope="module")
def pointwise(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pointwise")
    return saved(build(nn.Tanh(), [randn(64)], target="sm_90"), folder / "engine")


@pytest.mark.parametrize(("capability", "code"), [(88, "cubin"), (91, "sm_90"), (150, "sm_12")])
def test_a_gpu_that_nvrtc_does_not_know_gets_ptx(pointwise, launch, capability, code):
    printed = launch(pointwise, capability=capability)
    assert f"this is sm_{capability}" in printed[1] and len(called(printed, "launch")) == 1
    assert printed[0].removeprefix("module ").removeprefix(".target ").startswith(code)
    assert "sm_90a" not in printed[0]


@pytest.mark.parametrize(
    ("capability", "cublas", "splits", "algorithm"),
    [
        (100, 130100, 1, 21),  # Beside another kernel that uses tensor memory.
        (100, 130300, 1, 66),
        (90, 130100, 1, 66),
        (90, 130100, 4, 21),  # 514 does not split evenly, and a part is 128 deep.
        (90, 130100, 2, 66),
        (90, 130800, 4, 66),
    ],
)
def test_faulty_algorithms_are_passed_over(launch, tmp_path, capability, cublas, splits, algorithm):
    inputs = [randn(512, 514).double(), randn(514, 512).double()]
    path = saved(build(Function(torch.mm), inputs, target=f"sm_{capability}"), tmp_path / "engine")
    [product] = called(launch(path, capability=capability, cublas=cublas, splits=splits), "matmul")
    assert product[0] == algorithm


def test_a_batch_that_shares_a_matrix_goes_one_by_one_where_cublas_misreads_it(launch, tmp_path):
    inputs = [randn(256, 128).double(), randn(3, 128, 512).double()]
    model = Function(lambda a, b: torch.bmm(a.expand(3, -1, -1), b))
    path = saved(build(model, inputs, target="sm_120"), tmp_path / "engine")
    assert len(called(launch(path, capability=120), "matmul")) == 1
    products = torch.tensor(called(launch(path, capability=120, cublas=130100), "matmul"))
    assert products.diff(dim=0).tolist() == [[0, 128 * 512 * 8, 0, 256 * 512 * 8]] * 2


def test_an_untimed_build_leaves_large_products_on_a_b200_to_the_library():
    inputs = [torch.empty(8192, 8192, dtype=torch.float16) for _ in range(2)]
    compiled = build(Function(torch.mm), inputs, target="sm_100")
    assert "cublaslt" in {kernel.tactic for kernel in compiled.report.kernels}


def test_a_driver_that_is_too_old_is_named(pointwise, launch):
    assert "driver is for CUDA 12.2, which is too old" in launch(pointwise, driver=12020)[1]


@pytest.fixture
def python(stand_in, tmp_path):
    """Runs Python with NVIDIA's wheels for CUDA 12, and a PyTorch that is only a version."""
    if not (nvrtc := nvrtc_in("oldest")):
        pytest.skip("needs the library that `make test` unpacks")
    wheels = {"cublas": "libcublasLt.so.12", "cudnn": "libcudnn.so.9", "cufft": "libcufft.so.11"}
    for wheel, name in wheels.items():
        (tmp_path / "nvidia" / wheel / "lib").mkdir(parents=True)
        shutil.copy(stand_in / "libcuda.so.1", tmp_path / "nvidia" / wheel / "lib" / name)
    (tmp_path / "nvidia/cuda_nvrtc").symlink_to(nvrtc.parents[1])
    (tmp_path / "torch").mkdir()
    for package in ("nvidia", "torch"):
        (tmp_path / package / "__init__.py").touch()

    def python(*words, cuda, **machine):
        (tmp_path / "torch/version.py").write_text(f"__version__, cuda = '2.11.0', {cuda!r}")
        path = os.pathsep.join([str(tmp_path), *sys.path])
        return run([sys.executable, *words], [stand_in], machine, PYTHONPATH=path)

    return python


@pytest.mark.parametrize("cuda", ["12.6", None])
def test_on_cuda_12_kernels_of_cuda_13_are_compiled_again(python, pointwise, cuda, tmp_path):
    def as_in_format_3(engine):
        engine["plan"]["target"]["libraries"] = {}

    def load(source, target, driver):
        script = (
            "import cupola, sys; _, source, target = sys.argv; cupola.load(source);"
            "cupola._core.Bundle.load(open(source, 'rb').read(), None).save(target)"
        )
        done = python("-c", script, source, target, cuda=cuda, driver=driver)
        assert done.returncode == 0, done.stderr
        return done.stderr

    old, new = rewrite(pointwise, tmp_path / "old", as_in_format_3), tmp_path / "new"
    assert "its kernels are for CUDA 13, and this is CUDA 12" in load(old, new, 12040)
    assert manifest_of(new)["engines"][0]["plan"]["target"]["libraries"]["CUDA"] == 12
    assert load(new, tmp_path / "again", 12040) == ""


@pytest.mark.parametrize("is_shared", [False, True])
def test_target_plans_for_the_gpu_that_the_cache_last_saw(
    pointwise, launch, is_shared, tmp_path, monkeypatch
):
    """The cache that all tests share is made to remember none."""
    if not is_shared:
        monkeypatch.setenv("CUPOLA_CACHE_DIR", str(tmp_path))
    assert "planned again" in launch(pointwise, capability=89, multiprocessors=58)[1]
    path = saved(build(nn.Tanh(), [randn(64)], target="sm_89"), tmp_path / "engine")
    [engine] = manifest_of(path)["engines"]
    assert engine["plan"]["target"]["multiprocessors"] == (76 if is_shared else 58)


def test_cupola_imports_where_pytorch_is_barred(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    assert run([sys.executable, "-c", "import cupola"], [], {}, PYTHONPATH=path).stderr == ""


def test_doctor_looks_for_what_pytorch_s_cuda_needs(python):
    def findings(**machine):
        report = json.loads(python("-m", "cupola", "doctor", "--json", **machine).stdout)
        return report["ok"], {x["name"]: x["remedy"] or x["found"] for x in report["findings"]}

    is_ok, found = findings(cuda="12.6", driver=12040)
    assert is_ok and found["NVRTC"].startswith("12.6, ")
    assert found["cuBLASLt"].endswith("nvidia/cublas/lib/libcublasLt.so.12")
    assert found["cuFFT"].endswith("nvidia/cufft/lib/libcufft.so.11")
    is_ok, found = findings(cuda="12.6", driver=12020)
    assert not is_ok and "release 550 or later" in found["Driver"]
    is_ok, found = findings(cuda="13.0", driver=12080)
    assert (
        not is_ok and "release 580 or later, or a build of PyTorch for CUDA 12" in found["Driver"]
    )
    assert not findings(cuda="11.8", driver=12080)[0]
