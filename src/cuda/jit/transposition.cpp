// Pointwise kernels that load along one axis and store along another. A block takes a tile. Its
// threads first run down the tile, and put what is contiguous that way in shared memory; then they
// run across it, and do the rest.

#include <algorithm>

#include "cuda/jit/generators.h"
#include "cuda/jit/printer.h"

namespace cupola::cuda {
namespace {

using Kind = Instruction::Kind;

/// The program over a stack of matrices, whose rows are `axis` and whose columns all after it.
Program over_matrices(Program program, int axis) {
  const Shape shape = around_axis(program.row_shape, axis);
  const Shape at{Expr::index("matrix", shape[0]), Expr::index("row", shape[1]),
                 Expr::index("column", shape[2])};
  program = substitute(program, {{program.row, flatten(at, shape)}});
  program.row = at[1];
  program.column = at[2];
  return program;
}

/// One way through the tile, with lanes down it or across it.
class Pass {
 public:
  Pass(const Program& matrices, bool is_down, int width, const Mapping& mapping, Writer& out)
      : program(with_lanes(matrices, is_down ? &Program::row : &Program::column, width)),
        printer(program, out),
        steps(ceil_div(mapping.down * mapping.across, width * mapping.threads).value()),
        out_(out),
        is_down_(is_down),
        threads_(mapping.threads),
        down_(mapping.down / (is_down ? width : 1)),
        across_(mapping.across / (is_down ? 1 : width)) {}

  /// Threads beyond the matrix repeat its edge, as a branch would keep their loads apart.
  void for_places(const std::function<void()>& body) const {
    const std::string rows = printer.inline_index(extent(program.row));
    const std::string columns = printer.inline_index(extent(program.column));
    out_.block(fmt::format("CUPOLA_UNROLL for (int step = 0; step < {}; ++step)", steps), [&] {
      out_.line("const u32 place = step * {} + threadIdx.x;", threads_);
      out_.line("const Index {0} = place % {2}, {1} = place / {2};", is_down_ ? "y" : "x",
                is_down_ ? "x" : "y", is_down_ ? down_ : across_);
      out_.line("const Index row = op::min<Index>(top * {} + y, {} - 1);", down_, rows);
      out_.line("const Index column = op::min<Index>(left * {} + x, {} - 1);", across_, columns);
      out_.line("const bool is_inside = row == top * {} + y && column == left * {} + x;", down_,
                across_);
      body();
    });
  }

  /// The current lane's element in the shared memory of a load.
  [[nodiscard]] std::string in_tile(int load) const {
    return is_down_ ? fmt::format("tile{}[x][y * {} + lane]", load, extent(program.lane))
                    : fmt::format("tile{}[x * {} + lane][y]", load, extent(program.lane));
  }

  const Program program;
  Printer printer;
  const int64_t steps;

 private:
  Writer& out_;
  bool is_down_;
  int threads_, down_, across_;  ///< The last two count runs, along the lanes.
};

void fill_tiles(Pass& down, const std::vector<int>& transposed, Writer& out) {
  for (int i : transposed) down.printer.declare(i, down.steps);
  down.for_places([&] {
    for (int i : transposed) down.printer.assign(i);
  });
  down.for_places([&] {
    down.printer.for_lanes(true, [&] {
      for (int i : transposed) out.line("{} = {};", down.in_tile(i), down.printer.value(i));
    });
  });
}

void use_tiles(Pass& across, const std::vector<int>& transposed, Writer& out) {
  const Program& program = across.program;
  Printer& printer = across.printer;
  // The other loads go before the first store, which they could not overtake.
  std::vector<int> straight, rest;
  for (int i = 0; i < std::ssize(program.code); ++i) {
    const bool is_load = program.code[i].kind == Kind::load;
    (is_load && std::ranges::count(transposed, i) == 0 ? straight : rest).push_back(i);
  }
  for (int i : straight) printer.declare(i, across.steps);
  across.for_places([&] {
    for (int i : straight) printer.assign(i);
  });
  out.line("__syncthreads();");
  across.for_places([&] {
    for (int i : rest) {
      printer.declare(i);
      if (program.code[i].kind != Kind::load) {
        printer.assign(i);
        continue;
      }
      printer.for_lanes(true, [&] { out.line("{} = {};", printer.value(i), across.in_tile(i)); });
    }
    out.block("if (is_inside)", [&] {
      for (int i = 0; i < std::ssize(program.stores); ++i) printer.store(i);
    });
  });
}

}  // namespace

std::vector<int> transposed_loads(const Program& program, int axis) {
  const Program matrices = over_matrices(program, axis);
  std::vector<int> transposed;
  for (int i = 0; i < std::ssize(matrices.code); ++i) {
    const Instruction& x = matrices.code[i];
    if (x.kind != Kind::load || !x.position.depends_on(matrices.column)) continue;
    const Expr step =
        substitute(x.position, {{matrices.row, 1}}) - substitute(x.position, {{matrices.row, 0}});
    // The two parts of complex numbers are contiguous between them.
    if (step == 1 || step == -1 || step == 2) transposed.push_back(i);
  }
  return transposed;
}

Kernel generate_transposition(const Program& program, const Mapping& mapping) {
  const Program matrices = over_matrices(program, mapping.tiled_axis);
  const std::vector<int> transposed = transposed_loads(program, mapping.tiled_axis);
  const Expr height = extent(matrices.row), breadth = extent(matrices.column);
  Writer out;
  Pass down(matrices, true, std::min(widest_run(program, height), mapping.down), mapping, out);
  Pass across(matrices, false, mapping.width, mapping, out);

  const Expr tiles_down = ceil_div(height, mapping.down);
  const Expr tiles_across = ceil_div(breadth, mapping.across);
  const Expr count = around_axis(program.row_shape, mapping.tiled_axis)[0];
  Kernel kernel{.sizes = down.printer.symbols(),
                .grid = {count * tiles_down * tiles_across, 1, 1},
                .threads = mapping.threads};
  std::ranges::copy(across.printer.symbols(), std::back_inserter(kernel.sizes));

  out.line("#include \"core/pdl.cuh\"\n#include \"core/scalar.cuh\"\n");
  out.line("using Index = {};\n", std::max(down.printer.index_type(), across.printer.index_type()));
  return frame(std::move(kernel), program, out, [&] {
    for (int i : transposed) {
      // An odd pitch spreads both a row and a column over the banks.
      out.line("__shared__ {} tile{}[{}][{}];", compute_type(program.code[i].dtype), i,
               mapping.across, mapping.down + 1);
    }
    down.printer.name_sizes();
    out.line("const u32 tiles_down = {}, tiles_across = {};", down.printer.inline_index(tiles_down),
             down.printer.inline_index(tiles_across));
    out.line("const Index left = blockIdx.x % tiles_across;");
    out.line("const Index top = blockIdx.x / tiles_across % tiles_down;");
    out.line("const Index matrix = blockIdx.x / tiles_across / tiles_down;");
    out.line("wait_for_previous_kernel();");
    out.line("let_next_kernel_start();");
    out.block("", [&] { fill_tiles(down, transposed, out); });
    out.block("", [&] {
      across.printer.name_sizes(down.printer.symbols().size());
      use_tiles(across, transposed, out);
    });
  });
}

}  // namespace cupola::cuda
