// Kernels in which a team of threads takes a row, and sweeps its columns once for each stage of
// reductions. A pointwise kernel is the case of one column.

#include <algorithm>

#include "base/check.h"
#include "cuda/jit/branches.h"
#include "cuda/jit/edges.h"
#include "cuda/jit/generators.h"
#include "cuda/jit/printer.h"
#include "cuda/jit/remainder.h"

namespace cupola::cuda {
namespace {

using Kind = Instruction::Kind;

constexpr int64_t kMostUnrolled = 49;
/// The rows that a thread takes in turn if many are not needed. To launch it would cost as much.
constexpr int64_t kTurns = 16;

/// The program that a mapping's threads run, but for any remainder and edges.
Program in_runs(Program program, const Mapping& mapping) {
  if (mapping.spread_axis > 0)
    return with_spread_lanes(program, mapping.spread_axis, mapping.width);
  const Expr row = program.row, width = mapping.width;
  if (mapping.has_edges) program = without_edges(program, mapping.width);
  if (mapping.interleaves && !mapping.along_columns) {
    program = substitute(program, {{row, row % width * (extent(row) / width) + row / width}});
  }
  return with_lanes(program, mapping.along_columns ? &Program::column : &Program::row, width);
}

class Generator {
 public:
  Generator(const Program& program, const Mapping& mapping, const std::set<int>& weights)
      : mapping_(mapping),
        weights_(weights),
        program_(in_runs(program, mapping)),
        printer_(program_, out_),
        by_column_(program_, program_.column),
        stages_(stages_of(program_)),
        columns_(extent(program_.column)),
        members_(mapping.team * mapping.cluster),
        steps_(ceil_div(columns_, members_)),
        stashed_(mapping.stashes ? reduced_loads(program_) : std::vector<int>()),
        keeps_(stashed_.empty() && std::ranges::max(stages_) > 0 && steps_.range().max > 0 &&
               steps_.range().max <= kMostKept / mapping.width),
        known_(program_.code.size()) {
    if (program.column_shape.empty() && mapping.spread_axis == 0 &&
        !is_multiple(extent(program.row), mapping.width))
      remainder_.emplace(program, mapping.width, out_);
    if (mapping.has_edges) {
      edges_.emplace(program, mapping.width, out_);
      require(edges_->printer().symbols() == printer_.symbols(), "a row's edges have other sizes");
    }
  }

  Kernel run() && {
    Shape sizes = printer_.symbols();
    std::string_view index_type = printer_.index_type();
    Expr blocks = ceil_div(extent(program_.row), mapping_.slots()) * mapping_.cluster;
    if (program_.is_needed) blocks = ceil_div(blocks, kTurns);
    if (remainder_) {
      std::ranges::copy(remainder_->printer().symbols(), std::back_inserter(sizes));
      index_type = std::max(index_type, remainder_->printer().index_type());
      blocks = blocks + 1;
    }
    if (edges_) index_type = std::max(index_type, edges_->printer().index_type());

    if (!stashed_.empty()) out_.line("#include \"generic/stash.cuh\"");
    if (program_.stores[0].scatter) out_.line("#include \"generic/scatter.cuh\"");
    out_.line(
        "#include \"core/pdl.cuh\"\n#include \"generic/reduce.cuh\"\n#include "
        "\"core/scalar.cuh\"\n");
    out_.line("using Index = {};", index_type);
    out_.line("using Threads = Teams<{}, {}, {}, {}>;\n", mapping_.threads, mapping_.team,
              mapping_.along_columns && !mapping_.interleaves ? 1 : mapping_.slots(),
              mapping_.cluster);
    return frame(
        {.sizes = sizes,
         .grid = {blocks, 1, 1},
         .threads = mapping_.threads,
         .shared_bytes = stash_bytes(),
         .cluster = mapping_.cluster},
        program_, out_, [&] { body(); }, stashed_.empty() ? std::set<int>() : weights_);
  }

 private:
  /// How many values of a swept instruction a thread holds at once, or 0 for one at a time.
  [[nodiscard]] int64_t kept_steps() const { return keeps_ ? steps_.range().max : 0; }

  /// Whether something is computed within sweeps, and not once for the row.
  [[nodiscard]] bool is_swept(int instruction) const {
    return by_column_(instruction) ||
           (mapping_.along_columns && printer_.varies_by_lane(instruction));
  }
  [[nodiscard]] bool is_swept(const Store& store) const {
    return by_column_(store.position) ||
           (mapping_.along_columns && store.position.depends_on(program_.lane));
  }

  void body() {
    if (remainder_) remainder_->print(printer_.symbols().size());
    printer_.name_sizes();
    out_.line("const Index rows = {};", printer_.inline_index(extent(program_.row)));
    out_.line("const Index slot = Index(blockIdx.x / {}) * {} + Threads::slot();", mapping_.cluster,
              mapping_.slots());
    if (program_.is_needed) return take_needed_rows(*program_.is_needed);
    // Spare threads repeat the last row and store nothing, so that all reach every barrier.
    out_.line("const Index row = slot < rows ? slot : rows - 1;");
    if (!mapping_.is_streaming) load_weights();
    if (mapping_.cluster > 1) out_.line("wait_for_cluster_to_start();");
    out_.line("wait_for_previous_kernel();");
    out_.line("let_next_kernel_start();");
    if (edges_) edges_->load();
    fill_stashes();
    compute();
    out_.block("if (slot < rows && Threads::member() == 0)", [&] { store(printer_, false); });
  }

  void compute() {
    if (std::ranges::count(branches_of(program_), true) > 0) {
      std::vector<int> stored;
      for (const Store& store : program_.stores) stored.push_back(store.value);
      print_with_branches(program_, stored, known_, printer_, out_);
    } else {
      run_stages();
    }
  }

  /// Of pointwise work. It skips a run unless `condition` holds in one of its lanes.
  void take_needed_rows(int condition) {
    out_.line("wait_for_previous_kernel();");
    out_.line("let_next_kernel_start();");
    out_.line("const i64 stride = i64(gridDim.x - {}) * {};", remainder_ ? 1 : 0, mapping_.slots());
    out_.block("for (i64 turn = slot; turn < rows; turn += stride)", [&] {
      out_.line("const Index row = turn;");
      for (int i : closure(program_, {condition}, [](int) { return false; })) {
        printer_.declare(i);
        printer_.assign(i);
        known_[i] = true;
      }
      out_.line("bool is_needed = false;");
      printer_.for_lanes(true, [&] { out_.line("is_needed |= {};", printer_.value(condition)); });
      out_.line("if (!is_needed) continue;");
      compute();
      store(printer_, false);
    });
  }

  void run_stages() {
    const int last = std::ranges::max(stages_);
    for (int stage = 0; stage <= last; ++stage) {
      for (int i = 0; i < std::ssize(stages_); ++i) {
        if (stages_[i] > stage || known_[i] || is_swept(i)) continue;
        printer_.declare(i);
        printer_.assign(i);
        known_[i] = true;
      }
      sweep(stage, stage == last);
    }
  }

  /// Loads the weights that can stay in registers, which hides their way from memory.
  void load_weights() {
    std::vector<int> swept;
    for (int i = 0; i < std::ssize(stages_); ++i) {
      const Instruction& x = program_.code[i];
      if (!is_plain_load(program_, i) || !weights_.contains(x.buffer) || (is_swept(i) && !keeps_))
        continue;
      known_[i] = true;
      printer_.declare(i, is_swept(i) ? kept_steps() : 0);
      if (is_swept(i)) {
        swept.push_back(i);
      } else {
        printer_.assign(i);
      }
    }
    load_kept(swept);
  }

  void store(Printer& printer, bool swept) {
    for (int i = 0; i < std::ssize(program_.stores); ++i) {
      if (is_swept(program_.stores[i]) == swept) printer.store(i);
    }
  }

  /// Goes over the columns once: for the reductions of the next stage, or at last for the stores.
  void sweep(int stage, bool is_last) {
    std::vector<int> reductions, roots;
    for (int i = 0; i < std::ssize(stages_); ++i) {
      const Instruction& x = program_.code[i];
      if (x.kind == Kind::reduce && stages_[i] == stage + 1) {
        reductions.push_back(i);
        roots.push_back(x.operands[0]);
      }
      // With room to keep them, all loads go first, so that their latencies overlap.
      const bool early =
          x.kind == Kind::bind || (keeps_ && !mapping_.is_streaming && x.kind == Kind::load);
      if (early && stages_[i] == stage && is_swept(i)) roots.push_back(i);
    }
    for (const Store& store : program_.stores) {
      if (is_last && is_swept(store)) roots.push_back(store.value);
    }
    if (roots.empty()) return;

    std::vector<int> code = closure(program_, roots, [&](int i) { return known_[i]; });
    if (keeps_) {
      for (int i : code) printer_.declare(i, kept_steps()), known_[i] = true;
      const auto rest =
          std::ranges::stable_partition(code, [&](int i) { return is_plain_load(program_, i); });
      load_kept({code.begin(), rest.begin()});
      code.erase(code.begin(), rest.begin());
    }
    for (int i : reductions) begin_reduction(i);
    const bool has_spares = !is_multiple(extent(program_.row), mapping_.slots());
    const auto store_if_last = [&](Printer& printer) {
      if (is_last) out_.block(has_spares ? "if (slot < rows)" : "", [&] { store(printer, true); });
    };
    for_columns([&] {
      for (int i : code) {
        if (!keeps_) printer_.declare(i);
        if (std::ranges::count(stashed_, i) > 0) {
          out_.line("s{}.get(column, {});", i, printer_.variable(i));
        } else {
          printer_.assign(i);
        }
      }
      for (int i : reductions) accumulate(i);
      store_if_last(printer_);
    });
    if (edges_) {
      edges_->sweep(roots, [&](Printer& printer) {
        for (int i : reductions) {
          out_.line("r{}.take(0, {});", i, printer.value(program_.code[i].operands[0]));
        }
        store_if_last(printer);
      });
    }
    for (int i : reductions) end_reduction(i);
  }

  /// Starts copying each thread's share of its row to shared memory, and waits for all of it.
  void fill_stashes() {
    if (stashed_.empty()) return;
    out_.line("Stashes<Threads> stashes;");
    for (int i : stashed_) {
      out_.line("const auto s{} = stashes.take<{}, {}>({});", i, program_.code[i].dtype,
                lanes_of(i), steps_.range().max);
    }
    for_columns(
        [&] {
          for (int i : stashed_) {
            if (printer_.loads_run(i)) {
              out_.block("",
                         [&] { out_.line("s{}.fetch(column, {});", i, printer_.locate_run(i)); });
              continue;
            }
            printer_.declare(i);
            printer_.assign(i);
            out_.line("s{}.put(column, {});", i, printer_.variable(i));
          }
        },
        16);
    out_.line("stashes.wait();");
  }

  [[nodiscard]] int lanes_of(int i) const {
    return printer_.varies_by_lane(i) ? mapping_.width : 1;
  }

  [[nodiscard]] int stash_bytes() const {
    int64_t bytes = 0;
    for (int i : stashed_) bytes += size_of(program_.code[i].dtype) * lanes_of(i);
    return stashed_.empty() ? 0 : static_cast<int>(bytes * steps_.range().max * mapping_.threads);
  }

  /// Threads past the row's end repeat its last column, as a branch would keep their loads apart.
  void load_kept(std::span<const int> loads) {
    if (loads.empty()) return;
    const auto assign = [&] {
      for (int i : loads) printer_.assign(i);
    };
    if (columns_.range().min == 0) return for_columns(assign);
    for_steps(kept_steps(), [&] {
      out_.line("const Index column = op::min<Index>(step * {} + Threads::member(), {} - 1);",
                members_, printer_.inline_index(columns_));
      assign();
    });
  }

  void for_steps(int64_t count, const std::function<void()>& body) {
    out_.block(fmt::format("CUPOLA_UNROLL for (Index step = 0; step < {}; ++step)", count), body);
  }

  void for_columns(const std::function<void()>& body, int unrolled = 4) {
    const std::string columns = printer_.inline_index(columns_);
    const bool is_short =
        stashed_.empty() && steps_.is_constant() && steps_.value() <= kMostUnrolled;
    if (!keeps_ && !is_short) {
      out_.line("#pragma unroll {}", unrolled);
      out_.block(fmt::format("for (Index column = Threads::member(); column < {}; column += {})",
                             columns, members_),
                 body);
      return;
    }
    const bool is_exact = steps_.is_constant() && is_multiple(columns_, members_);
    for_steps(steps_.range().max, [&] {
      out_.line("const Index column = step * {} + Threads::member();", members_);
      out_.block(is_exact ? "" : fmt::format("if (column < {})", columns), body);
    });
  }

  void begin_reduction(int i) {
    const Instruction& x = program_.code[i];
    out_.line("Reduction<{1}, op::{0}<{1}>, {2}> r{3}({4});", x.op, compute_type(x.dtype),
              mapping_.width, i, literal_text(identity(x.op, x.dtype), x.dtype));
  }

  void accumulate(int i) {
    const Instruction &x = program_.code[i], &summand = program_.code[x.operands[0]];
    const bool is_dot = x.op == Op::add && is_float(x.dtype) && summand.kind == Kind::apply &&
                        summand.op == Op::mul;
    printer_.for_lanes(true, [&] {
      if (is_dot) {
        out_.line("r{}.add_product(lane, {}, {});", i, printer_.value(summand.operands[0]),
                  printer_.value(summand.operands[1]));
      } else {
        out_.line("r{}.take(lane, {});", i, printer_.value(x.operands[0]));
      }
    });
  }

  void end_reduction(int i) {
    printer_.declare(i);
    known_[i] = true;
    if (mapping_.along_columns) {
      out_.line("v{0} = r{0}.total<Threads, {1}>();", i, totals_++);
      return;
    }
    out_.line("r{}.share<Threads>();", i);
    const bool varies = printer_.varies_by_lane(i);
    printer_.for_lanes(varies, [&] {
      out_.line("{} = r{}.lanes[{}];", printer_.value(i), i, varies ? "lane" : "0");
    });
  }

  const Mapping mapping_;
  const std::set<int>& weights_;
  const Program program_;
  Writer out_;
  Printer printer_;
  const Dependence by_column_;
  const std::vector<int> stages_;
  const Expr columns_;
  const int members_;  ///< Of a team, in all its blocks.
  const Expr steps_;   ///< Of each thread, in a sweep.
  const std::vector<int> stashed_;
  const bool keeps_;
  std::vector<bool> known_;  ///< What is in a variable of the kernel's outermost scope.
  std::optional<Remainder> remainder_;
  std::optional<Edges> edges_;
  int totals_ = 0;
};

}  // namespace

Kernel generate_sweeps(const Program& program, const Mapping& mapping,
                       const std::set<int>& weights) {
  return Generator(program, mapping, weights).run();
}

}  // namespace cupola::cuda
