"""The kernels for recurrent layers and Fourier transforms.

Without a GPU they are chosen and compiled. On one, every candidate that the tuner tries must be
right, not only the winner.
"""

import pytest
import torch
from support import sequences
from support.engine_files import rewrite
from support.harness import Function, assert_matches, build, check, place
from support.tuning import assert_all_right
from torch import fft, nn, randn

import cupola


def tactics(model, inputs, target, dtype):
    compiled = build(model.eval().to(dtype), place(inputs, "cpu", dtype), target=target)
    return [kernel.tactic for kernel in compiled.report.kernels]


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("sm_75", torch.float16), ("sm_89", torch.float32), ("sm_90", torch.bfloat16)],
)
def test_a_narrow_layer_is_one_kernel(target, dtype):
    assert tactics(nn.LSTM(8, 60), [randn(500, 5, 8)], target, dtype).count("recurrent") == 1


def test_no_team_needs_more_of_an_absent_gpu_than_a_cluster():
    assert "stepwise" in tactics(nn.GRU(8, 1024), [randn(50, 64, 8)], "sm_90", torch.float16)


@pytest.mark.parametrize(
    ("length", "expected"), [(400, ["fourier_parts"]), (37, ["generated", "cufft", "generated"])]
)
def test_a_spectrogram_is_one_kernel_unless_it_needs_cufft(length, expected):
    model = Function(
        lambda x, w: torch.stft(x, length, window=w, center=False, return_complex=True).abs()
    )
    found = tactics(model, [randn(2, 9000), randn(length)], "sm_80", torch.float32)
    assert found == expected


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(10))
def test_every_candidate_for_a_recurrent_layer(seed, tried):
    dtype = sequences.DTYPES[seed % 5]
    options = {"precision": "fp32"} if dtype == torch.float32 else {}
    check(*sequences.recurrent(seed), "cuda", dtype, optimization_level=2, **options)
    candidates = tried()
    assert_all_right(candidates)
    assert "recurrent" in {candidate["tactic"] for candidate in candidates}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "width", "precision"),
    [(torch.float16, 1000, None), (torch.float32, 1700, "fp32"), (torch.float32, 600, "tf32")],
)
def test_every_candidate_for_a_wide_layer(dtype, width, precision, tried):
    """Its weights fill the registers, and then the shared memory too."""
    inputs = [randn(9, 3 if precision == "fp32" else 11, 8)]
    check(nn.LSTM(8, width), inputs, "cuda", dtype, optimization_level=2, precision=precision)
    candidates = tried()
    assert_all_right(candidates)
    assert any(
        each["tactic"] == "recurrent" and each["config"]["through_memory"] for each in candidates
    )


@pytest.mark.gpu
@torch.no_grad()
def test_teams_that_fill_the_gpu_share_it_with_other_streams():
    model = nn.LSTM(8, 1024).eval().to("cuda", torch.float16)
    sizes = cupola.Input(
        min_shape=(1, 1, 8), opt_shape=(60, 8, 8), max_shape=(60, 100, 8), dtype=torch.float16
    )
    compiled = build(model, [sizes])
    assert "recurrent" in {kernel.tactic for kernel in compiled.report.kernels}
    inputs = [randn(60, batch, 8, device="cuda").half() for batch in (8, 8, 3, 70)]
    assert_matches(compiled, model, [inputs[-1][:5]])
    expected = [compiled(x)[0] for x in inputs]
    streams = [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    results = []
    for _ in range(10):
        for stream, x, y in zip(streams, inputs, expected, strict=True):
            with torch.cuda.stream(stream):
                results.append((compiled(x)[0], y))
    torch.cuda.synchronize()
    assert all(torch.equal(*pair) for pair in results)


@pytest.mark.gpu
def test_a_team_that_is_too_large_for_the_gpu_is_planned_again(tmp_path):
    model, x = nn.GRU(8, 1024), randn(20, 8, 8, dtype=torch.float16, device="cuda")
    cupola.save(check(model, [x], "cuda", x.dtype), tmp_path / "new")

    def enlarge(engine):
        steps = engine["plan"]["variants"][0]["steps"]
        [team] = [each["parameters"] for each in steps if "cooperative" in each["parameters"]]
        team["persistent"]["unit"] = 1000

    with pytest.warns(UserWarning, match="planned again.*fewer multiprocessors"):
        loaded = cupola.load(rewrite(tmp_path / "new", tmp_path / "large", enlarge))
    assert_matches(loaded, model, [x])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(10, 22))
def test_every_candidate_for_a_transform(seed, tried):
    dtype = torch.float64 if seed % 4 == 3 else torch.float32
    check(*sequences.transform(seed), "cuda", dtype, optimization_level=2)
    assert_all_right(tried())


@pytest.mark.gpu
@torch.no_grad()
def test_cufft_follows_the_callers_tensors():
    model = Function(lambda x: torch.view_as_real(fft.rfft(x)))
    inputs = [randn(400, 1021, device="cuda") for _ in range(4)]
    compiled = build(model, inputs[:1])
    assert [kernel.tactic for kernel in compiled.report.kernels] == ["cufft"]
    for x, y in [(x, compiled(x)) for x in inputs]:
        torch.testing.assert_close(y, model(x), atol=1e-3, rtol=1e-5)


@pytest.mark.gpu
@torch.no_grad()
def test_a_batch_that_outgrows_the_workspace_goes_in_parts():
    model = Function(lambda x: fft.rfft(x).abs())
    sizes = cupola.Input(
        min_shape=(1, 50_021), opt_shape=(2, 50_021), max_shape=(999, 50_021), device="cuda"
    )
    compiled, x = build(model, [sizes]), randn(701, 50_021, device="cuda")
    torch.testing.assert_close(compiled(x), model(x), atol=1e-2, rtol=1e-4)
