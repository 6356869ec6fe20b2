#include <algorithm>
#include <bit>
#include <cmath>

#include "cuda/hardware.h"
#include "cuda/jit/branches.h"
#include "cuda/jit/edges.h"
#include "cuda/jit/generators.h"
#include "cuda/jit/printer.h"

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

int power_of_two_over(int64_t count, int most) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(count, 1, most)));
}

/// The sizes of a program, beside those of the GPU.
struct Workload {
  int64_t rows, columns;
  int64_t busy;  ///< Threads that fill the GPU.

  /// Whether the time goes into moving data, rather than into waiting for the first of it.
  [[nodiscard]] bool is_large() const { return rows * columns >= busy * kMostKept; }
  /// Whether so few rows fit in a multiprocessor's registers that it would idle between them.
  [[nodiscard]] bool has_long_rows() const { return columns > 512 * kMostKept; }
};

/// About how many elements it has. Windows and products read the same ones many times.
int64_t largest_tensor(const Program& program, const Workload& work, const Bindings& usual) {
  int64_t most = work.rows;
  for (const Instruction& load : program.code) {
    if (load.kind != Kind::load) continue;
    most = std::max(most, distance(load, program.row, work.rows - 1, usual) +
                              distance(load, program.column, work.columns - 1, usual));
  }
  return most;
}

/// The axis of the rows that some load is contiguous along, while it strides along the last.
std::optional<int> transposed_axis(const Program& program, const Bindings& usual) {
  constexpr int64_t kShortest = 8;  // With less, neighbouring threads share sectors as it is.
  if (!program.column_shape.empty() || program.can_fault() || program.stores[0].scatter) {
    return std::nullopt;
  }
  const Ints sizes = evaluate(program.row_shape, usual);
  const Ints strides = evaluate(dense_strides(program.row_shape), usual);
  for (const Instruction& load : program.code) {
    if (load.kind != Kind::load || distance(load, program.row, 1, usual) < kShortest) continue;
    for (int axis = 0; axis < std::ssize(sizes); ++axis) {
      if (sizes[axis] < kShortest || strides[axis] < kShortest) continue;
      const int64_t step = distance(load, program.row, strides[axis], usual);
      if (step == 1 || (step == 2 && !transposed_loads(program, axis).empty())) {
        return axis;
      }
    }
  }
  return std::nullopt;
}

std::vector<Mapping> tiles(const Program& program, int axis, const Workload& work,
                           const Bindings& usual) {
  constexpr int64_t kSharedBytes = 40 << 10, kLongestSide = 512;
  int64_t element_bytes = 0;
  for (int i : transposed_loads(program, axis))
    element_bytes += size_of(compute_type(program.code[i].dtype));
  const Shape shape = around_axis(program.row_shape, axis);
  const int height = power_of_two_over(shape[1].evaluate(usual), kLongestSide);
  const int breadth = power_of_two_over(shape[2].evaluate(usual), kLongestSide);

  struct Size {
    int across, down, threads;
  };
  std::vector<Size> sizes{{32, 32, 128}};
  if (work.is_large()) sizes = {{64, 64, 256}, {64, 64, 512}, {32, 64, 128}, sizes[0]};
  std::vector<Mapping> found;
  for (auto [across, down, threads] : sizes) {
    if (element_bytes == 0 || across * down * element_bytes > kSharedBytes) continue;
    // What one side of the matrix cannot fill goes to the other.
    while (across > breadth && down < height) across /= 2, down *= 2;
    while (down > height && across < breadth) down /= 2, across *= 2;
    found.push_back({.width = widest_run(program, shape[2]),
                     .threads = threads,
                     .across = across,
                     .down = down,
                     .tiled_axis = axis});
  }
  return found;
}

/// Whether a program goes over a row's columns more than once, as a norm does.
bool revisits_columns(const Program& program) {
  return std::ranges::max(stages_of(program)) > 1 ||
         std::ranges::any_of(program.stores, [&](const Store& store) {
           return !program.column_shape.empty() && store.position.depends_on(program.column);
         });
}

/// The columns that a team must have room for, to keep a row in its registers.
int64_t columns_to_keep(const Program& program, const Workload& work) {
  const int64_t most = extent(program.column).range().max;
  return most <= 4 * work.columns ? most : work.columns;
}

/// Teams that hold a whole row in registers, with as many loads in flight as those allow.
std::vector<Mapping> in_registers(const Program& program, const Workload& work, int width) {
  const int64_t columns = columns_to_keep(program, work);
  // Enough neighbours to fill the sectors that they store.
  const int64_t least = revisits_columns(program) ? std::min<int64_t>(32, columns / 2) / width : 2;
  std::vector<Mapping> found;
  for (int64_t kept : {kMostKept, kMostKept / 2}) {
    const int64_t needed = std::max(ceil_div(columns, kept).value(), least);
    const int team = power_of_two_over(needed, 1024);
    if (needed <= team) found.push_back({true, width, team, std::max(team, 128), true});
  }
  return found;
}

/// The length of a row's pieces, if it lies in pieces with those of the next rows between them, as
/// a group of a channels-last image does.
std::optional<Expr> piece_of(const Program& program, const Bindings& usual) {
  const std::vector<int> loads = reduced_loads(program);
  if (loads.empty() || program.column_shape.size() == 1) return std::nullopt;
  const Expr piece = program.column_shape.back();
  const Instruction& load = program.code[loads[0]];
  const int64_t length = piece.evaluate(usual);
  const bool applies = length > 0 && distance(load, program.column, length, usual) != length &&
                       distance(load, program.row, 1, usual) == length;
  return applies ? std::optional(piece) : std::nullopt;
}

/// The shared memory that a block's rows take, at their longest.
int64_t stash_bytes(const Program& program, const Mapping& mapping) {
  int64_t element_bytes = 0;
  for (int i : reduced_loads(program)) element_bytes += size_of(program.code[i].dtype);
  const int64_t columns = std::min<int64_t>(extent(program.column).range().max, INT32_MAX);
  const int64_t a_step =
      mapping.team * mapping.cluster * (mapping.along_columns ? mapping.width : 1);
  return ceil_div(columns, a_step).value() * mapping.threads * mapping.width * element_bytes;
}

/// Blocks or clusters that hold whole rows in shared memory, and so read them just once.
std::vector<Mapping> in_stashes(const Program& program, const Workload& work, int width,
                                const Target& target, const Bindings& usual) {
  constexpr int64_t kLeastBytes = 16 << 10, kReservedBytes = 10 << 10, kBurstBytes = 64;
  const std::vector<int> loads = reduced_loads(program);
  const int64_t columns = extent(program.column).range().max;
  if (loads.empty() || columns != columns_to_keep(program, work)) return {};
  // Rows in short pieces go side by side, so that their loads fill the memory's bursts.
  const int64_t piece = piece_of(program, usual).value_or(kBurstBytes).evaluate(usual);
  const int side_by_side =
      power_of_two_over(kBurstBytes / (piece * size_of(program.code[loads[0]].dtype)), 8);
  if (!work.has_long_rows() && !(work.is_large() && side_by_side > 1 && columns > kMostKept * 4))
    return {};
  const int64_t row_bytes = stash_bytes(program, {.along_columns = true, .threads = 1});
  // Three blocks to a multiprocessor keep it loading while others compute, if there are so many.
  const int64_t ideal_bytes = std::clamp(work.rows * row_bytes / target.multiprocessors,
                                         kLeastBytes, int64_t{target.shared_bytes} / 3);

  std::multimap<double, Mapping> by_misfit;
  for (int slots = side_by_side; slots >= 1; slots /= 2) {
    for (int cluster = 1; cluster <= hardware_of(target).has.largest_cluster; cluster *= 2) {
      for (int threads : {512, 256}) {
        const Mapping mapping{true, width, threads / slots, threads,
                              true, true,  cluster,         slots > 1};
        const int64_t bytes = stash_bytes(program, mapping);
        if (bytes > target.shared_bytes - kReservedBytes) continue;
        const double misfit = std::abs(std::log2(static_cast<double>(bytes) / ideal_bytes));
        by_misfit.emplace(misfit + std::log2(side_by_side / slots), mapping);
      }
    }
  }
  std::vector<Mapping> found;
  for (const auto& [misfit, mapping] : by_misfit) {
    if (found.size() < 6) found.push_back(mapping);
  }
  return found;
}

std::vector<Mapping> along_columns(const Program& program, const Workload& work,
                                   const Target& target, const Bindings& usual) {
  constexpr int64_t kShortestWithEdges = 1024;
  const int aligned =
      widest_run(program, piece_of(program, usual).value_or(extent(program.column)));
  const bool has_edges = aligned < widest_run(program) && work.columns >= kShortestWithEdges &&
                         has_dense_rows(program);
  const int width = has_edges ? widest_run(program) : aligned;
  const int64_t runs = work.columns / width;
  const bool is_norm = revisits_columns(program);
  std::vector<Mapping> found;
  if (is_norm) found = in_stashes(program, work, width, target, usual);
  if (work.is_large() && (is_norm || !work.has_long_rows())) {
    std::ranges::copy(in_registers(program, work, width), std::back_inserter(found));
  }
  // Each thread takes a few runs, or fewer when there are too few rows to fill the GPU.
  const int largest = power_of_two_over(runs, 1024);
  const int64_t filling = work.busy / std::max<int64_t>(work.rows, 1);
  const int team = std::min(
      largest, std::max(power_of_two_over(runs / 4, 256), power_of_two_over(filling, 1024)));
  for (int other : {team, team / 2, team * 2, team / 4}) {
    if (1 <= other && other <= largest) found.push_back({true, width, other, std::max(other, 128)});
  }
  if (has_edges) {
    std::erase_if(found, [&](const Mapping& x) { return x.team < Edges::most(width); });
    for (Mapping& mapping : found) mapping.has_edges = true;
  }
  return found;
}

std::vector<Mapping> along_rows(const Program& program, const Workload& work,
                                const Target& target) {
  constexpr size_t kMostUnbranched = 128;  // Instructions.
  const auto [rows, columns, busy] = work;
  const int widest = widest_run(program, extent(program.row));
  std::vector<Mapping> found;
  // A norm keeps its rows in registers, if that leaves enough threads side by side to fill sectors.
  for (int width = widest; width >= 1 && work.is_large() && revisits_columns(program); width /= 2) {
    const int team = power_of_two_over(
        ceil_div(columns_to_keep(program, work), kMostKept / width).value(), 1024);
    for (int side_by_side : {64, 32}) {
      const int threads = std::max(team * side_by_side / width, 128);
      if (threads <= 512 && width <= 4) found.push_back({false, width, team, threads, true});
    }
  }

  // Longer rows may fit in shared memory.
  if (found.empty() && work.is_large() && revisits_columns(program)) {
    for (int team : {32, 64}) {
      const Mapping stashing{false, widest, team, 256, true, true};
      if (stash_bytes(program, stashing) <= target.shared_bytes / 2) found.push_back(stashing);
    }
  }

  const auto with = [&](int width, int64_t least_columns, int64_t wanted) {
    const int64_t slots = std::max<int64_t>(work.rows / width, 1);
    int team = 1;  // At least eight slots stay side by side, if there are so many, to coalesce.
    const int most = 256 / power_of_two_over(slots, 8);
    while (slots * team < wanted && team < most && work.columns >= 2 * team * least_columns)
      team *= 2;
    found.push_back({false, width, team, team > 1 || slots > 2 * work.busy ? 256 : 128});
  };
  const std::optional<int> branching = width_for_branches(program, widest);
  if (branching && (*branching > 1 || program.code.size() > kMostUnbranched)) {
    with(*branching, 8, 0);
    if (program.code.size() > kMostUnbranched) return found;
  }
  // Narrow runs keep too few bytes in flight, which shows once threads come in waves.
  if (program.column_shape.empty() && rows / widest > 4 * busy) with(widest_run(program), 8, 0);
  // A sweep is long enough that more threads can pay for narrower loads.
  int width = widest;
  while (columns > 1 && width > 2 && rows / width < busy / 4) width /= 2;
  with(width, 8, busy);
  for (int other = widest; other >= std::max(widest / 4, 1); other /= 2) with(other, 8, busy);
  with(width, 2, busy);
  // More and shorter blocks leave less of the GPU idle at the end.
  if (work.is_large()) with(widest, 8, 4 * busy), with(widest, 4, 16 * busy);
  if (branching == 1) with(1, 8, 0);
  return found;
}

/// For many parts that are not whole runs, where single elements keep too few bytes in flight.
std::optional<Mapping> spread_lanes(const Program& program) {
  const int width = widest_run(program);
  if (width_for_branches(program, width).value_or(width) == width) return std::nullopt;
  const std::optional<int> axis = axis_for_branches(program, width);
  if (!axis) return std::nullopt;
  return Mapping{.width = width, .threads = 256, .spread_axis = *axis};
}

/// A thread takes several updates only if they go to one run. Otherwise it is neighbouring threads
/// that must take neighbouring updates, to share sectors.
Mapping for_updates(const Program& program, const Workload& work) {
  const auto stores_run = [&](int width) {
    const Program laned = with_lanes(program, &Program::row, width);
    Writer unused;
    return Printer(laned, unused).stores_run(0);
  };
  int width = widest_run(program, extent(program.row));
  // An atomic takes up to 16 bytes, and two to a thread would each touch half of every sector.
  if (program.stores[0].scatter.value().combine == Op::add)
    width = std::min(width, static_cast<int>(kAlignment / size_of(program.outputs[0])));
  while (width > 1 && !stores_run(width)) width /= 2;
  const bool interleaves = width == 1 && work.rows > 8 * work.busy;  // For more loads in flight.
  return {.width = interleaves ? 4 : width,
          .threads = work.rows / width > 2 * work.busy ? 256 : 128,
          .interleaves = interleaves};
}

}  // namespace

int widest_run(const Program& program) {
  int64_t narrowest = 8;
  for (const auto* dtypes : {&program.inputs, &program.outputs}) {
    for (DType dtype : *dtypes) narrowest = std::min(narrowest, size_of(dtype));
  }
  return static_cast<int>(std::min<int64_t>(16 / narrowest, 8));
}

int widest_run(const Program& program, Expr elements) {
  int width = widest_run(program);
  while (width > 1 && !is_multiple(elements, width)) width /= 2;
  return width;
}

std::vector<Mapping> mappings(const Program& program, const Target& target, const Bindings& usual) {
  const Workload work{extent(program.row).evaluate(usual), extent(program.column).evaluate(usual),
                      int64_t{target.multiprocessors} * 512};
  const bool is_long =
      work.is_large() && largest_tensor(program, work, usual) >= 8 * work.busy * kMostKept;
  std::vector<Mapping> found;
  const auto add = [&](const std::vector<Mapping>& more) {
    for (Mapping mapping : more) {
      mapping.prefers_cache = is_long && !mapping.stashes;
      if (std::ranges::find(found, mapping) == found.end()) found.push_back(mapping);
    }
  };
  if (program.stores[0].scatter && program.column_shape.empty()) add({for_updates(program, work)});
  if (const auto axis = transposed_axis(program, usual)) add(tiles(program, *axis, work, usual));
  add(favours_columns(program, usual) ? along_columns(program, work, target, usual)
                                      : along_rows(program, work, target));
  if (const std::optional<Mapping> spread = work.is_large() ? spread_lanes(program) : std::nullopt)
    found.insert(found.begin() + 1, *spread);
  // A gather may come back to the same sectors, or take a whole one for each element.
  if (program.can_fault() && work.rows * work.columns >= 4 * work.busy && !is_long &&
      !found[0].stashes) {
    found.insert(found.begin() + 1, found[0])->prefers_cache = true;
  }
  return found;
}

}  // namespace cupola::cuda
