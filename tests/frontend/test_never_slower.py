"""What copes with a slow or a wrong tactic, which these tests plant.

Times are claimed rather than measured, so that no test depends on how busy the machine is.
"""

import json
import warnings
from dataclasses import replace

import pytest
import torch
from support.harness import assert_matches, build
from torch import nn

import cupola
from cupola.base.timing import Timing
from cupola.report.data import Profile
from cupola.verify import mend
from cupola.verify.compare import Race, Referee

SLOW = {"ops": ["matmul", "tanh"], "estimate": 0, "repeats": 400}
WRONG = {"ops": ["matmul", "tanh"], "estimate": 0, "wrong": True}


class Model(nn.Module):
    """All on one line, so only the middle's own nodes tell its kernel from the others."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        return self.last(self.middle(self.first(x).sigmoid()).tanh()).sin()


def case(device="cpu"):
    return Model().to(device), [torch.randn(8, 32, device=device)]


def tactics(compiled):
    return {kernel.tactic for kernel in compiled.report.kernels}


@pytest.fixture
def claims(monkeypatch):
    """Has any device mended, with these microseconds for each thing that a call does."""
    claims = {"planted": 1, "kernel": 5, "op": 20, "eager": 200, "launch": 0}
    timed = mend._node_times

    def time_of(kernel):
        return claims.get(kernel.tactic, claims["kernel"])

    def race(self, compiled, careful=False):
        report = compiled.report
        ours = sum(map(time_of, report.kernels)) + claims["op"] * len(report.fallbacks)
        ours += claims["launch"]
        return Race(*(Timing(time, time, time, 0) for time in (ours, claims["eager"])))

    def profile(module, *_):
        kernels = [replace(x, time_us=time_of(x)) for x in module.report.kernels]
        call = Profile(1, 1, 1, claims["launch"], 0, [])
        return replace(module.report, kernels=kernels, profile=call)

    monkeypatch.setattr(mend, "DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(mend, "_node_times", lambda x: dict.fromkeys(timed(x), claims["op"]))
    monkeypatch.setattr(cupola.CompiledModule, "_profile", profile)
    monkeypatch.setattr(Referee, "race", race)
    return claims


def test_the_part_that_loses_is_left_to_pytorch(device, claims, plant, tmp_path):
    plant(SLOW)
    model, inputs = case(device)
    with pytest.warns(UserWarning, match=r"(?s)eager PyTorch .*aten\.linear \(slower.*'middle'"):
        compiled = build(model, inputs, verify=True, fallback=True)
    cupola.save(compiled, tmp_path / "mended.cupola")
    for each in (compiled, cupola.load(tmp_path / "mended.cupola")):
        assert "planted" not in tactics(each)
        assert_matches(each, model, inputs)
        assert "So these run in PyTorch" in str(each.report)
        assert all(x.reason.startswith("slower") for x in each.report.fallbacks)
    if device == "cpu":  # A GPU's plan has other kernels, and so other claims.
        moved = [(each.op, each.module) for each in compiled.report.fallbacks]
        assert moved == [("aten.linear", "middle"), ("aten.tanh", "")]
        assert "400 µs in the engine, 40 µs in PyTorch" in compiled.report.fallbacks[0].reason
        assert compiled.report.comparison.time_us == 60

    other = Model().to(device)
    compiled.refit(other.state_dict())
    assert_matches(compiled, other, inputs)


def test_nothing_is_mended_without_fallback(device, claims, plant):
    plant(SLOW)
    with warnings.catch_warnings(action="error"):
        compiled = build(*case(device), verify=True)
    assert "planted" in tactics(compiled)
    assert "With fallback=True" in compiled.report.notices[0]


def test_an_engine_that_wins_is_built_once(claims, plant, monkeypatch):
    plant(SLOW)
    claims["eager"] = 410  # Within noise.
    monkeypatch.setattr(mend, "_candidates", None)
    report = build(*case(), verify=True, fallback=True).report
    assert (report.fallbacks, report.notices) == ([], [])


def test_a_loss_on_the_host_is_only_noted(claims, monkeypatch):
    claims["launch"] = 300
    monkeypatch.setattr(mend, "_candidates", None)
    report = build(*case(), verify=True, fallback=True).report
    assert "330 µs a call, and eager PyTorch 200 µs. The host's time" in report.notices[0]


def test_an_engine_that_loses_in_no_one_part_is_left_whole(claims):
    claims.update(kernel=5, op=1, eager=6)
    model, inputs = case()
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="So these run"):
        patch.setattr(mend, "_node_times", lambda x: dict.fromkeys(x.traced.body, 10))
        compiled = build(model, inputs, verify=True, fallback=True)
    assert compiled.report.engines == 0
    assert "as a whole" in compiled.report.fallbacks[0].reason
    assert_matches(compiled, model, inputs)


def test_a_division_that_is_no_faster_is_dropped(claims):
    claims.update(kernel=50, op=60, eager=100)
    with warnings.catch_warnings(action="error"):
        report = build(*case(), verify=True, fallback=True).report
    assert not report.fallbacks
    assert "was no faster" in report.notices[0]


def test_mending_leaves_inputs_and_state_as_they_were(claims, plant):
    class Counting(Model):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(8, 32))

        def forward(self, x):
            self.total += super().forward(x.mul_(2))
            return self.total + 1

    plant(SLOW)
    model, x = Counting(), torch.ones(8, 32)
    with pytest.warns(UserWarning, match="So these run in PyTorch"):
        compiled = build(model, [x], verify=True, fallback=True)
    assert (x == 1).all()
    assert not model.total.any()
    assert not compiled.total.any()
    for _ in range(2):
        torch.testing.assert_close(compiled(x.clone()), model(x.clone()))


def test_the_tuner_drops_a_wrong_tactic(device, plant, tried):
    plant(WRONG | {"alone": 1, "together": 1}, {"ops": ["matmul"], "estimate": 1e9})
    model, inputs = case(device)
    compiled = build(model, inputs, optimization_level=1)
    assert [x["rejected"] for x in tried() if x["tactic"] == "planted"] == ["wrong numbers"]
    assert_matches(compiled, model, inputs)


@pytest.mark.gpu
def test_a_higher_level_leaves_a_slow_tactic(plant):
    plant(SLOW | {"estimate": 1})  # The lowest, but not so low that the others seem hopeless.
    model, inputs = nn.Sequential(nn.Linear(32, 32), nn.Tanh()).cuda(), case("cuda")[1]
    found = [tactics(build(model, inputs, optimization_level=level)) for level in (0, 1, 3)]
    assert ["planted" in each for each in found] == [True, False, False]


def chosen_at(level, tmp_path):
    """The planted configs in the plan. Each other step claims 100."""
    model, inputs = case()
    compiled = build(model, inputs, optimization_level=level)
    assert_matches(compiled, model, inputs)
    cupola.save(compiled, tmp_path / "plan.cupola")
    data = (tmp_path / "plan.cupola").read_bytes()
    size = int.from_bytes(data[:8], "little")
    start, end = json.loads(data[8 : 8 + size])["manifest"]["data_offsets"]
    plan = json.loads(data[8 + size :][start:end])["engines"][0]["plan"]
    steps = [step["parameters"] for step in plan["variants"][0]["steps"]]
    return [step["planted"] for step in steps if "planted" in step]


def candidates(*times):
    """In the order of their estimates, which are below all others."""
    return [
        {
            "ops": ["matmul", "tanh"],
            "estimate": (10 + i) * 1e-9,
            "alone": alone,
            "together": together,
        }
        for i, (alone, together) in enumerate(times)
    ]


def test_no_level_is_slower_than_a_lower_one(plant, tmp_path):
    """Each level finds one that is much faster alone, though not always among its neighbours."""
    filler = [(99, 99)]
    plant(*candidates((90, 50), (60, 70), (40, 45), *filler * 3, (20, 80), *filler * 5, (10, 30)))
    times = [chosen_at(level, tmp_path)[0]["together"] for level in range(5)]
    assert times == [50, 50, 45, 45, 30]
    assert chosen_at(3, tmp_path)[0]["together"] == 45  # From the cache.


def test_close_calls_are_settled_in_the_whole_graph(plant, tmp_path):
    plant(*candidates((50, 60), (55, 70), (60, 40), (90, 10)))
    assert [chosen_at(level, tmp_path)[0]["together"] for level in (2, 3)] == [60, 40]


@pytest.mark.parametrize(("alone", "together", "is_kept"), [(120, 135, False), (130, 110, True)])
def test_close_groupings_are_too(alone, together, is_kept, plant, tmp_path):
    """The pair has two steps. Taken singly, its regions have three, which claim 250."""
    pair = {"ops": ["sigmoid", "tanh"], "span": 2, "alone": alone, "together": together}
    plant(*candidates((50, 50)), pair | {"estimate": 7 if is_kept else 0})
    assert [any("span" in each for each in chosen_at(level, tmp_path)) for level in (2, 3)] == [
        not is_kept,
        is_kept,
    ]


@pytest.mark.parametrize(("estimate", "is_timed"), [(7, True), (1e9, False)])
def test_a_grouping_with_a_hopeless_estimate_is_not_timed(estimate, is_timed, plant, tmp_path):
    pair = {"ops": ["sigmoid", "tanh"], "span": 2, "alone": 1, "together": 1, "estimate": estimate}
    plant(*candidates((50, 50)), pair)
    assert not any("span" in each for each in chosen_at(0, tmp_path))
    assert any("span" in each for each in chosen_at(1, tmp_path)) == is_timed
