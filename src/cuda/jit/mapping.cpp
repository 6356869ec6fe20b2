#include <algorithm>
#include <bit>

#include "cuda/jit/generate.h"

namespace cupola::cuda {
namespace {

using Kind = Instruction::Kind;

/// How far a load moves when `index` goes from 0 to `to`.
int64_t distance(const Instruction& load, Expr index, int64_t to, Bindings at) {
  for (Expr variable : load.position.variables()) at.try_emplace(variable.name(), 0);
  const int64_t origin = load.position.evaluate(at);
  at[index.name()] = to;
  return std::abs(load.position.evaluate(at) - origin);
}

/// Whether more of the sweeps' loads are contiguous along columns than along rows.
bool favours_columns(const Program& program, const Bindings& usual) {
  const Dependence by_column(program, program.column);
  int votes = 0;
  for (const Instruction& load : program.code) {
    if (load.kind != Kind::load || !by_column(load.position)) continue;
    const auto step_along = [&](Expr index) { return distance(load, index, 1, usual); };
    votes += (step_along(program.column) == 1 ? 1 : 0) - (step_along(program.row) == 1 ? 1 : 0);
  }
  return votes > 0;
}

/// The most lanes that divide the product of `axes`, and that move no
/// more than 16 bytes of the narrowest tensor.
int widest_run(const Program& program, const Shape& axes) {
  int64_t narrowest = 8;
  for (const auto* dtypes : {&program.inputs, &program.outputs}) {
    for (DType dtype : *dtypes) narrowest = std::min(narrowest, size_of(dtype));
  }
  int width = static_cast<int>(std::min<int64_t>(16 / narrowest, 8));
  while (width > 1 && !is_multiple(element_count(axes), width)) width /= 2;
  return width;
}

int power_of_two_over(int64_t count, int most) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(count, 1, most)));
}

/// The axis of the rows that some load is contiguous along, while it strides along the last.
std::optional<int> transposed_axis(const Program& program, const Bindings& usual) {
  constexpr int64_t kShortest = 8;  // With less, neighbouring threads share sectors as it is.
  const Ints sizes = evaluate(program.row_shape, usual);
  const Ints strides = evaluate(dense_strides(program.row_shape), usual);
  for (const Instruction& load : program.code) {
    if (load.kind != Kind::load || distance(load, program.row, 1, usual) < kShortest) continue;
    for (int axis = 0; axis < std::ssize(sizes); ++axis) {
      if (sizes[axis] >= kShortest && strides[axis] >= kShortest &&
          distance(load, program.row, strides[axis], usual) == 1) {
        return axis;
      }
    }
  }
  return std::nullopt;
}

/// A warp's loads down a tile and its stores across it both fill their sectors, so a transposition
/// needs no shared memory.
std::vector<Mapping> tiles(const Program& program, int axis, const Bindings& usual) {
  constexpr int kThreads = 256, kSectorBytes = 32;
  const Shape shape = around_axis(program.row_shape, axis);
  const int width = widest_run(program, {shape[2]});
  const auto run_bytes = static_cast<int>(width * size_of(program.outputs[0]));
  const int least = std::max(kThreads / power_of_two_over(shape[1].evaluate(usual), kThreads),
                             std::max(kSectorBytes / run_bytes, 2));
  std::vector<Mapping> found;
  for (int across : {2 * least, least, 4 * least}) {
    found.push_back({false, width, 1, kThreads, across, axis});
  }
  return found;
}

}  // namespace

std::vector<Mapping> mappings(const Program& program, const Target& target, const Bindings& usual) {
  const int64_t rows = extent(program.row).evaluate(usual);
  const int64_t columns = extent(program.column).evaluate(usual);
  const int64_t busy = int64_t{target.multiprocessors} * 512;  // Threads that fill the GPU.
  std::vector<Mapping> found;
  const auto add = [&](const Mapping& mapping) {
    if (std::ranges::find(found, mapping) == found.end()) found.push_back(mapping);
  };

  if (const auto axis = transposed_axis(program, usual); axis && program.column_shape.empty()) {
    found = tiles(program, *axis, usual);
  }
  if (favours_columns(program, usual)) {
    const int width = widest_run(program, program.column_shape);
    const int64_t runs = columns / width;
    // Each thread takes a few runs, or fewer when there are too few rows to fill the GPU.
    const int largest = power_of_two_over(runs, 1024);
    const int team =
        std::min(largest, std::max(power_of_two_over(runs / 4, 256),
                                   power_of_two_over(busy / std::max<int64_t>(rows, 1), 1024)));
    for (int other : {team, team / 2, team * 2, team / 4}) {
      if (1 <= other && other <= largest) add({true, width, other, std::max(other, 128)});
    }
    return found;
  }

  const auto along_rows = [&](int width, int64_t least_columns) {
    const int64_t slots = std::max<int64_t>(rows / width, 1);
    int team = 1;  // At least eight slots stay side by side, if there are so many, to coalesce.
    const int most = 256 / power_of_two_over(slots, 8);
    while (slots * team < busy && team < most && columns >= 2 * team * least_columns) team *= 2;
    return Mapping{false, width, team, team > 1 || slots > 2 * busy ? 256 : 128};
  };
  // A sweep is long enough that more threads can pay for narrower loads.
  const int widest = widest_run(program, program.row_shape);
  int width = widest;
  while (columns > 1 && width > 2 && rows / width < busy / 4) width /= 2;
  add(along_rows(width, 8));
  for (int other = widest; other >= std::max(widest / 4, 1); other /= 2) add(along_rows(other, 8));
  add(along_rows(width, 2));
  return found;
}

}  // namespace cupola::cuda
