"""Each pass, as IR before and after."""

import re

import pytest
import torch
from support.ir_text import assert_text, parse

from cupola import _core


def rewrites(name, before, after, **context):
    assert_text(_core.run_pass(name, parse(before), **context), after)


def leaves_alone(name, text, **context):
    graph = parse(text)
    assert str(_core.run_pass(name, graph, **context)) == str(graph)


def test_views_that_only_regroup_become_one_reshape():
    before = """
        %x: f32[1, 4, 6, 8] = input(index=0)
        %planes: f32[1, 8, 4, 6] = permute(%x, order=[0, 3, 1, 2])
        %flat: f32[1, 8, 24] = reshape(%planes)
        %tokens: f32[1, 24, 8] = permute(%flat, order=[0, 2, 1])
        return %tokens
    """
    after = """
        %0: f32[1, 4, 6, 8] = input(index=0)
        %1: f32[1, 24, 8] = reshape(%0)
        return %1
    """
    rewrites("simplify", before, after)


def test_the_slices_of_a_tensor_concatenated_in_order_are_that_tensor():
    before = """
        %x: f32[2, 9] = input(index=0)
        %head: f32[2, 4] = slice(%x, starts=[0, 0], steps=[1, 1])
        %tail: f32[2, 5] = slice(%x, starts=[0, 4], steps=[1, 1])
        %y: f32[2, 9] = concat(%head, %tail, axis=1)
        return %y
    """
    rewrites("simplify", before, "%0: f32[2, 9] = input(index=0)\nreturn %0")
    leaves_alone("simplify", before.replace("%head, %tail", "%tail, %head"))
    leaves_alone("simplify", before.replace("starts=[0, 4]", "starts=[0, 3]"))
    leaves_alone("simplify", before.replace("[0, 0], steps=[1, 1]", "[0, 0], steps=[1, 2]"))


def test_the_parts_of_a_concatenation_are_quantised_each_by_its_own_scales():
    before = """
        %x: f32[2, 4] = input(index=0)
        %a: f32[2, 4] = abs(%x)
        %b: f32[2, 4] = neg(%x)
        %both: f32[2, 8] = concat(%a, %b, axis=1)
        %scales: f32[1, 8] = weight(name="scales")
        %spread: f32[2, 8] = broadcast(%scales)
        %scaled: f32[2, 8] = mul(%both, %spread)
        %y: i8[2, 8] = quantize(%scaled)
        return %y
    """
    after = """
        %0: f32[2, 4] = input(index=0)
        %1: f32[2, 4] = abs(%0)
        %2: f32[2, 4] = neg(%0)
        %3: f32[1, 8] = weight(name="scales")
        %4: f32[1, 4] = slice(%3, starts=[0, 0], steps=[1, 1])
        %5: f32[2, 4] = broadcast(%4)
        %6: f32[2, 4] = mul(%1, %5)
        %7: i8[2, 4] = quantize(%6)
        %8: f32[1, 4] = slice(%3, starts=[0, 4], steps=[1, 1])
        %9: f32[2, 4] = broadcast(%8)
        %10: f32[2, 4] = mul(%2, %9)
        %11: i8[2, 4] = quantize(%10)
        %12: i8[2, 8] = concat(%7, %11, axis=1)
        return %12
    """
    rewrites("quantize_before_concatenating", before, after)
    for needed in ("%a", "%both", "%scaled"):
        also = before.replace("return %y", f"return %y, {needed}")
        leaves_alone("quantize_before_concatenating", also)


def test_bags_of_several_tables_become_one():
    before = """
        %ids: i64[6] = input(index=0)
        %offsets: i64[2] = input(index=1)
        %a: f32[9, 4] = weight(name="a")
        %first: f32[2, 4] = bag(%a, %ids, %offsets, mode="sum", skipped=[-1])
        %b: f32[7, 4] = weight(name="b")
        %others: i64[6] = abs(%ids)
        %second: f32[2, 4] = bag(%b, %others, %offsets, mode="sum", skipped=[3])
        %largest: f32[2, 4] = bag(%b, %ids, %offsets, mode="max", skipped=[-1])
        %y: f32[2, 12] = concat(%first, %second, %largest, axis=1)
        return %y
    """
    after = """
        %0: i64[6] = input(index=0)
        %1: i64[2] = input(index=1)
        %2: f32[9, 4] = weight(name="a")
        %3: f32[7, 4] = weight(name="b")
        %4: i64[6] = abs(%0)
        %5: f32[2, 8] = bag(%2, %0, %1, %3, %4, %1, mode="sum", skipped=[-1, 3])
        %6: f32[2, 4] = bag(%3, %0, %1, mode="max", skipped=[-1])
        %7: f32[2, 12] = concat(%5, %6, axis=1)
        return %7
    """
    rewrites("merge_bags", before, after)


def test_a_widening_cast_can_be_undone_and_a_narrowing_one_cannot():
    before = """
        %x: f16[4] = input(index=0)
        %wide: f32[4] = cast(%x)
        %back: f16[4] = cast(%wide)
        return %back
    """
    rewrites("simplify", before, "%0: f16[4] = input(index=0)\nreturn %0")
    leaves_alone("simplify", before.replace("f16", "f64"))


def test_adding_zero_to_floats_stays_as_it_changes_minus_zero():
    text = """
        %x: f32[4] = input(index=0)
        %zero: f32[4] = literal(value=0.0)
        %y: f32[4] = add(%x, %zero)
        return %y
    """
    leaves_alone("simplify", text)


def test_scalar_work_goes_before_a_broadcast():
    before = """
        %x: f32[1, 8] = input(index=0)
        %rows: f32[64, 8] = broadcast(%x)
        %y: f32[64, 8] = exp(%rows)
        return %y
    """
    after = """
        %0: f32[1, 8] = input(index=0)
        %1: f32[1, 8] = exp(%0)
        %2: f32[64, 8] = broadcast(%1)
        return %2
    """
    rewrites("simplify", before, after)


def test_a_reduction_of_nothing_is_its_identity():
    before = """
        %x: f32[0, 3] = input(index=0)
        %y: f32[1, 3] = reduce(%x, axes=[0], combine="mul")
        return %y
    """
    after = """
        %0: f32[0, 3] = input(index=0)
        %1: f32[1, 3] = literal(value=1.0)
        return %1
    """
    rewrites("simplify", before, after)


def test_equal_values_merge_but_zero_and_minus_zero_do_not():
    before = """
        %x: f32[4] = input(index=0)
        %a: f32[4] = exp(%x)
        %b: f32[4] = exp(%x)
        %zero: f32[4] = literal(value=0.0)
        %minus: f32[4] = literal(value=-0.0)
        return %a, %b, %zero, %minus
    """
    after = """
        %0: f32[4] = input(index=0)
        %1: f32[4] = exp(%0)
        %2: f32[4] = literal(value=0.0)
        %3: f32[4] = literal(value=-0.0)
        return %1, %1, %2, %3
    """
    rewrites("merge_equal_values", before, after)


def test_the_permutes_between_channels_last_layers_cancel():
    pool = 'combine="max", dilations=[1, 1], padding=[0, 0], strides=[1, 1], window=[2, 2]'
    before = f"""
        %x: f32[2, 6, 6, 8] = input(index=0)
        %first: f32[2, 5, 5, 8] = pool(%x, {pool})
        %planes: f32[2, 8, 5, 5] = permute(%first, order=[0, 3, 1, 2])
        %active: f32[2, 8, 5, 5] = tanh(%planes)
        %pixels: f32[2, 5, 5, 8] = permute(%active, order=[0, 2, 3, 1])
        %second: f32[2, 4, 4, 8] = pool(%pixels, {pool})
        return %second
    """
    after = f"""
        %0: f32[2, 6, 6, 8] = input(index=0)
        %1: f32[2, 5, 5, 8] = pool(%0, {pool})
        %2: f32[2, 5, 5, 8] = tanh(%1)
        %3: f32[2, 4, 4, 8] = pool(%2, {pool})
        return %3
    """
    rewrites("sink_views", before, after)


def test_a_reduction_follows_its_operand_s_layout():
    before = """
        %x: f32[2, 5, 8] = input(index=0)
        %y: f32[2, 5, 8] = exp(%x)
        %planes: f32[2, 8, 5] = permute(%y, order=[0, 2, 1])
        %sums: f32[2, 8, 1] = reduce(%planes, axes=[2], combine="add")
        return %sums
    """
    after = """
        %0: f32[2, 5, 8] = input(index=0)
        %1: f32[2, 5, 8] = exp(%0)
        %2: f32[2, 1, 8] = reduce(%1, axes=[1], combine="add")
        %3: f32[2, 8, 1] = reshape(%2)
        return %3
    """
    rewrites("sink_views", before, after)


SCALED = """
    %x: f32[4, 8] = input(index=0)
    %w: f32[6, 8] = weight(name="w")
    %y: f32[4, 6] = matmul(%x, %w, tf32=0)
    %scale: f32[1, 6] = weight(name="scale")
    %scales: f32[4, 6] = broadcast(%scale)
    %z: f32[4, 6] = mul(%y, %scales)
    return %z
"""


def test_a_scale_for_each_channel_folds_into_the_weights_and_leaves_its_condition():
    weights = {"w": torch.ones(6, 8), "scale": torch.ones(1, 6)}
    after = str(_core.run_pass("fold_scales", parse(SCALED), weights))
    pattern = r"%(\d+): f32\[6, 8\] = mul\(%1, %\d+\)\n%(\d+): .* = matmul\(%0, %\1, tf32=0\)\n"
    assert re.search(pattern + r"assume %\d+\nreturn %\2", after)


def test_a_scale_stays_if_it_is_by_row_or_the_product_is_read_too():
    leaves_alone("fold_scales", SCALED.replace("f32[1, 6]", "f32[4, 1]"))
    leaves_alone("fold_scales", SCALED.replace("return %z", "return %z, %y"))


SIBLINGS = """
    %x: f16[4, 8] = input(index=0)
    %wq: f16[8, 8] = weight(name="q")
    %q: f16[4, 8] = matmul(%x, %wq, tf32=0)
    %wk: f16[8, 8] = weight(name="k")
    %k: f16[4, 8] = matmul(%x, %wk, tf32=0)
    %scores: f16[4, 4] = matmul(%q, %k, tf32=0)
    return %scores
"""


def test_projections_of_one_input_become_one_matmul():
    after = """
        %0: f16[4, 8] = input(index=0)
        %1: f16[8, 8] = weight(name="q")
        %2: f16[8, 8] = weight(name="k")
        %3: f16[16, 8] = concat(%1, %2, axis=0)
        %4: f16[4, 16] = matmul(%0, %3, tf32=0)
        %5: f16[4, 8] = slice(%4, starts=[0, 0], steps=[1, 1])
        %6: f16[4, 8] = slice(%4, starts=[0, 8], steps=[1, 1])
        %7: f16[4, 4] = matmul(%5, %6, tf32=0)
        return %7
    """
    rewrites("merge_sibling_matmuls", SIBLINGS, after)


def test_projections_with_epilogues_stay_apart():
    gated = SIBLINGS.replace("f16[4, 4] = matmul(%q, %k, tf32=0)", "f16[4, 8] = mul(%q, %k)")
    leaves_alone("merge_sibling_matmuls", gated)


PARALLEL = """
    %x: f32[1, 6, 6, 4] = input(index=0)
    %w1: f32[8, 1, 1, 4] = weight(name="point")
    %point: f32[1, 6, 6, 8] = convolution(%x, %w1, padding=[0, 0], {rest})
    %w3: f32[8, 3, 3, 4] = weight(name="wide")
    %wide: f32[1, 6, 6, 8] = convolution(%x, %w3, padding=[1, 1], {rest})
    %y: f32[1, 6, 6, 8] = add(%point, %wide)
    return %y
""".format(rest="dilations=[1, 1], groups=1, strides=[1, 1], tf32=0")


def test_a_pointwise_branch_becomes_the_centre_of_a_wider_filter():
    attributes = "dilations=[1, 1], groups=1, padding=[1, 1], strides=[1, 1], tf32=0"
    after = f"""
        %0: f32[1, 6, 6, 4] = input(index=0)
        %1: f32[8, 1, 1, 4] = weight(name="point")
        %2: f32[8, 3, 3, 4] = weight(name="wide")
        %3: f32[8, 3, 3, 4] = pad(%1, low=[0, 1, 1, 0])
        %4: f32[8, 3, 3, 4] = add(%2, %3)
        %5: f32[1, 6, 6, 8] = convolution(%0, %4, {attributes})
        return %5
    """
    rewrites("merge_parallel_convolutions", PARALLEL, after)
    leaves_alone("merge_parallel_convolutions", PARALLEL.replace("return %y", "return %y, %wide"))


BY_HAND = """
    %q: f32[2, 5, 8] = input(index=0)
    %k: f32[2, 5, 8] = input(index=1)
    %v: f32[2, 8, 5] = input(index=2)
    %scores: f32[2, 5, 5] = matmul(%q, %k, tf32=0)
    %four: f32[2, 5, 5] = literal(value=4.0)
    %scaled: f32[2, 5, 5] = div(%scores, %four)
    %p: f32[2, 5, 5] = softmax(%scaled, axes=[2])
    %y: f32[2, 5, 8] = matmul(%p, %v, tf32=0)
    return %y
"""


def test_attention_written_by_hand_becomes_one_op():
    after = """
        %0: f32[2, 5, 8] = input(index=0)
        %1: f32[2, 5, 8] = input(index=1)
        %2: f32[2, 8, 5] = input(index=2)
        %3: f32[1, 2, 5, 8] = reshape(%0)
        %4: f32[1, 2, 5, 8] = reshape(%1)
        %5: f32[2, 5, 8] = permute(%2, order=[0, 2, 1])
        %6: f32[1, 2, 5, 8] = reshape(%5)
        %7: f32[1, 5, 2, 8] = permute(%3, order=[0, 2, 1, 3])
        %8: f32[1, 5, 2, 8] = permute(%4, order=[0, 2, 1, 3])
        %9: f32[1, 5, 2, 8] = permute(%6, order=[0, 2, 1, 3])
        %10: f32[1, 5, 2, 8] = attention(%7, %8, %9, causal=0, safe=0, scale=0.25, tf32=0)
        %11: f32[1, 2, 5, 8] = permute(%10, order=[0, 2, 1, 3])
        %12: f32[2, 5, 8] = reshape(%11)
        return %12
    """
    rewrites("recognize_attention", BY_HAND, after)


def test_a_softmax_over_queries_or_one_that_is_returned_is_no_attention():
    leaves_alone("recognize_attention", BY_HAND.replace("axes=[2]", "axes=[1]"))
    leaves_alone("recognize_attention", BY_HAND.replace("return %y", "return %y, %p"))


MASKED = """
    %x: f32[1, 3, 1, 8] = input(index=0)
    %mask: bool[1, 1, 3, 3] = weight(name="mask")
    %y: f32[1, 3, 1, 8] = attention(%x, %x, %x, %mask, causal=0, scale=1.0, tf32=0)
    return %y
"""


def test_a_mask_that_keeps_everything_goes_and_leaves_its_condition():
    after = """
        %0: f32[1, 3, 1, 8] = input(index=0)
        %1: bool[1, 1, 3, 3] = weight(name="mask")
        %2: bool[1, 1, 1, 1] = reduce(%1, axes=[0, 1, 2, 3], combine="bit_and")
        %3: bool[] = reshape(%2)
        %4: f32[1, 3, 1, 8] = attention(%0, %0, %0, causal=0, scale=1.0, tf32=0)
        assume %3
        return %4
    """
    mask = torch.ones(1, 1, 3, 3, dtype=torch.bool)
    rewrites("drop_idle_masks", MASKED, after, weights={"mask": mask})
    leaves_alone("drop_idle_masks", MASKED, weights={"mask": mask.triu()})


def test_precision_narrows_a_product_and_its_activation_but_not_an_exponential():
    before = """
        %x: f32[4, 8] = input(index=0)
        %w: f32[6, 8] = weight(name="w")
        %y: f32[4, 6] = matmul(%x, %w, tf32=1)
        %active: f32[4, 6] = gelu(%y)
        %large: f32[4, 6] = exp(%active)
        return %large
    """
    after = """
        %0: f32[4, 8] = input(index=0)
        %1: f32[6, 8] = weight(name="w")
        %2: f16[4, 8] = cast(%0)
        %3: f16[6, 8] = cast(%1)
        %4: f16[4, 6] = matmul(%2, %3, tf32=0)
        %5: f16[4, 6] = gelu(%4)
        %6: f32[4, 6] = cast(%5)
        %7: f32[4, 6] = exp(%6)
        return %7
    """
    rewrites("narrow_precision", before, after, precision="f16")
    leaves_alone("narrow_precision", before)


def test_constants_split_off_into_a_recipe_and_broadcasts_stay():
    graph, recipe = _core.fold_constants(
        parse("""
            %x: f32[4, 6] = input(index=0)
            %w: f32[1, 6] = weight(name="variance")
            %scale: f32[1, 6] = rsqrt(%w)
            %scales: f32[4, 6] = broadcast(%scale)
            %y: f32[4, 6] = mul(%x, %scales)
            return %y
        """)
    )
    calls = """
        %0: f32[4, 6] = input(index=0)
        %1: f32[1, 6] = weight(name="2")
        %2: f32[4, 6] = broadcast(%1)
        %3: f32[4, 6] = mul(%0, %2)
        return %3
    """
    assert_text(graph, calls)
    assert_text(
        recipe, '%0: f32[1, 6] = weight(name="variance")\n%1: f32[1, 6] = rsqrt(%0)\nreturn %1'
    )


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("%y: f32[4, 8] = add(%x, %row)", "explicit casts and broadcasts"),
        ("%y: f32[5, 5] = reshape(%x)", "as many elements"),
        ("%y: f32[4, 8] = slice(%x, starts=[1, 0], steps=[1, 1])", "to stay inside"),
        ("%y: f32[4, 8] = permute(%x)", "takes the attributes"),
    ],
)
def test_a_malformed_node_is_refused(line, complaint):
    with pytest.raises(Exception, match=complaint):
        parse(f"%x: f32[4, 8] = input(index=0)\n%row: f32[1, 8] = input(index=1)\n{line}")


@pytest.mark.parametrize(("rows", "is_gathered"), [(8, True), (500_000, False)])
def test_only_small_siblings_are_gathered(rows, is_gathered):
    text = f"""
        %x: f16[{rows}, 8] = input(index=0)
        %v: f16[8, 8] = weight(name="v")
        %a: f16[{rows}, 8] = matmul(%x, %v, tf32=0)
        %later: f16[{rows}, 8] = tanh(%a)
        %w: f16[8, 8] = weight(name="w")
        %b: f16[{rows}, 8] = matmul(%x, %w, tf32=0)
        return %later, %b
    """
    after = str(_core.run_pass("gather_siblings", parse(text)))
    assert (after.rindex("matmul") < after.index("tanh")) == is_gathered
