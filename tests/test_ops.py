"""Each lowering against eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import FLOATS, Function, assert_matches, build, check
from op_tables import EXACT, TABLES
from torch import randn


def named(names):
    return [table for table in TABLES if table.__name__ in names.split()]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("table", TABLES)
def test_table(table, dtype, device):
    precision = "fp32" if dtype == torch.float32 else None
    check(table, TABLES[table](), device, dtype, exact=table in EXACT, precision=precision)


@pytest.mark.parametrize("table", named("binary reductions norms matmuls convolutions attention"))
def test_float64(table):
    inputs = [x.double() for x in TABLES[table]()]
    actual = build(Function(table), inputs)(*inputs)
    expected = table(*inputs)
    for rows in (actual, expected):
        rows.pop("sum dtype", None)  # It is float32.
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-11)


@pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")
@pytest.mark.parametrize("table", named("activations views norms matmuls convolutions pools"))
def test_program_already_decomposed_to_core_aten(table):
    model, inputs = Function(table), tuple(TABLES[table]())
    program = torch.export.export(model, inputs).run_decompositions()
    assert_matches(build(program, inputs), model, inputs)


def test_integers_and_promotion(device):
    def table(a, b, big, pixels, deltas, mask):
        return {
            "floor": (a // b, a // 4, a % b, a % -5),
            "trunc": (a.div(b, rounding_mode="trunc"), a.fmod(b)),
            "to float": (a / 4, a * 0.5, a >= 1.5, (a * a).sqrt()),
            "power": (a**2, a**5, a**0),
            "bits": (a & b, a | 6, a ^ b, ~a),
            "beyond 32 bits": (big + torch.arange(5, device=a.device) * 1_900_000_001, big // 7),
            "narrow": (pixels - deltas, pixels + 100, deltas.abs(), -deltas, pixels.sum()),
            "0-d counts for less": pixels * a[1],
            "booleans": (mask + mask.flip(0), mask * mask.flip(0), mask.sum(), mask.amax()),
            "cat": torch.cat([a, pixels, mask]),
            "casts": (big.int(), a.bool(), a.half(), (a * 0.75).long(), mask.float()),
        }

    inputs = [
        torch.tensor([-11, 11, -11, 11, -12]),
        torch.tensor([3, -3, -3, 3, 3]),
        torch.tensor([5, 2**31 + 3, -(2**40) - 1, 2**60 + 1, 0]),
        torch.tensor([0, 200, 255], dtype=torch.uint8),
        torch.tensor([100, -100, -128], dtype=torch.int8),
        torch.tensor([True, False, False]),
    ]
    check(table, inputs, device, exact=True)


def test_nan_ties_and_casts(device):
    def table(x, wide):
        return {
            "extremes": (x.argmax(-1), x.argmin(-1), x.amax(-1), *x.max(-1)),
            "pointwise": (x.relu(), x.clamp(0.2, 0.4), x.isnan(), x.isinf()),
            "round trips": (
                wide - wide.bfloat16().float(),
                wide.half().float(),
                wide.int().float(),
            ),
        }

    x = torch.rand(3, 70)
    x[0, 40], x[1, [9, 33, 66]], x[2] = math.nan, 2.0, -math.inf
    check(table, [x, torch.tensor([1.003, -2.7, 257.3, 4097.5, 70_000.25])], device, exact=True)


def test_half_sums_do_not_overflow(device):
    image = torch.rand(1, 16, 260, 260) + 1.5
    check(lambda x: (x.mean((2, 3)), F.adaptive_avg_pool2d(x, 1)), [image], device, torch.float16)


def test_empty_and_zero_dimensional_tensors(device):
    def table(none, x, number):
        return {
            "empty": (F.linear(none, x), torch.cat([none, x]), none.sum(0), none.T @ none),
            "0-d": (x * number, number + 1, number.sum(), number.softmax(0), number.argmax()),
        }

    check(table, [torch.empty(0, 4), randn(2, 4), torch.tensor(0.7)], device)


def test_in_place_op_is_seen_through_a_view(device):
    def model(x):
        y = x + 1
        row = y[0]
        y.relu_()
        z = x * 2
        F.dropout(z, training=False).neg_()
        return row * 2, z

    check(model, [randn(3, 4)], device, exact=True)
