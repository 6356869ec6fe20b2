#include "cuda/tactics/gemm/channel_parts.h"

namespace cupola::cuda {
namespace {

/// A map takes 128 bytes of a kernel's 4 KiB of arguments.
constexpr size_t kMostParts = 16;

/// None unless `x` is concatenated along `axis`.
Values parts_along(Builder& b, Value x, int64_t axis) {
  const Node& node = b[x];
  Values parts;
  if (node.op == Op::concat && node.integer("axis") == axis) {
    parts = node.operands;
  } else if (node.op == Op::permute) {
    parts = parts_along(b, node.operands[0], node.ints("order")[axis]);
    for (Value& part : parts) part = b.permute(part, node.ints("order"));
  } else if (node.op == Op::reshape && axis + 1 == node.type.rank()) {
    const Shape& from = b.shape(node.operands[0]);
    if (from.empty() || from.back() != node.type.shape.back()) return {};
    parts = parts_along(b, node.operands[0], std::ssize(from) - 1);
    for (Value& part : parts) {
      Shape shape = node.type.shape;
      shape.back() = b.shape(part).back();
      part = b.reshape(part, shape);
    }
  }
  return parts;
}

}  // namespace

Values channel_parts(Builder& builder, Value x) {
  Values parts = parts_along(builder, x, builder.type(x).rank() - 1);
  return parts.empty() || parts.size() > kMostParts ? Values{x} : parts;
}

}  // namespace cupola::cuda
