#include "cuda/jit/edges.h"

#include <algorithm>

#include "cuda/jit/generators.h"

namespace cupola::cuda {
namespace {

/// The columns before a row's first aligned run.
Expr head_of(const Program& program, int width) {
  const Expr start = program.row * extent(program.column);
  return round_up(start, width) - start;
}

/// The columns that fill aligned runs wherever a row starts.
Expr interior_of(const Program& program, int width) {
  return max(extent(program.column) - (width - 1), 0) / width * width;
}

Program with_column(const Program& program, Expr column, Expr place_in_row) {
  Program changed = substitute(program, {{program.column, place_in_row}});
  changed.column = column;
  return changed;
}

Program edges_of(const Program& program, int width) {
  const Expr interior = interior_of(program, width);
  const Expr edge = Expr::index("column", extent(program.column) - interior);
  const Expr is_after = min(max(edge + 1 - head_of(program, width), 0), 1);
  return with_lanes(with_column(program, edge, edge + interior * is_after), &Program::column, 1);
}

std::vector<int> swept_loads(const Program& program) {
  std::vector<int> loads;
  for (int i = 0; i < std::ssize(program.code); ++i) {
    if (program.code[i].position.depends_on(program.column) && is_plain_load(program, i)) {
      loads.push_back(i);
    }
  }
  return loads;
}

}  // namespace

bool has_dense_rows(const Program& program) {
  return std::ranges::any_of(reduced_loads(program), [&](int i) {
    return program.code[i].position == program.row * extent(program.column) + program.column;
  });
}

Program without_edges(const Program& program, int width) {
  const Expr column = Expr::index("column", interior_of(program, width));
  return with_column(program, column, column + head_of(program, width));
}

Edges::Edges(const Program& program, int width, Writer& out)
    : loads_(swept_loads(program)),
      is_swept_(program, program.column),
      program_(edges_of(program, width)),
      printer_(program_, out),
      out_(out) {}

void Edges::load() {
  for (int i : loads_) out_.line("{} edge{};", compute_type(program_.code[i].dtype), i);
  on_edges([&] {
    for (int i : loads_) {
      printer_.declare(i);
      printer_.assign(i);
      out_.line("edge{} = {};", i, printer_.value(i));
    }
  });
}

void Edges::sweep(const std::vector<int>& roots, const std::function<void(Printer&)>& use) {
  on_edges([&] {
    for (int i : closure(program_, roots, [&](int other) { return !is_swept_(other); })) {
      printer_.declare(i);
      if (std::ranges::count(loads_, i) > 0) {
        out_.line("{} = edge{};", printer_.value(i), i);
      } else {
        printer_.assign(i);
      }
    }
    use(printer_);
  });
}

void Edges::on_edges(const std::function<void()>& body) {
  out_.block(fmt::format("if (const Index column = Threads::member(); column < {})",
                         printer_.inline_index(extent(program_.column))),
             body);
}

}  // namespace cupola::cuda
