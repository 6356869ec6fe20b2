#include "cuda/jit/epilogue.h"

#include <algorithm>

#include "cuda/jit/rounding.h"

namespace cupola::cuda {
namespace {

using Kind = Instruction::Kind;

constexpr std::string_view kSums = "sums[lane]", kPartners = "sums[kWidth + lane]";

Part lower_results(const Emitter& emitter, const Results& results, int64_t widest) {
  Values given = results.earlier;
  if (results.sums) given.push_back(*results.sums);
  if (results.partner) given.push_back(*results.partner);
  for (const auto& moment : results.moments) {
    if (moment) given.push_back(*moment);
  }
  const Expr batch = Expr::index("batch", results.batches * results.groups);
  const Expr own = Expr::index("row", results.rows);
  const Expr row =
      results.row_of ? results.row_of(batch, own) : batch / results.groups * results.rows + own;
  const Expr column = Expr::index("run", results.columns);
  const Expr position = (row * results.groups + batch % results.groups) * results.columns + column;
  Part part = lower_part(emitter, results.values, given, position, column);
  while (!is_multiple(results.columns, widest)) widest /= 2;
  part.program = with_lanes(part.program, &Program::row, widest);
  return part;
}

bool lies_alike(DType a, DType b) { return a == b || (is_int8(a) && is_int8(b)); }

/// Whether an instruction is a product of floats that is only added, as a scale is to its bias.
bool is_only_added(const Program& program, int instruction) {
  const Instruction& x = program.code[instruction];
  const std::vector<int> readers = readers_of(program, instruction);
  return x.kind == Kind::apply && x.op == Op::mul && is_float(x.dtype) && readers.size() == 1 &&
         readers[0] != kStored && program.code[readers[0]].op == Op::add;
}

}  // namespace

Epilogue::Epilogue(Part part)
    : part_(std::move(part)), phases_(part_.program.code.size(), after_sums) {}

Epilogue Epilogue::storing(const Emitter& emitter, const Results& results, int64_t widest) {
  Epilogue epilogue(lower_results(emitter, results, widest));
  const auto& [subgraph, program] = epilogue.part_;
  epilogue.stored_ = results.values;
  epilogue.shows_first_ = results.shows_first;
  std::vector own(program.code.size(), before_wait);
  for (int i = 0; i < std::ssize(program.code); ++i) {
    const Instruction& x = program.code[i];
    if (x.kind == Kind::reduce) epilogue.supplied_[i] = kSums;
    if (x.kind == Kind::bind) own[i] = before_sums;
    if (x.kind == Kind::load) {
      const Value leaf = subgraph.leaves[x.buffer];
      const auto* moment = std::ranges::find(results.moments, leaf);
      if (leaf == results.sums) {
        epilogue.supplied_[i] = kSums;
      } else if (leaf == results.partner) {
        epilogue.supplied_[i] = kPartners;
      } else if (moment != results.moments.end()) {
        epilogue.supplied_[i] = fmt::format("given[{}]", moment - results.moments.begin());
      } else if (!emitter.is_weight(leaf)) {
        own[i] = before_sums;
      }
    }
    if (epilogue.supplied_.contains(i)) own[i] = after_sums;
  }
  Writer unused;
  const Printer printer(program, unused);
  for (int i : epilogue.code()) {
    const bool is_bytes = is_narrow(program.code[i].dtype) && printer.loads_run(i);
    if (!is_bytes || own[i] != before_sums || program.can_fault()) continue;
    epilogue.keep_packed(i, before_sums);
    own[i] = after_sums;
  }
  for (int i : epilogue.code()) {
    epilogue.phases_[i] = own[std::ranges::max(closure(program, {i}, [](int) { return false; }), {},
                                               [&](int needed) { return own[needed]; })];
  }
  return epilogue;
}

Epilogue Epilogue::activation(const Emitter& emitter, const Results& results) {
  Epilogue epilogue = storing(emitter, results, 2);
  epilogue.stored_.clear();
  epilogue.keeps_first_ = true;
  epilogue.absorb_bias();
  return epilogue;
}

std::optional<Epilogue> Epilogue::staged(const Emitter& emitter, const Values& outputs,
                                         Value anchor, int panel_columns,
                                         std::optional<Value> partner) {
  const Type& type = emitter.graph()[outputs[0]].type;
  const Expr columns = type.shape.back();
  const bool fits_panels = size_of(compute_type(type.dtype)) == 4 || is_narrow(type.dtype);
  if (!fits_panels || !is_multiple(columns, chunk_of(type.dtype))) return std::nullopt;
  const Expr rows = type.elements() / columns;
  Results results{outputs, 1, 1, rows, columns, {}, anchor};
  results.partner = partner;
  Epilogue epilogue(lower_results(emitter, results, panel_columns / 8));
  const auto& [subgraph, program] = epilogue.part_;
  if (program.can_fault()) return std::nullopt;  // Spare rows run it too.
  epilogue.stored_ = outputs;
  epilogue.keeps_first_ = true;

  const Dependence by_row(program, Expr::index("row", rows));
  Writer unused;
  const Printer printer(program, unused);
  bool has_sums = false;
  for (int i = 0; i < std::ssize(program.code); ++i) {
    const Instruction& x = program.code[i];
    if (x.kind != Kind::load) continue;
    const bool is_in_step = x.position == program.stores[0].position && x.guards.empty();
    if (subgraph.leaves[x.buffer] == anchor) {
      if (std::exchange(has_sums, true) || !is_in_step || !by_row(i)) return std::nullopt;
      epilogue.supplied_[i] = kSums;
    } else if (subgraph.leaves[x.buffer] == partner) {
      if (!is_in_step) return std::nullopt;
      epilogue.supplied_[i] = kPartners;
    } else if (is_in_step && lies_alike(x.dtype, type.dtype) && !epilogue.residual_) {
      epilogue.residual_ = subgraph.leaves[x.buffer];
      epilogue.supply_run(i, "given");
    } else if (printer.loads_run(i) && !by_row(i)) {
      epilogue.keep_packed(i, before_wait);
    }
  }
  return has_sums ? std::optional(std::move(epilogue)) : std::nullopt;
}

Epilogue Epilogue::of_element(const Graph& graph, const std::vector<std::string>& inputs) {
  Epilogue epilogue({{graph, {}}, with_lanes(lower(graph), &Program::row, 1)});
  epilogue.keeps_first_ = true;
  const Program& program = epilogue.part_.program;
  for (int i = 0; i < std::ssize(program.code); ++i) {
    if (program.code[i].kind == Kind::load) epilogue.supplied_[i] = inputs[program.code[i].buffer];
  }
  return epilogue;
}

void Epilogue::keep_packed(int load, Phase phase) {
  packed_.push_back(load);
  phases_[load] = phase;
  supply_run(load, fmt::format("reinterpret_cast<const {}*>(&packed{})",
                               part_.program.code[load].dtype, load));
}

void Epilogue::supply_run(int load, std::string_view run) {
  const Program& program = part_.program;
  const DType dtype = program.code[load].dtype;
  supplied_[load] = fmt::format("widen({}[lane])", run);
  if (!is_int8(dtype) || !is_multiple(extent(program.lane), 4)) return;
  for (int reader : readers_of(program, load)) {
    if (reader != kStored && program.code[reader].op == Op::cast &&
        compute_type(program.code[reader].dtype) == DType::f32 &&
        !is_fp8(program.code[reader].dtype)) {
      supplied_[reader] = fmt::format("byte_as_float<{}>({}, lane)", dtype, run);
    }
  }
}

int Epilogue::kept() const {
  const int result = part_.program.stores[0].value;
  return stored_.empty() ? result : before_rounding(part_.program, result);
}

bool Epilogue::is_light(const Printer& printer) const {
  const Program& program = part_.program;
  const auto is_heavy = [&](int i) {
    const Instruction& x = program.code[i];
    if (phases_[i] != before_wait) return phases_[i] == before_sums && printer.varies_by_lane(i);
    const auto has_row = [](Expr expr) {
      return std::ranges::any_of(expr.variables(), [](Expr v) { return v.name() == "row"; });
    };
    return has_row(x.position) || std::ranges::any_of(x.guards, has_row);
  };
  return std::ranges::none_of(code(), is_heavy);
}

std::vector<int> Epilogue::code() const {
  std::vector<int> roots;
  for (const Store& store : part_.program.stores) roots.push_back(store.value);
  if (bias_) roots.push_back(*bias_);
  return closure(part_.program, roots, [&](int i) { return supplied_.contains(i); });
}

/// If all that reads the sums is the addition of a bias, has them start as that.
void Epilogue::absorb_bias() {
  const int sums = supplied_.begin()->first;
  std::vector<int> readers = code();
  std::erase_if(readers, [&](int i) {
    return std::ranges::count(part_.program.code[i].operands, sums) == 0;
  });
  if (readers.size() != 1) return;
  const Instruction& add = part_.program.code[readers[0]];
  const int bias = add.operands.front() == sums ? add.operands.back() : add.operands.front();
  if (add.op != Op::add || !is_float(add.dtype) || phases_[bias] != before_wait) return;
  bias_ = bias;
  supplied_ = {{readers[0], std::string(kSums)}};
}

int Epilogue::instructions() const {
  constexpr int kAccess = 8;  // For one that TMA does not make.
  const auto is_load = [&](int i) {
    return part_.program.code[i].kind == Kind::load && part_.program.code[i].position != 0;
  };
  const auto accesses = std::ranges::count_if(code(), is_load) + std::ssize(part_.program.stores) -
                        (keeps_first_ ? 1 : 0);
  return instructions_in(part_.subgraph.graph) + kAccess * static_cast<int>(accesses);
}

int Epilogue::packed_bytes() const {
  int64_t bytes = 0;
  for (int i : packed_) bytes += size_of(part_.program.code[i].dtype);
  return static_cast<int>(bytes);
}

void Epilogue::print_finish(Printer& printer, Writer& out) const {
  for (const auto& entry : supplied_) {
    printer.declare(entry.first);
    printer.for_lanes(true,
                      [&] { out.line("{} = {};", printer.value(entry.first), entry.second); });
  }
  for (int i : code()) {
    if (phases_[i] != after_sums) continue;
    printer.declare(i);
    if (!is_only_added(part_.program, i)) {
      printer.assign(i);
      continue;
    }
    // Unlike op::mul, this becomes part of a multiply-add.
    const std::vector<int>& factors = part_.program.code[i].operands;
    printer.for_lanes(printer.varies_by_lane(i), [&] {
      out.line("{} = {} * {};", printer.value(i), printer.value(factors[0]),
               printer.value(factors[1]));
    });
  }
  if (keeps_first_ || shows_first_) {
    printer.for_lanes(true, [&] { out.line("kept[lane] = {};", printer.value(kept())); });
  }
  for (int i = keeps_first_ ? 1 : 0; i < std::ssize(stored_); ++i)
    out.block("if (is_inside)", [&] { printer.store(i); });
}

std::string Epilogue::print(Instantiation& text, std::string_view name,
                            const std::vector<Constant>& constants) const {
  constexpr std::string_view kAt = "Index batch, Index row, Index run";
  const Program& program = part_.program;
  const Expr width = extent(program.lane);
  const std::vector<int> own = code();
  std::vector<int> needed = own;
  needed.insert(needed.end(), packed_.begin(), packed_.end());
  Writer& out = text.out();
  return text.functor(name, program, needed, part_.subgraph, stored_, [&](Printer& printer) {
    const auto assign = [&](Phase phase) {
      for (int i : own) {
        if (phases_[i] == phase) printer.assign(i);
      }
      for (int i : packed_) {
        if (phases_[i] != phase) continue;
        out.block("", [&] {
          out.line("packed{0} = *reinterpret_cast<const decltype(packed{0})*>(or_zeros({1}));", i,
                   printer.locate_run(i));
        });
      }
    };
    out.line("static constexpr int kWidth = {};", width);
    if (std::ranges::any_of(supplied_, [](const auto& each) { return each.second == kPartners; }))
      out.line("static constexpr bool kHasPartner = true;");
    const int first = program.stores[0].value;
    out.line("static constexpr bool kIsLight = {}, kKeepsUnquantized = {};", is_light(printer),
             kept() != first && program.code[first].op == Op::quantize);
    for (const Constant& constant : constants) out.line("{};", constant.text);
    for (int i : packed_) {
      // A run of bytes would take a register for each.
      const bool in_words = size_of(program.code[i].dtype) == 1 && is_multiple(width, 4);
      out.line("Run<{}, {}> packed{};", in_words ? DType::i32 : program.code[i].dtype,
               in_words ? width / 4 : width, i);
    }
    for (int i : own) {
      if (phases_[i] != after_sums) printer.declare(i);
    }
    out.block(fmt::format("CUPOLA_DEVICE void prefetch({})", kAt), [&] { assign(before_wait); });
    out.block(fmt::format("CUPOLA_DEVICE void load({})", kAt), [&] { assign(before_sums); });
    out.line("CUPOLA_DEVICE f32 start(int lane) const {{ return {}; }}",
             bias_ ? printer.value(*bias_) : "0");
    out.line("template <class Sum, class Given = const f32*, class Kept = f32*>");
    out.block(fmt::format("CUPOLA_DEVICE void finish({}, const Sum* sums, Given given = nullptr, "
                          "Kept kept = nullptr, bool is_inside = true) const",
                          kAt),
              [&] { print_finish(printer, out); });
  });
}

std::string print_epilogue(Instantiation& text, std::string_view name, const Results& results,
                           int parts) {
  // A lane holds four adjacent columns, but can read a chunk of them from shared memory.
  const DType dtype = text.emitter().graph()[results.values[0]].type.dtype;
  const int64_t widest =
      std::min<int64_t>(results.widest_run, parts == 1 || size_of(dtype) > 2 ? 4 : 8);
  return Epilogue::storing(text.emitter(), results, widest).print(text, name);
}

std::string print_activation(Instantiation& text, std::string_view name, const Results& results) {
  return Epilogue::activation(text.emitter(), results).print(text, name);
}

bool is_channel_constant(const Emitter& emitter, Value value) {
  const Graph& graph = emitter.graph();
  if (graph[value].op == Op::literal || graph[value].op == Op::size) return true;
  const Value source = look_through_views(graph, value);
  const auto view = strided_view(graph, value, [&](Value v) { return v == source; });
  return view && (graph[source].op == Op::literal || emitter.is_weight(source)) &&
         std::all_of(view->strides.begin(), view->strides.end() - 1,
                     [](Expr stride) { return stride == 0; });
}

int instructions_in(const Graph& graph) {
  int ops = 0;
  for (const Node& node : graph.nodes) {
    ops += node.op == Op::gelu || node.op == Op::tanh || node.op == Op::erf ? 14
           : node.op == Op::sigmoid || node.op == Op::div                   ? 5
           : category(node.op) == Category::leaf                            ? 0
                                                                            : 1;
  }
  return ops;
}

std::optional<int> activation_ops(const Emitter& emitter, Value value, Value anchor) {
  const auto [graph, leaves] = extract(emitter.graph(), {value}, [&](Value v) {
    return category(emitter.graph()[v].op) != Category::scalar;
  });
  const auto is_at_hand = [&](Value v) { return v == anchor || is_channel_constant(emitter, v); };
  const bool applies = std::ranges::count(leaves, anchor) == 1 &&
                       std::ranges::all_of(leaves, is_at_hand) &&
                       emitter.graph()[value].type.shape == emitter.graph()[anchor].type.shape;
  return applies ? std::optional(std::max(instructions_in(graph) - 1, 0))
                 : std::nullopt;  // A bias is free.
}

bool ends_in(const Emitter& emitter, const Values& outputs, Value anchor) {
  const Graph& graph = emitter.graph();
  const auto [work, leaves] = emitter.remainder(outputs, {anchor});
  // A transposition may keep the shape, and yet take each sum to another thread's result.
  std::vector<bool> follows(work.size());
  for (Value value = 0; value < work.size(); ++value) {
    const Node& node = work[value];
    const bool reads_sums = std::ranges::any_of(node.operands, [&](Value v) { return follows[v]; });
    if (reads_sums && category(node.op) != Category::scalar && node.op != Op::reshape) return false;
    follows[value] =
        reads_sums || (node.op == Op::input && leaves[node.integer("index")] == anchor);
  }
  return std::ranges::none_of(work.nodes, is_head) &&
         std::ranges::all_of(outputs, [&](Value output) {
           return graph[output].type.shape == graph[anchor].type.shape;
         });
}

}  // namespace cupola::cuda
