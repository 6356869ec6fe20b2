// Two walks over the graph. Going forward, each anchor or reduction starts a group and takes in
// the scalar work that follows it. Going backward, what is left joins its only reader, or else
// becomes a pointwise group.

#include "fuse/group.h"

#include <algorithm>
#include <set>

#include "ir/analysis.h"
#include "ir/sorting.h"
#include "ir/tangle.h"

namespace cupola {
namespace {

constexpr int kNone = -1;
/// These bound a kernel's code, and so its compile time and its registers.
constexpr size_t kMostMembers = 192, kMostRecomputations = 4;

struct Group {
  Value head;  ///< Its anchor or first reduction, or the result of a pointwise group.
  Values members;
};

/// One way in which a group reads a value. Reads with one path share a computation.
struct Read {
  int group;
  Values path = {};  ///< The nodes on the way that change coordinates.

  auto operator<=>(const Read&) const = default;
};

/// For each value, whether all that follows from it is quantised, or searched for NaN, before it
/// meets the result of a later anchor or reduction, or anything but scalar work.
std::vector<bool> ending_narrow(const Graph& graph, const std::vector<Values>& users) {
  Values last_head(graph.size(), kNone);
  for (Value value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    for (Value operand : node.operands)
      last_head[value] = std::max(last_head[value], last_head[operand]);
    if (is_head(node)) last_head[value] = value;
  }
  std::vector<bool> ends(graph.size());
  for (Value value = graph.size() - 1; value >= 0; --value) {
    const Node& node = graph[value];
    const bool seeks_nans = node.op == Op::ne && node.operands[0] == node.operands[1];
    ends[value] =
        node.op == Op::quantize || seeks_nans || std::ranges::all_of(users[value], [&](Value user) {
          return user != kResult && category(graph[user].op) == Category::scalar &&
                 last_head[user] == last_head[value] && ends[user];
        });
  }
  return ends;
}

class Grouping {
 public:
  Grouping(const Graph& graph, const Values& stored)
      : graph_(graph),
        users_(users_of(graph)),
        constants_(constants_of(graph)),
        ends_narrow_(ending_narrow(graph, users_)),
        stored_(stored.begin(), stored.end()),
        group_of_(graph.size(), kNone),
        latest_(graph.size(), kNone),
        reads_(graph.size()) {}

  std::vector<Values> run() && {
    for (Value value = 0; value < graph_.size(); ++value) follow_heads(value);
    for (Value value = graph_.size() - 1; value >= 0; --value) join_readers(value);
    return in_order();
  }

 private:
  [[nodiscard]] const Node& head(int group) const { return graph_[groups_[group].head]; }
  [[nodiscard]] bool is_anchored(int group) const {
    return category(head(group).op) == Category::anchor;
  }
  [[nodiscard]] bool has_room(int group) const {
    return groups_[group].members.size() < kMostMembers;
  }
  /// The shape that a group of reductions reduces.
  [[nodiscard]] const Shape& swept_shape(int group) const {
    return graph_[head(group).operands[0]].type.shape;
  }

  void join(Value value, int group) {
    group_of_[value] = group;
    groups_[group].members.push_back(value);
  }

  void start_group(Value value) {
    groups_.push_back({value, {}});
    join(value, static_cast<int>(groups_.size()) - 1);
  }

  void follow_heads(Value value) {
    const Node& node = graph_[value];
    int latest = kNone;
    for (Value operand : node.operands) latest = std::max(latest, latest_[operand]);
    if (latest != kNone && can_follow(value, latest)) {
      join(value, latest);
    } else if (sweeps_like_last_group(node)) {
      join(value, static_cast<int>(groups_.size()) - 1);
    } else if (is_head(node)) {
      start_group(value);
    }
    latest_[value] = std::max(latest, group_of_[value]);
  }

  /// As the greatest of a row does after its least.
  [[nodiscard]] bool sweeps_like_last_group(const Node& node) const {
    const int last = static_cast<int>(groups_.size()) - 1;
    return node.op == Op::reduce && last >= 0 && has_room(last) && head(last).op == Op::reduce &&
           head(last).operands == node.operands && head(last).sizes("axes") == node.sizes("axes");
  }

  /// Whether `value` can be computed in `group`, the latest that it depends on.
  [[nodiscard]] bool can_follow(Value value, int group) const {
    const Node& node = graph_[value];
    if (head(group).op == Op::launch) return node.op == Op::written;
    if (!has_room(group) || is_repeated(graph_, node) || head(group).op == Op::scatter) {
      return false;
    }
    if (gathers_sorted_keys(graph_, node)) return group_of_[node.operands.back()] == group;
    if (node.op == Op::reduce) {
      if (is_anchored(group) || node.sizes("axes") != head(group).sizes("axes") ||
          graph_[node.operands[0]].type.shape != swept_shape(group)) {
        return false;
      }
    } else if (category(node.op) != Category::scalar || is_better_before_reduction(value, group)) {
      return false;
    }
    return std::ranges::all_of(node.operands, [&](Value operand) {
      return latest_[operand] < group || is_at_hand(operand, group);
    });
  }

  /// Whether a group has the right element of `value` in a register.
  [[nodiscard]] bool is_at_hand(Value value, int group) const {
    const Node& node = graph_[value];
    if (!is_repeated(graph_, node)) return group_of_[value] == group;
    if (is_anchored(group)) {
      return node.op == Op::cast && group_of_[node.operands[0]] == group &&
             (ends_narrow_[value] || widens_briefly(value));
    }
    const bool keeps_place =
        node.op == Op::cast || (node.op == Op::broadcast && node.type.shape == swept_shape(group));
    return keeps_place && is_at_hand(node.operands[0], group);
  }

  /// Whether the cast `value` only meets constants before it is cast back, as in a 16-bit
  /// batch norm. Other wide work stays out of an anchor's group, which might have to store it wide.
  [[nodiscard]] bool widens_briefly(Value value) const {
    const DType narrow = graph_[graph_[value].operands[0]].type.dtype;
    while (users_[value].size() == 1 && users_[value][0] != kResult) {
      const Node& user = graph_[users_[value][0]];
      const auto is_known = [&](Value operand) {
        return operand == value || constants_[look_through_views(graph_, operand)];
      };
      if (category(user.op) != Category::scalar || !std::ranges::all_of(user.operands, is_known))
        break;
      if (user.type.dtype == narrow) return true;
      value = users_[value][0];
    }
    return false;
  }

  /// The x * x of a norm: x is stored anyway, so storing its square too would only add traffic.
  [[nodiscard]] bool is_better_before_reduction(Value value, int group) const {
    const auto is_reduction = [&](Value user) {
      return user != kResult && graph_[user].op == Op::reduce;
    };
    const auto has_other_users = [&](Value operand) {
      return group_of_[operand] != group ||
             std::ranges::any_of(users_[operand], [&](Value user) { return user != value; });
    };
    return is_anchored(group) && std::ranges::all_of(users_[value], is_reduction) &&
           std::ranges::all_of(graph_[value].operands, has_other_users);
  }

  void join_readers(Value value) {
    const Node& node = graph_[value];
    if (category(node.op) == Category::leaf) return;
    std::set<Read>& reads = reads_[value];
    if (group_of_[value] != kNone) {
      reads = {{group_of_[value]}};
    } else if (!is_repeated(graph_, node) && can_precede(value)) {
      join(value, reads.begin()->group);
    } else if (!is_repeated(graph_, node)) {
      start_group(value);
      reads = {{group_of_[value]}};
    }
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const bool keeps_coordinates = category(node.op) == Category::scalar ||
                                     node.op == Op::reduce || (node.op == Op::gather && i > 0);
      for (Read read : reads) {
        if (!keeps_coordinates) read.path.push_back(value);
        reads_[node.operands[i]].insert(std::move(read));
      }
    }
  }

  /// Whether `value` can be computed where it is read, and never stored.
  [[nodiscard]] bool can_precede(Value value) const {
    const std::set<Read>& reads = reads_[value];
    const Values& operands = graph_[value].operands;
    if (stored_.contains(value) || reads.empty() || operands.size() >= kMostParts) return false;
    if (graph_[value].op == Op::copy) return false;  // It is there to be stored.
    const int group = reads.begin()->group;
    if (reads.rbegin()->group != group || !has_room(group) || is_tangled(value)) return false;
    if (is_better_quantized_once(graph_[value], head(group))) return false;
    if (head(group).op == Op::launch) return false;  // It reads only what is in memory.
    if (makes_few_queries(value, head(group))) return false;
    if (head(group).op == Op::scatter) {
      // To work in place, it must not read what it is writing.
      const Value base = base_of(graph_, head(group));
      const auto is_base = [&](Value operand) { return source_of(graph_, operand) == base; };
      if (value == base || std::ranges::any_of(operands, is_base)) return false;
    }
    // The tactics of these anchors compute every operand as they read it.
    if (!is_anchored(group) || head(group).op == Op::scatter || head(group).op == Op::resample) {
      return reads.size() <= kMostRecomputations;
    }
    // A tactic may have to store an anchor's operand, which must then be no larger than this.
    const auto expands = [&](Value view) { return graph_[view].op == Op::broadcast; };
    return reads.size() == 1 && std::ranges::none_of(reads.begin()->path, expands);
  }

  /// Each tile of a product would quantise its rows again, and could not have TMA bring them. That
  /// is worth a kernel of its own but for a small image, or a first layer's few channels.
  [[nodiscard]] bool is_better_quantized_once(const Node& node, const Node& reader) const {
    constexpr int64_t kManyElements = 1 << 22, kManyChannels = 64;
    if (node.op != Op::quantize) return false;
    return reader.op == Op::matmul ||
           (reader.op == Op::convolution && is_less(kManyElements, node.type.elements()) &&
            is_less(kManyChannels, graph_[reader.operands[1]].type.shape.back()));
  }

  /// Whether `value` is a sum that gives an attention its few queries, as a rotary embedding is. It
  /// has to be stored anyway, and as a region of its own it may share the kernel before it.
  [[nodiscard]] bool makes_few_queries(Value value, const Node& reader) const {
    constexpr int64_t kFewQueries = 16;
    if (reader.op != Op::attention || reader.type.shape[1].range().max > kFewQueries) return false;
    return value == source_of(graph_, reader.operands[0]) && graph_[value].op == Op::add;
  }

  /// Whether its readers would reach the operands of `value` through too many reshapes.
  [[nodiscard]] bool is_tangled(Value value) const {
    int64_t under = 1;
    for (Value operand : graph_[value].operands)
      under = std::max(under, tangle_under(graph_, operand));
    return std::ranges::any_of(reads_[value], [&](const Read& read) {
      int64_t tangle = under;
      for (Value view : read.path) tangle *= tangle_of(graph_, graph_[view]);
      return tangle > std::max(under, kMostTangle);
    });
  }

  /// Follows the order of the heads, but for what a group reads, which goes before it.
  [[nodiscard]] std::vector<Values> in_order() const {
    std::vector<Values> ordered;
    std::vector<bool> done(groups_.size());
    const auto visit = [&](auto& self, int group) -> void {
      if (group == kNone || done[group]) return;
      done[group] = true;
      Values members = groups_[group].members;
      std::ranges::sort(members);
      for (Value member : members) {
        for (Value operand : graph_[member].operands) {
          self(self, group_of_[source_of(graph_, operand)]);
        }
      }
      ordered.push_back(std::move(members));
    };
    for (Value value = 0; value < graph_.size(); ++value) {
      const int group = group_of_[value];
      if (group != kNone && groups_[group].head == value) visit(visit, group);
    }
    return ordered;
  }

  const Graph& graph_;
  const std::vector<Values> users_;
  const std::vector<bool> constants_, ends_narrow_;
  const std::set<Value> stored_;
  std::vector<Group> groups_;
  std::vector<int> group_of_;
  std::vector<int> latest_;  ///< The last group, of those with a head, that a value depends on.
  std::vector<std::set<Read>> reads_;
};

}  // namespace

bool is_repeated(const Graph& graph, const Node& node) {
  if (node.op == Op::cast) {
    return size_of(node.type.dtype) > size_of(graph[node.operands[0]].type.dtype);
  }
  return category(node.op) == Category::view || node.op == Op::nibbles ||
         (category(node.op) == Category::leaf && node.op != Op::input && node.op != Op::weight);
}

Value source_of(const Graph& graph, Value value) {
  return look_through(graph, value, [&](const Node& node) {
    return !node.operands.empty() && is_repeated(graph, node);
  });
}

Value base_of(const Graph& graph, const Node& update) {
  const Value first = update.operands[0];
  return look_through_reshapes(
      graph, update.op == Op::written ? graph[first].operands[update.integer("index")] : first);
}

std::optional<Value> counter_under(const Graph& graph, Value value) {
  const Node& node = graph[value];
  if (node.op != Op::add || node.type.dtype != DType::i64 || node.type.elements() != 1 ||
      graph[node.operands[0]].op != Op::input || graph[node.operands[1]].op != Op::literal) {
    return std::nullopt;
  }
  return node.operands[0];
}

std::vector<Values> group(const Graph& graph, const Values& stored) {
  return Grouping(graph, stored).run();
}

}  // namespace cupola
