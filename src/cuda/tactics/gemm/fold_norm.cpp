// A norm before a matmul needs no pass of its own. With x a row, m its mean and r its scale,
//
//   ((x - m) r g + b) W^T  =  (x (g W)^T - m rowsum(g W)) r + b W^T.
//
// The row sums are of the weights as they are rounded, so that a large mean cancels exactly. TF32
// would round x before it is centred, which is why this is for 16-bit floats only. In float16, a
// row of g W that is near an end of the range is stored in units of its largest element.
//
// A constant may be added to a row of g W, since x - m sums to zero. A norm with parts so centres
// the rows, which leaves of their sums only the rounding.

#include "cuda/tactics/gemm/fold_norm.h"

#include <algorithm>
#include <cfloat>

#include "cuda/tactics/gemm/row_norm.h"

namespace cupola::cuda {
namespace {

/// The range of a row's largest weight in which float16 keeps the digits of the others.
constexpr double kLeastPeak = 0x1p-8, kMostPeak = 0x1p15;

/// Folds a norm into one layer's weights.
class Folder {
 public:
  Folder(Emitter& emitter, Value matmul)
      : emitter_(emitter),
        b_(emitter.builder()),
        matmul_(matmul),
        result_(b_.type(matmul)),
        matrix_(b_.shape(b_[matmul].operands[1])) {}

  /// Gives the matmul of the rows as they are, which the emitter reads from now on in place of the
  /// layer's own. It adds the layer's Correction to the norm.
  Value fold(RowNorm& norm, Value rows) {
    Value scaled = wide(b_[matmul_].operands[1]);
    std::optional<Value> shifts;
    bool is_scaled = norm.mean && norm.parts;
    for (const auto& [op, vector] : norm.affine) {
      const Value term =
          b_.add(Op::mul, {scaled, b_.broadcast(b_.reshape(wide(vector), {matrix_[1]}), matrix_)});
      if (op == Op::mul) scaled = term, is_scaled = true;
      if (op == Op::add) shifts = shifts ? b_.add(Op::add, {*shifts, term}) : term;
    }
    if (norm.mean && norm.parts) scaled = centred(scaled);
    FoldedNorm::Correction& correction = norm.layers.emplace_back();
    if (is_scaled && result_.dtype == DType::f16) {
      correction.units = units_of(scaled);
      scaled = b_.add(Op::div, {scaled, b_.broadcast(*correction.units, matrix_)});
    }
    scaled = b_.cast(scaled, result_.dtype);
    if (is_scaled) emitter_.dense(scaled);  // Now, as one kernel cannot both reduce and reshape it.
    if (norm.mean) correction.sums = b_.reduce(Op::add, wide(scaled), {1});

    const Value folded = b_.clone(Node(b_[matmul_]), {rows, scaled});
    shifts ? shift(folded, b_.reduce(Op::add, *shifts, {1})) : emitter_.replace(matmul_, folded);
    return folded;
  }

 private:
  Value wide(Value value) { return b_.cast(value, DType::f32); }

  Value centred(Value weights) {
    const Value sums = b_.reduce(Op::add, weights, {1});
    const Value depth = b_.literal(static_cast<double>(matrix_[1].value()), b_.type(sums));
    return b_.add(Op::sub, {weights, b_.broadcast(b_.add(Op::div, {sums, depth}), matrix_)});
  }

  Value units_of(Value weights) {
    const Value peak = b_.reduce(Op::max, b_.add(Op::abs, {weights}), {1});
    const auto number = [&](double value) { return b_.literal(value, Type(b_.type(peak))); };
    const Value is_safe = b_.add(Op::bit_and, {b_.add(Op::le, {number(kLeastPeak), peak}),
                                               b_.add(Op::le, {peak, number(kMostPeak)})});
    return b_.add(Op::where, {is_safe, number(1), b_.add(Op::max, {peak, number(FLT_MIN)})});
  }

  /// Has the emitter add a float32 for each column to the sums: as part of any bias, for nothing.
  void shift(Value folded, Value shifts) {
    Value shifted = matmul_;
    const Values users = users_of(b_.graph())[matmul_];
    if (users.size() == 1 && users[0] != kResult && b_[users[0]].op == Op::add) {
      const Values terms = b_[users[0]].operands;
      if (const Value bias = terms[terms[0] == matmul_ ? 1 : 0];
          is_vector(emitter_, bias, matrix_[0])) {
        const Value vector = wide(look_through_views(b_.graph(), bias));
        shifts = b_.add(Op::add, {shifts, b_.reshape(vector, {matrix_[0], 1})});
        shifted = users[0];
      }
    }
    emitter_.dense(shifts = b_.cast(shifts, result_.dtype));
    const Value along = b_.broadcast(b_.reshape(shifts, {matrix_[0]}), result_.shape);
    emitter_.replace(shifted, b_.add(Op::add, {folded, along}));
  }

  Emitter& emitter_;
  Builder& b_;
  const Value matmul_;
  const Type result_;
  const Shape matrix_;
};

std::string parts_type(const RowParts& parts) {
  return fmt::format("RowParts<{}, {}, {}>", parts.count, parts.columns, parts.is_centred);
}

std::string parts_argument(Instantiation& text, const RowParts& parts) {
  return fmt::format("{{{}, {}}}", text.pointer("f32", parts.place), text.size(parts.rows));
}

std::string print_scale(Instantiation& text, const FoldedNorm& norm) {
  const auto [work, leaves] = scale_of(text.emitter().graph(), norm);
  std::vector<std::string> given;
  for (Value leaf : leaves) given.emplace_back(leaf == norm.squares ? "given[1]" : "given[0]");
  return Epilogue::of_element(work, given).print(text, "Scale");
}

std::string print_normalized(Instantiation& text, const FoldedNorm& norm, const Results& sums) {
  const Expr depth = text.emitter().graph()[norm.x].type.shape.back();
  Results results{norm.outputs, sums.batches, sums.groups, sums.rows, depth};
  results.moments = {norm.mean, norm.scale};
  return print_epilogue(text, "Normalized", results, 0);
}

}  // namespace

std::optional<Product> fold_norm(Emitter& emitter, const Product& product, const Values& others,
                                 const std::optional<RowParts>& parts) {
  Builder& b = emitter.builder();
  std::optional<RowNorm> norm = find_row_norm(emitter, product.anchor);
  if (!norm || !emitter.view(norm->x) ||
      std::ranges::any_of(others, [&](Value v) { return b.shape(v) != b.shape(norm->x); })) {
    return std::nullopt;
  }
  const Graph rest =
      emitter.remainder(others, {norm->mean.value_or(norm->scale), norm->scale}).graph;
  if (std::ranges::count(rest.nodes, Op::reduce, &Node::op) > 0) return std::nullopt;

  norm->outputs = others;
  norm->parts = parts;
  const Value rows = b.reshape(norm->x, b.shape(b[product.anchor].operands[0]));
  Product folded = product;
  folded.anchor = Folder(emitter, product.anchor).fold(*norm, rows);
  if (product.partner) folded.partner = Folder(emitter, *product.partner).fold(*norm, rows);
  folded.norm = *norm;
  return folded;
}

bool packs_in_tiles(const Graph& graph, const Product& product, int columns) {
  if (!product.norm) return true;
  const Value filter = graph[product.anchor].operands[1];
  const Graph packing =
      extract(graph, {filter}, [&](Value v) { return graph[v].op == Op::input; }).graph;
  return is_multiple(graph[filter].type.shape[0], columns) ||
         std::ranges::count(packing.nodes, Op::reduce, &Node::op) == 0;
}

std::string print_norm(Instantiation& text, const Product& product,
                       const std::optional<Results>& results, Expr blocks) {
  Writer& out = text.out();
  if (product.row_parts) {
    out.line("using Norm = LaterNorm<{}>;", parts_type(*product.row_parts));
    return fmt::format("Norm{{{}}}", parts_argument(text, *product.row_parts));
  }
  if (!product.norm) {
    out.line("using Norm = NoNorm;");
    return "Norm{}";
  }

  const FoldedNorm& norm = *product.norm;
  const auto vector = [&](std::optional<Value> value) {
    return value ? text.pointer("const f32", text.emitter().dense(*value)) : "nullptr";
  };
  std::vector<std::string> layers;
  for (const auto& [sums, units] : norm.layers) {
    const std::string first = vector(sums);
    layers.push_back(fmt::format("{{{}, {}}}", first, vector(units)));
  }
  if (norm.outputs.empty()) out.line("struct Normalized {{ static constexpr int kWidth = 1; }};");
  std::vector<std::string> members{
      norm.outputs.empty() ? "{}" : print_normalized(text, norm, results.value()),
      print_scale(text, norm), fmt::format("{{{}}}", fmt::join(layers, ", "))};
  if (norm.parts) members.push_back(parts_argument(text, *norm.parts));
  out.block(
      "struct Norm : Normalized",
      [&] {
        out.line("static constexpr int kDepth = {}, kTiles = {};",
                 text.emitter().graph()[norm.x].type.shape.back(), blocks);
        out.line("static constexpr bool kCentred = {}, kHasUnits = {}, kStores = {};",
                 norm.mean.has_value(), norm.layers[0].units.has_value(), !norm.outputs.empty());
        out.line("Scale scale;");
        out.line("Correction layers[{}];", layers.size());
        if (norm.parts) out.line("{} parts;", parts_type(*norm.parts));
      },
      ";");
  return fmt::format("Norm{{{}}}", fmt::join(members, ", "));
}

}  // namespace cupola::cuda
