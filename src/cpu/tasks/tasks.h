#pragma once

// The kinds of step that the CPU runs. Engine files hold these names and parameters, so they may
// only be added to. Sizes and strides are expressions, in elements. A `dtype` is f32 or f64,
// unless more is said.

#include "runtime/device.h"

namespace cupola::cpu {

/// "cpu.program": a scalar `program`, and the `elements` of each of its tensors. The operands are
/// its inputs, its outputs, and the fault flag if it can fault.
std::shared_ptr<const Task> prepare_program(const Json& parameters, const Bindings& sizes);

/// "cpu.matmul": a[..., M, K] by b[..., N, K] into a dense c, which are the operands. Has `dtype`,
/// c's `shape`, the `depth` K, `a_strides` and `b_strides`. The last axis of a is contiguous, and
/// one of the last two of b.
std::shared_ptr<const Task> prepare_matmul(const Json& parameters, const Bindings& sizes);

/// "cpu.routed": the IR's op. The operands are its own, the result and the fault flag. Has `dtype`,
/// the number of `rows`, and the shape `stack` and `strides` of the matrices, whose rows or columns
/// are contiguous. All else is dense.
std::shared_ptr<const Task> prepare_routed(const Json& parameters, const Bindings& sizes);

/// "cpu.convolution": the IR's op on dense operands x, filter and result. Has `dtype`, the shapes
/// `input`, `filter` and `output`, and `strides`, `padding`, `dilations` and `groups`.
std::shared_ptr<const Task> prepare_convolution(const Json& parameters, const Bindings& sizes);

/// "cpu.depthwise": the same with one channel in each group, in and out. The filter's first axis
/// is last in memory.
std::shared_ptr<const Task> prepare_depthwise(const Json& parameters, const Bindings& sizes);

/// "cpu.attention": the IR's op on its operands, and a dense result. Has `dtype`, the shapes
/// `query` and `value`, `scale`, `causal`, and the `strides` of each operand but the result. The
/// last axes of q, k and v are contiguous. A boolean mask follows them if `boolean_mask`, and any
/// bias has `dtype`. "cpu.masked_attention" also has the op's `fill`, `future`, `replaces` and
/// `safe`, which a reader must not overlook.
std::shared_ptr<const Task> prepare_attention(const Json& parameters, const Bindings& sizes);

/// "cpu.scan": along the middle axis of `shape`, from one dense operand to the other. Has
/// `combine`, and any `dtype`.
std::shared_ptr<const Task> prepare_scan(const Json& parameters, const Bindings& sizes);

/// "cpu.compact": the IR's op on a dense vector of `shape`.
std::shared_ptr<const Task> prepare_compact(const Json& parameters, const Bindings& sizes);

/// "cpu.sort": the IR's op on a dense matrix of `shape`. Has `descending`, and a `dtype` that may
/// be i64.
std::shared_ptr<const Task> prepare_sort(const Json& parameters, const Bindings& sizes);

/// "cpu.search": the IR's op on dense rows and values, with an i64 result. `shape` is the number of
/// rows, their length, and the number of values for each. Has `right`, and a `dtype` that may be
/// i64.
std::shared_ptr<const Task> prepare_search(const Json& parameters, const Bindings& sizes);

/// "cpu.bag": the IR's op for one table. The operands are the table, i64 ids, i64 offsets, the
/// table's first column in the result, the fault flag and any weights. Has any float `dtype`,
/// `mode`, `skipped`, the shapes `table` and `output`, and the numbers of `ids` and `offsets`.
std::shared_ptr<const Task> prepare_bag(const Json& parameters, const Bindings& sizes);

/// "cpu.nms": the IR's op on dense operands and result. Has the boxes' `dtype`, their number as
/// `boxes`, and `threshold`.
std::shared_ptr<const Task> prepare_nms(const Json& parameters, const Bindings& sizes);

/// "cpu.roi_align": the IR's op on dense operands and result. Has `dtype`, the shapes `input` and
/// `output`, and `samples`.
std::shared_ptr<const Task> prepare_roi_align(const Json& parameters, const Bindings& sizes);

/// "cpu.recurrence": the IR's op on dense operands and result. Has `dtype`, `cell`, and the `shape`
/// [steps, batch, directions, width].
std::shared_ptr<const Task> prepare_recurrence(const Json& parameters, const Bindings& sizes);

/// "cpu.fourier": the IR's op along the middle axis of `shape`, from one dense operand to the
/// other. The shape counts numbers, and has a real axis at its whole length. Has `dtype` and
/// `transform`.
std::shared_ptr<const Task> prepare_fourier(const Json& parameters, const Bindings& sizes);

inline Ints evaluate_at(const Json& shape, const Bindings& sizes) {
  return evaluate(shape.get<Shape>(), sizes);
}

/// Makes a Typed<float> or a Typed<double>, as `dtype` says.
template <template <class> class Typed>
std::shared_ptr<const Task> prepare_typed(const Json& parameters, const Bindings& sizes) {
  if (parameters.at("dtype").get<DType>() == DType::f64) {
    return std::make_shared<Typed<double>>(parameters, sizes);
  }
  return std::make_shared<Typed<float>>(parameters, sizes);
}

}  // namespace cupola::cpu
