#include "cuda/tactics/image/resampling.h"

namespace cupola::cuda {

std::optional<Resampling> Resampling::of(const Problem& problem, const Emitter& emitter) {
  const Graph& graph = problem.region.graph;
  std::optional<ImageWork> work =
      ImageWork::of(emitter, problem.region.anchors()[0], graph.outputs);
  if (!work) return std::nullopt;
  const Node& node = graph[work->anchor];
  Resampling found{*std::move(work), node};
  const int spatial = node.type.rank() - 2;
  for (int axis = 0; axis < spatial; ++axis) {
    Shape table = graph[node.operands[1 + 2 * axis]].type.shape;
    found.taps[3 - spatial + axis] = std::exchange(table[1], 1);
    found.is_separable &= element_count(table) == table[2 + axis];
  }
  return found;
}

std::string Resampling::print_sizes(Instantiation& text) const {
  const std::vector each{cuda::print_sizes(text, work.input.sizes()),
                         cuda::print_sizes(text, work.output.sizes()), text.size(taps[0]),
                         text.size(taps[1]), text.size(taps[2])};
  return fmt::format("{{{}}}", fmt::join(each, ", "));
}

std::string Resampling::print_axes(Instantiation& text, int width) const {
  std::vector<std::string> axes;
  auto operand = std::ssize(node.operands) - 6;
  for (std::string_view name : {"Deep", "Down", "Along"}) {
    if (operand < 0) {
      text.out().line("using {} = resample::Absent;", name);
      axes.emplace_back("{}");
    } else {
      axes.push_back(print_taps(text, name, node.operands[operand], node.operands[operand + 1],
                                name == "Along" ? width : 1));
    }
    operand += 2;
  }
  return fmt::format("resample::Axes<Deep, Down, Along>{{{}}}", fmt::join(axes, ", "));
}

}  // namespace cupola::cuda
