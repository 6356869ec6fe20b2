// A Fourier transform as a call of cuFFT, on a tensor whose transformed axes are its last.

#include "cuda/driver/cufft.h"

#include <algorithm>

#include "cuda/backend.h"
#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/library/proposals.h"
#include "cuda/tactics/tactics.h"
#include "plan/notes.h"

namespace cupola::cuda {
namespace {

/// A batch that would need more workspace than this goes in parts.
constexpr int64_t kAmpleWorkspace = 256 << 20;

/// All but its workspace.
CufftCall call_of(const Fourier& fourier, DType dtype) {
  CufftCall call{
      .dtype = dtype, .transform = std::string(format_as(fourier.transform)), .batch = 1};
  for (int64_t axis : fourier.axes) call.lengths.push_back(fourier.shape[axis]);
  for (int64_t axis = 0; axis < std::ssize(fourier.shape); ++axis) {
    if (std::ranges::count(fourier.axes, axis) == 0) call.batch = call.batch * fourier.shape[axis];
  }
  return call;
}

/// The workspace that will do at any size, and with any release of cuFFT. Its manual gives the
/// worst case as eight complex numbers for each one transformed. A part has two transforms at
/// least.
Expr sure_workspace(const CufftCall& call) {
  const Expr each = element_count(call.lengths) * (16 * size_of(call.dtype));
  return min(each * call.batch, max(each * 2, kAmpleWorkspace)) + (64 << 10);
}

std::vector<Proposal> propose(const Problem& problem) {
  const std::optional<Value> anchor = problem.region.anchor(Op::fourier);
  const bool keeps_to_limits = !problem.target.limits.empty();
  if (!anchor || (keeps_to_limits && !kStockham.propose(problem).empty())) return {};
  const Node& node = problem.region.graph[*anchor];
  const Fourier fourier(problem.region.graph, node);
  Json config = Json::object();
  if (can_ask_library(problem)) {
    config["workspace"] =
        cufft_workspace(*static_cast<Gpu*>(problem.device), call_of(fourier, node.type.dtype));
  }
  // A copy on each side is usual.
  const auto passes = static_cast<double>(fourier.axes.size() + 2);
  return {{config, passes * (2 * kLaunchMicroseconds + 1.3 * roofline(problem))}};
}

/// Of a spectrum [..., lengths, 2] that is about to become real, drops what the terms that must be
/// their own conjugates have besides. cuFFT lets that into the result at some lengths.
Value made_hermitian(Builder& b, Value x, const Shape& lengths) {
  const Type type = b.type(x);
  const int last = type.rank() - 2;
  const auto is_at = [&](const Shape& shape, int axis, Expr place) {
    const Type indices{DType::i64, shape};
    return b.add(Op::eq, {b.add(Op::iota, {}, {{"axis", int64_t{axis}}}, indices),
                          b.add(Op::size, {}, {{"of", Shape{place}}}, indices)});
  };
  // The terms of one frequency along the last axis, as the mean of them and their mirror images.
  const auto with_column = [&](Value whole, Expr place, Expr chosen) {
    const Value column = b.slice(x, last, place, 1);
    const Type own = b.type(column);
    Value mirror = column;
    for (int axis = last + 1 - static_cast<int>(lengths.size()); axis < last; ++axis) {
      Shape starts(type.rank()), steps(type.rank(), 1), rest = own.shape;
      starts[axis] = rest[axis] = own.shape[axis] - 1;
      steps[axis] = -1;
      if (rest[axis] == 0) continue;
      const Value flipped =
          b.add(Op::slice, {mirror}, {{"starts", starts}, {"steps", steps}}, {.shape = rest});
      mirror = b.concat({b.slice(mirror, axis, 0, 1), flipped}, axis);
    }
    const Value imaginary = mirror == column ? b.literal(0, own) : b.add(Op::sub, {column, mirror});
    const Value sum = b.add(
        Op::where, {is_at(own.shape, last + 1, 1), imaginary, b.add(Op::add, {column, mirror})});
    Shape low(type.rank());
    low[last] = place;
    const Value mean =
        b.add(Op::pad, {b.add(Op::mul, {sum, b.literal(0.5, own)})}, {{"low", low}}, type);
    return b.add(Op::where, {is_at(type.shape, last, chosen), mean, whole});
  };
  // With an odd length, the second is chosen nowhere.
  const Expr n = lengths.back();
  return with_column(with_column(x, 0, 0), n / 2, n / 2 + n % 2);
}

/// `value` in memory of its own, even if it lies dense somewhere already.
Operand copy_of(Value value, const Problem& problem, Emitter& emitter) {
  const Value copy = emitter.builder().add(Op::copy, {value});
  const Subgraph part = emitter.remainder({copy});
  Step step = backend().generic(part.graph, problem, emitter.sources());
  emitter.place(step.operands, part.leaves, {copy});
  step.note = note_of(part.graph, kGenerated.name);
  emitter.add(std::move(step));
  return emitter.dense(copy);
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Value anchor = problem.region.anchors()[0];
  const Node& node = b[anchor];
  const Fourier fourier(b.graph(), node);
  CufftCall call = call_of(fourier, node.type.dtype);
  call.workspace = sure_workspace(call);
  if (config.contains("workspace")) {
    // What this GPU needs, and some room for another.
    call.workspace = max(config["workspace"].get<int64_t>(), min(call.workspace, 4 << 20));
  }

  const auto order_for = [&](Value value) {
    Ints order = identity_order(b.type(value).rank());
    const auto end = order.begin() + std::ssize(fourier.shape);
    std::ranges::copy(fourier.axes, std::remove_if(order.begin(), end, [&](int64_t axis) {
                        return std::ranges::count(fourier.axes, axis) > 0;
                      }));
    return order;
  };
  const Value x = b.permute(node.operands[0], order_for(node.operands[0]));
  const Value y = b.permute(anchor, order_for(anchor));
  if (y != anchor) emitter.replace(anchor, b.permute(y, inverse_order(order_for(anchor))));

  constexpr auto user = Emitter::User::library;
  // A transform to real numbers spoils its input.
  const Operand input = fourier.gives_complex()
                            ? emitter.dense(x, user)
                            : copy_of(made_hermitian(b, x, call.lengths), problem, emitter);
  emitter.add(
      {CufftCall::kKind, call, {input, emitter.result(y, user), emitter.scratch(call.workspace)}});
}

}  // namespace

const Tactic kCufft{"cufft", propose, build};

}  // namespace cupola::cuda
