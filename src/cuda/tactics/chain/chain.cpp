#include "cuda/tactics/chain/chain.h"

#include <algorithm>

#include "cuda/backend.h"
#include "cuda/jit/epilogue.h"
#include "cuda/tactics/common/before_quantizing.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

constexpr int kMostSums = 2;

/// The weights [columns, depth] of a layer that treats each row alone.
std::optional<Value> dense_weights(Emitter& emitter, Value anchor) {
  Builder& b = emitter.builder();
  const std::optional<Planar> layer = as_planar(emitter, anchor);
  const Value input = b[anchor].operands[0];
  if (!layer || !suits_any_atom(b.graph(), anchor) || layer->groups != 1 ||
      !layer->is_pointwise() || b.type(layer->image).elements() != b.type(input).elements()) {
    return std::nullopt;
  }
  return b.reshape(layer->filter, {b.shape(layer->filter)[0], b.shape(layer->filter)[3]});
}

/// The last anchor is the second layer. Those before it must all read one input.
std::optional<Chain> find_layers(Emitter& emitter, Values anchors) {
  Builder& b = emitter.builder();
  const Node& last = b[anchors.back()];
  const std::optional<Value> second = dense_weights(emitter, anchors.back());
  anchors.pop_back();
  std::optional<Value> real = last.operands[0];
  if (is_narrow(b.dtype(*real))) real = before_quantizing(b, *real);
  const auto hidden = second && real ? as_columnwise(emitter, *real, anchors) : std::nullopt;
  if (!hidden || hidden->sums.size() > kMostSums) return std::nullopt;

  const Value input = b[anchors[0]].operands[0];
  const Atom *first_atom = nullptr, *second_atom = atom_for(b.graph(), last);
  Values first;
  for (const auto& [anchor, start] : hidden->sums) {
    const std::optional<Value> weights = dense_weights(emitter, anchor);
    if (!weights || b[anchor].operands[0] != input || b.dtype(anchor) != last.type.dtype)
      return std::nullopt;
    const Atom* atom = atom_for(b.graph(), b[anchor]);
    if (atom->depth != second_atom->depth || (first_atom && first_atom != atom))
      return std::nullopt;
    first_atom = atom;
    first.push_back(b.slice(*weights, 0, start, hidden->width));
  }
  const auto size = [&](Value weights, int axis) {
    return static_cast<int>(b.shape(weights)[axis].value());
  };
  return Chain{.dtype = b.dtype(input),
               .first_atom = first_atom,
               .second_atom = second_atom,
               .depth = size(first[0], 1),
               .width = size(first[0], 0),
               .columns = size(*second, 0),
               .first = first,
               .second = *second,
               .hidden = *hidden,
               .input = input};
}

/// Splits what follows the second layer into work on its columns, as much as can be, and the rest.
/// Returns the rest.
std::optional<Subgraph> find_finish(Chain& chain, Emitter& emitter, Value anchor, Value end) {
  const Type finished{is_narrow(chain.dtype) ? DType::f32 : chain.dtype,
                      emitter.graph()[anchor].type.shape};
  for (Value value = end - 1; value >= anchor; --value) {
    if (emitter.graph()[value].type != finished) continue;
    const std::optional<Columnwise> work = as_columnwise(emitter, value, {anchor});
    if (!work) continue;
    Subgraph rest = emitter.remainder(chain.outputs, {value});
    if (std::ranges::any_of(rest.graph.nodes, is_head)) continue;
    chain.result = *work;
    chain.finished = value;
    return has_program(rest.graph) ? std::optional(std::move(rest)) : std::nullopt;
  }
  return std::nullopt;
}

/// Whether each element of the outputs reads only its own element of the result, as the chain
/// would lay that out.
bool reads_own_element(const Chain& chain, const Program& rest, const Values& leaves) {
  const Expr batch = Expr::index("batch", chain.batches), row = Expr::index("line", chain.rows);
  const Expr column = Expr::index("run", chain.columns);
  const Expr own =
      flatten(Shape{batch, row, column}, Shape{chain.batches, chain.rows, chain.columns});
  const Expr transposed =
      flatten(Shape{batch, column, row}, Shape{chain.batches, chain.columns, chain.rows});
  const Program program =
      substitute(rest, {{rest.row, chain.transposed_result ? transposed : own}});
  return std::ranges::all_of(program.code, [&](const Instruction& x) {
    return x.kind != Instruction::Kind::load || leaves[x.buffer] != chain.finished ||
           (x.guards.empty() && x.position == own);
  });
}

bool keeps_place(const Chain& chain, const Shape& strides, const Program& rest,
                 const Values& leaves, const Emitter& emitter) {
  const auto is_elementwise = [&](const Instruction& x) {
    return x.kind != Instruction::Kind::load || leaves[x.buffer] == chain.finished ||
           emitter.is_weight(leaves[x.buffer]) || x.position == rest.row;
  };
  return chain.transposed_input == chain.transposed_result && chain.depth == chain.columns &&
         rest.outputs[0] == chain.dtype &&
         is_dense(strides, emitter.graph()[chain.input].type.shape) &&
         std::ranges::all_of(rest.code, is_elementwise);
}

/// Divides the leading axes into batches and rows, so that the result is matrices with either axis
/// contiguous, and if possible the input is too. The fewer the batches, the fuller the tiles.
std::optional<Chain> lay_out(Chain chain, Emitter& emitter, const Subgraph& rest) {
  Builder& b = emitter.builder();
  const Program program = lower(rest.graph);
  const Value input = chain.input;
  const auto outer = std::span(b.shape(input)).first(b.shape(input).size() - 1);
  std::optional<Chain> first;
  for (size_t split = 0; split < std::max<size_t>(outer.size(), 1); ++split) {
    chain.batches = element_count(outer.first(split));
    chain.rows = element_count(outer.subspan(split));
    chain.transposed_result = false;
    chain.transposed_result = !reads_own_element(chain, program, rest.leaves);
    if (!reads_own_element(chain, program, rest.leaves)) continue;

    chain.input = b.reshape(input, {chain.batches, chain.rows, chain.depth});
    const std::optional<Emitter::Strided> view = emitter.view(chain.input);
    chain.transposed_input = view && view->strides[1] == 1 && view->strides[2] != 1;
    if (chain.transposed_input) chain.input = b.transpose(chain.input);
    if (view) {
      chain.keeps_place = keeps_place(chain, emitter.view(chain.input).value().strides, program,
                                      rest.leaves, emitter);
      return chain;
    }
    if (!first) first = chain;
  }
  return first;
}

std::optional<Chain> find_chain(const Region& region, Emitter& emitter) {
  const Graph& graph = region.graph;
  const Values anchors = region.anchors();
  const auto is_like_result = [&](Value output) {
    return graph[output].type.shape == graph[graph.outputs[0]].type.shape &&
           graph[output].type.elements() == graph[anchors.back()].type.elements();
  };
  if (std::ranges::count(graph.nodes, Op::reduce, &Node::op) > 0 ||
      !std::ranges::all_of(graph.outputs, is_like_result)) {
    return std::nullopt;
  }
  std::optional<Chain> chain = find_layers(emitter, anchors);
  const auto is_used = [&](Value anchor) {
    return anchor == anchors.back() ||
           std::ranges::count(chain->hidden.sums, anchor, &Columnwise::Term::value) > 0;
  };
  if (!chain || !std::ranges::all_of(anchors, is_used)) return std::nullopt;
  chain->outputs = graph.outputs;
  const std::optional<Subgraph> rest = find_finish(*chain, emitter, anchors.back(), graph.size());
  chain = rest ? lay_out(*chain, emitter, *rest) : std::nullopt;
  const bool transposes = chain && (chain->transposed_input || chain->transposed_result);
  return transposes && is_narrow(chain->dtype) ? std::nullopt : chain;
}

std::vector<Proposal> propose(const Problem& problem) {
  if (!has_atoms(problem) || problem.region.anchors().size() < 2) return {};
  Emitter scratch(backend(), problem);
  const std::optional<Chain> chain = find_chain(problem.region, scratch);
  if (!chain) return {};
  std::vector<Proposal> proposals = propose_mma_chains(*chain, problem, scratch);
  if (hardware_of(problem.target).has.wgmma) {
    std::ranges::move(propose_wgmma_chains(*chain, problem, scratch),
                      std::back_inserter(proposals));
  }
  for (Proposal& proposal : proposals) proposal.config["backwards"] = false;
  return proposals;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const auto build_form = config.contains("warpgroups") ? build_wgmma_chain : build_mma_chain;
  const Chain chain = find_chain(problem.region, emitter).value();
  build_form(chain, config, problem.target, emitter);
  if (chain.keeps_place) emitter.allow_in_place(chain.outputs[0], chain.input);
}

}  // namespace

double Chain::input_bytes(const Bindings& usual) const {
  return static_cast<double>((batches * rows * depth * size_of(dtype)).evaluate(usual));
}

Value Chain::first_in_pieces(Builder& b, int padded, int piece, Expr padded_depth) const {
  Values pieces;
  for (Value weights : first) {
    pieces.push_back(
        b.reshape(b.pad(weights, {padded, padded_depth}), {padded / piece, piece, padded_depth}));
  }
  return b.reshape(b.concat(pieces, 1), {sums() * padded, padded_depth});
}

std::vector<Constant> Chain::constants(std::vector<Constant> given,
                                       const Footprint& footprint) const {
  given.insert(given.end(), {{"kDepth", depth},
                             {"kHidden", width},
                             {"kResultColumns", columns},
                             {"kTransposedInput", transposed_input},
                             {"kTransposedResult", transposed_result},
                             {"kThreads", footprint.threads}});
  return given;
}

std::string Chain::print_epilogue(Instantiation& text, int64_t widest) const {
  return cuda::print_epilogue(text, "Epilogue",
                              {.values = outputs,
                               .batches = batches,
                               .groups = 1,
                               .rows = transposed_result ? columns : rows,
                               .columns = transposed_result ? rows : columns,
                               .sums = finished,
                               .widest_run = widest},
                              0);
}

Value for_runs_of(Builder& b, Value weights, int64_t run) {
  const Shape shape = b.shape(weights);
  const int64_t word = chunk_of(b.dtype(weights)) / 4;
  const Shape digits = run < word ? Shape{shape[0], shape[1] / (4 * word), word / run, 4, run}
                                  : Shape{shape[0], shape[1] / (4 * run), 4, run / word, word};
  const Value by_lane = b.reshape(weights, digits);
  return b.reshape(b.permute(by_lane, {0, 1, 3, 2, 4}), shape);
}

const Tactic kChain{"chain", propose, build, 2};
const Tactic kLongerChain{"chain", propose, build, 3};

}  // namespace cupola::cuda
