"""Embedding bags, at seeded random shapes and with each of their options."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from support.harness import Function, Parts, assert_matches, build, check, place
from support.tuning import assert_all_right
from torch import nn
from torch.export import Dim

import cupola


def ragged(bags, longest, height, dtype=torch.int64):
    """Ids, and where each bag starts and the last one ends. A quarter of the bags are empty."""
    lengths = torch.randint(1, longest + 1, (bags,)) * (torch.rand(bags) > 0.25)
    offsets = F.pad(lengths.cumsum(0), (1, 0)).to(dtype)
    return torch.randint(height, (int(offsets[-1]),), dtype=dtype), offsets


@pytest.mark.parametrize("seed", range(8))
def test_every_option(device, seed):
    rng = random.Random(seed)
    dtype = [torch.float32, torch.float16, torch.bfloat16, torch.float64][seed % 4]
    height, width = rng.randint(3, 50), rng.choice([1, 2, 4, 8]) * rng.randint(1, 20)
    ids, offsets = ragged(
        rng.randint(4, 40), [6, 300][seed // 4], height, rng.choice([torch.int32, torch.int64])
    )

    def bags(table, ids, offsets, weights):
        return {
            "open": [
                F.embedding_bag(ids, table, offsets[:-1], mode=mode)
                for mode in ("sum", "mean", "max")
            ],
            "closed": [
                F.embedding_bag(
                    ids, table, offsets, mode=mode, include_last_offset=True, padding_idx=-2
                )
                for mode in ("mean", "max")
            ],
            "weighted": F.embedding_bag(
                ids, table, offsets, mode="sum", per_sample_weights=weights, padding_idx=0
            ),
        }

    check(bags, [torch.randn(height, width), ids, offsets, torch.randn(len(ids))], device, dtype)


def test_nan_reaches_only_the_bags_that_eager_lets_it(device):
    table = torch.tensor([[1.0, -math.inf], [math.nan, -5], [3, math.nan], [math.nan, math.inf]])
    ids = torch.tensor([[0, 1, 2], [1, 2, 0], [3, 0, 3], [3, 3, 3], [3, 2, 0]])
    weights = torch.randn(5, 3)

    def bags(table, ids, weights):
        plain = [F.embedding_bag(ids, table, mode=mode, padding_idx=3) for mode in ("max", "mean")]
        return plain, F.embedding_bag(
            ids, table, mode="sum", per_sample_weights=weights, padding_idx=3
        )

    check(bags, [table, ids, weights], device)


def features(model, dense, ids):
    """The ids of a table lie nowhere as a vector, and those of the last are computed."""
    *plain, hashed = model.tables
    bags = [table(ids[:, i]) for i, table in enumerate(plain)] + [hashed(ids[:, 0] * 7 % 5)]
    return torch.stack([dense, *bags], 1), torch.cat([bags[2], bags[1], dense], 1)


def recommender(tables=5):
    layers = (nn.EmbeddingBag(9 + i, 12, padding_idx=i or None) for i in range(tables))
    return Parts(features, tables=nn.ModuleList(layers))


def test_tables_share_a_launch_at_any_batch(device):
    model, batch = recommender().to(device), Dim("batch", min=1, max=500)

    def inputs(size):
        return place((torch.randn(size, 12), torch.randint(9, (size, 4, 3))), device)

    compiled = build(model, inputs(6), dynamic_shapes=(({0: batch}, {0: batch}),))
    for size in (1, 6, 333):
        assert_matches(compiled, model, inputs(size))
    launches = [kernel.tactic for kernel in compiled.report.kernels].count("bag")
    assert launches == (5 if device == "cpu" else 1)


def test_concatenated_bags_are_one_kernel():
    def concatenated(model, ids, offsets):
        return torch.cat([table(ids[i], offsets) for i, table in enumerate(model.tables)], 1)

    model = Parts(concatenated, tables=nn.ModuleList(nn.EmbeddingBag(9 + i, 8) for i in range(40)))
    compiled = build(model, [torch.randint(9, (40, 21)), torch.arange(7) * 3], target="sm_75")
    assert [kernel.tactic for kernel in compiled.report.kernels] == ["bag"]


def test_a_bag_of_bags_waits_for_them(device):
    def nested(table, ids):
        inner = F.embedding_bag(ids, table) + 1
        return F.embedding_bag(ids, inner) + F.embedding_bag(ids.flip(0), table)

    check(nested, [torch.randn(6, 4), torch.randint(6, (6, 3))], device)


def test_any_number_of_ids_and_bags(device):
    model = nn.EmbeddingBag(20, 6).to(device)
    shapes = [{0: Dim("ids", min=0)}, {0: Dim("bags", min=1)}]
    compiled = build(model, place(ragged(9, 50, 20), device), dynamic_shapes=shapes)
    nothing = torch.zeros(0, dtype=torch.int64), torch.zeros(3, dtype=torch.int64)
    for inputs in (nothing, ragged(0, 1, 20), ragged(2, 900, 20), ragged(700, 3, 20)):
        assert_matches(compiled, model, place(inputs, device))


def test_ids_and_bags_that_depend_on_data(device):
    def bags(table, ids):
        offsets = torch.zeros(2, dtype=torch.int64, device=ids.device)
        return F.embedding_bag(ids[ids > 2], table, offsets), F.embedding_bag(
            ids[ids[:, 0] > 2], table
        )

    model, table = Function(bags), torch.randn(9, 5).to(device)
    compiled = build(model, [table, torch.randint(9, (7, 3)).to(device)])
    for high in (4, 9):
        assert_matches(compiled, model, [table, torch.randint(high, (7, 3)).to(device)])


@pytest.mark.parametrize(
    ("ids", "offsets"),
    [
        ([0, 4, 1], [0, 2]),
        ([0, 1, -1], [0, 2]),
        ([0, 1, 2], [0, 4]),
        ([0, 1, 2], [0, -1]),
        ([0, 1, 2], [1, 2]),
    ],
    ids=str,
)
def test_an_id_or_offset_out_of_range_is_reported(device, ids, offsets):
    inputs = place((torch.tensor(ids), torch.tensor(offsets)), device)
    compiled = build(nn.EmbeddingBag(4, 3).to(device), [torch.zeros_like(x) for x in inputs])
    with pytest.raises(cupola.InputError, match="out of range"):
        for _ in range(2):  # A GPU may report it only at the next call.
            assert compiled(*inputs).isnan().any()


@pytest.mark.gpu
def test_every_candidate_agrees(tried):
    check(
        nn.EmbeddingBag(1000, 64),
        ragged(2000, 60, 1000),
        "cuda",
        torch.float16,
        optimization_level=3,
    )
    candidates = tried()
    assert_all_right(candidates)
    assert len(candidates) > 1
