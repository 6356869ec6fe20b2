// Pooling of regions as the kernel of generic/roi_align.cuh.

#include "cuda/jit/kernel.h"
#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/tactics.h"
#include "plan/emitter.h"

namespace cupola::cuda {
namespace {

constexpr int kThreads = 256;

constexpr std::string_view kSource = R"(#include "generic/roi_align.cuh"

extern "C" __global__ void __launch_bounds__({0})
kernel(const {1}* x, const i64* indices, const Wide<{1}>* grids, {1}* to, i64 images, i64 height,
       i64 width, i64 channels, i64 regions, i64 rows, i64 columns, i64 image_stride, i64 y_stride,
       i64 x_stride, i64 channel_stride) {{
  roi_align<{2}, {3}, {4}>(x, indices, grids, to,
                           {{images, height, width, channels, regions, rows, columns, image_stride,
                            y_stride, x_stride, channel_stride}});
}}
)";

/// A planar image is read where it lies if the regions have fewer taps than it has elements, all of
/// which would have to be moved. Made-up regions would not show that to a timing.
bool reads_planes(const Problem& problem, const Node& node, Emitter& emitter) {
  constexpr int64_t kTapsOfABin = 16;
  const Value image = node.operands[0];
  const std::optional<Emitter::Strided> view = emitter.view(image);
  return view && view->strides.back() != 1 && view->strides.back() != 0 &&
         kTapsOfABin * node.type.elements().evaluate(problem.usual) <
             emitter.graph()[image].type.elements().evaluate(problem.usual);
}

std::vector<Proposal> propose(const Problem& problem) {
  if (!problem.region.anchor(Op::roi_align)) return {};
  return {{Json::object(), kLaunchMicroseconds + 4 * roofline(problem)}};
}

void build(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  const Value anchor = problem.region.anchors()[0];
  const Node& node = problem.region.graph[anchor];
  const auto& [dtype, shape] = node.type;
  const Value image = node.operands[0];
  const bool is_planar = reads_planes(problem, node, emitter);
  int64_t width = is_planar ? 1 : kAlignment / size_of(dtype);
  while (!is_multiple(shape[3], width)) width /= 2;
  Shape sizes = emitter.builder().shape(image);
  const auto [pixels, strides] = is_planar
                                     ? emitter.view(image).value()
                                     : Emitter::Strided{emitter.dense(image), dense_strides(sizes)};
  sizes.insert(sizes.end(), shape.begin(), shape.end() - 1);
  sizes.insert(sizes.end(), strides.begin(), strides.end());
  emitter.add(to_step(
      {.source = fmt::format(kSource, kThreads, dtype, width, node.integer("samples"), is_planar),
       .operands = {pixels, emitter.dense(node.operands[1]), emitter.dense(node.operands[2]),
                    emitter.result(anchor)},
       .sizes = sizes,
       .grid = {ceil_div(node.type.elements(), width * kThreads), 1, 1},
       .threads = kThreads},
      emitter.sources()));
}

}  // namespace

const Tactic kRoiAlign{"roi_align", propose, build};

}  // namespace cupola::cuda
