// The tactic for a sort, and for the selection of some of its ranks. A config names the method that
// starts the work, and its team. Whatever that leaves goes to the likeliest method for it.

#include "cuda/tactics/sort/sort.h"

#include <algorithm>
#include <bit>

#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/sort/methods.h"
#include "cuda/tactics/tactics.h"
#include "ir/sorting.h"

namespace cupola::cuda {
namespace {

enum class Method : uint8_t { network, radix, team, parts, sieve };
NLOHMANN_JSON_SERIALIZE_ENUM(Method, {{Method::network, "network"},
                                      {Method::radix, "radix"},
                                      {Method::team, "team"},
                                      {Method::parts, "parts"},
                                      {Method::sieve, "sieve"}})

struct Choice {
  Method method;
  int threads = 0, items = 0;

  bool operator==(const Choice&) const = default;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Choice, method, threads, items)

int power_of_two_over(int64_t count, int64_t least, int64_t most) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp(count, least, most)));
}

/// Works out the ways to do a Sorting at its usual sizes.
class Chooser {
 public:
  Chooser(const Sorting& s, const Problem& problem)
      : s_(s),
        rows_(s.rows.evaluate(problem.usual)),
        length_(std::max<int64_t>(s.length.evaluate(problem.usual), 1)),
        kept_(s.kept().evaluate(problem.usual)),
        best_((s.first + s.count).range().max),
        busy_(int64_t{problem.target.multiprocessors} * 512),
        most_items_(size_of(s.dtype) == 8 ? 16 : 32),
        largest_(largest_network(s.dtype)) {}

  /// The likeliest first.
  std::vector<Choice> choices() && {
    constexpr int64_t kShortest = 32, kLongestPart = 16384;
    const bool selects = length_ > kShortest && 2 * kept_ <= length_;
    const bool team_has_room = s_.kept().range().max <= largest_ / 2;
    const int64_t part = kLongestPart * most_items_ / 32;
    if (selects && team_has_room && length_ <= part) teams();
    if (selects && best_ <= largest_ / 2 && length_ > part / 4) parts(part);
    // A block that reads its row again for each digit is fast enough only beside many others.
    if (selects && team_has_room && rows_ * 1024 >= busy_ && length_ > part) teams();
    if (selects && length_ > largest_) add({Method::sieve});
    if (selects && team_has_room && length_ <= 8 * part) teams();
    if (found_.empty() || 8 * kept_ > length_ || length_ <= 256) whole_rows();
    return std::move(found_);
  }

 private:
  void add(Choice choice) {
    if (std::ranges::find(found_, choice) == found_.end()) found_.push_back(choice);
  }

  /// How many keys a thread can take before the GPU runs short of threads.
  [[nodiscard]] int items_if_busy(int64_t least, int64_t most) const {
    return power_of_two_over(rows_ * length_ / busy_, least, most);
  }

  void whole_rows() {
    if (length_ <= largest_) {
      const int size = power_of_two_over(length_, 2, largest_);
      // The members of a team read and write side by side, so a short row needs a few of them.
      const int items = items_if_busy(2, std::clamp<int64_t>(size / 4, 2, most_items_ / 2));
      for (int each : {items, items / 2, 2 * items}) {
        each = std::clamp(each, std::max(size / 1024, 1), std::min(size, 16));
        add({Method::network, size / each, each});
      }
    }
    if (length_ > largest_ / 4) {
      const int items = items_if_busy(8, 16);
      add({Method::radix, 256, items});
      add({Method::radix, 512, 8});
      add(items == 8 ? Choice{Method::radix, 256, 4} : Choice{Method::radix, 256, 8});
      if (items == 16 && size_of(s_.dtype) < 8) add({Method::radix, 512, 16});
    }
  }

  void teams() {
    const int likeliest = items_if_busy(8, most_items_);
    for (int items : {likeliest, 2 * likeliest, likeliest / 2}) {
      const int64_t for_network = s_.kept().range().max / 8;
      const int threads = power_of_two_over(std::max(length_ / items, for_network), 32, 1024);
      const int64_t most = std::min(most_items_ * 512 / threads, 2 * most_items_);
      int64_t run = std::min<int64_t>(kAlignment / size_of(s_.dtype), 8);
      while (run > 1 && (!is_multiple(s_.length, run) || run * threads >= 2 * length_)) run /= 2;
      const int64_t needed = round_up(ceil_div(length_, threads), run).value();
      add({Method::team, threads, static_cast<int>(std::min(needed, most))});
    }
  }

  /// Each part must leave much less than it takes.
  void parts(int64_t longest) {
    const int items = items_if_busy(16, most_items_);
    const int likeliest = power_of_two_over(std::max<int64_t>(64 * best_, 8192), 1, longest);
    for (const auto& [part, each] :
         {std::pair(likeliest, items), {likeliest / 2, items}, {likeliest, 48 - items}}) {
      const int threads = part / std::min<int>(each, most_items_);
      if (4 * best_ <= part && part < length_) add({Method::parts, threads, part / threads});
    }
  }

  const Sorting& s_;
  const int64_t rows_, length_, kept_, best_, busy_, most_items_, largest_;
  std::vector<Choice> found_;
};

/// A network suits few lengths. So rows that outgrow the chosen one get larger ones, and then
/// radixes.
void sort_whole_rows(const Sorting& s, Team team, Emitter& emitter) {
  constexpr int kGrowth = 8, kItems = 8;
  const Range lengths = s.length.range();
  int64_t shortest = 1;
  while (true) {
    sort_by_network(s.if_length(shortest, team.keys()), team, emitter);
    shortest = team.keys() + 1;
    const int64_t most = std::min(lengths.max, largest_network(s.dtype));
    if (shortest > most) break;
    const int size = power_of_two_over(kGrowth * team.keys(), 1, most);
    team = {std::max(size / kItems, 1), std::min(size, kItems)};
  }
  if (shortest <= lengths.max)
    sort_by_radix(s.if_length(shortest, lengths.max), {256, 16}, emitter);
}

Choice likeliest(const Sorting& s, const Problem& problem) {
  return Chooser(s, problem).choices()[0];
}

void emit(const Sorting& s, const Choice& choice, const Problem& problem, Emitter& emitter) {
  const Team team{choice.threads, choice.items};
  std::optional<Sorting> left;
  switch (choice.method) {
    case Method::network: sort_whole_rows(s, team, emitter); break;
    case Method::radix: sort_by_radix(s, team, emitter); break;
    case Method::team: select_by_team(s, team, emitter); break;
    case Method::parts: left = select_from_parts(s, team, emitter); break;
    case Method::sieve: {
      constexpr int64_t kShortestPart = 4096, kBlocksEach = 8;
      const int64_t rows = std::max<int64_t>(s.rows.evaluate(problem.usual), 1);
      const int64_t parts = std::min(ceil_div(s.length, kShortestPart).evaluate(problem.usual),
                                     kBlocksEach * problem.target.multiprocessors / rows + 1);
      left = sieve(s, parts, emitter);
    }
  }
  if (left) emit(*left, likeliest(*left, problem), problem, emitter);
}

Sorting sorting_of(const Graph& graph, Value sort) {
  const Type& keys = graph[graph[sort].operands[0]].type;
  const Shape axes = around_axis(keys.shape, keys.rank() - 1);
  const auto [first, count] = Ranks::of(graph, graph[sort]);
  // With no ranks to give, the rows may be empty too.
  return {
      keys.dtype, graph[sort].integer("descending") != 0, axes[0] * min(count, 1), axes[1], first,
      count};
}

void emit_for_any_length(Sorting s, Value keys, const Choice& choice, const Problem& problem,
                         Emitter& emitter) {
  s.keys = emitter.dense(keys);
  int64_t shortest = 0;
  // These two keep histograms for each row in memory, which would dwarf a short one.
  constexpr Team kShortRows{64, 8};
  const bool has_histograms = choice.method == Method::radix || choice.method == Method::sieve;
  if (has_histograms && s.length.range().min <= kShortRows.keys()) {
    sort_by_network(s.if_length(0, kShortRows.keys()), kShortRows, emitter);
    shortest = kShortRows.keys() + 1;
  }
  emit(s.if_length(shortest, kLongestSelection), choice, problem, emitter);
  if (const int64_t longest = s.length.range().max; longest > kLongestSelection) {
    sort_by_radix(s.if_length(kLongestSelection + 1, longest), {256, 16}, emitter);
  }
}

std::vector<Proposal> propose(const Problem& problem) {
  const std::optional<Value> sort = problem.region.anchor(Op::sort);
  if (!sort) return {};
  const Sorting s = sorting_of(problem.region.graph, *sort);
  double estimate = 2 * kLaunchMicroseconds + (s.count == s.length ? 10 : 2) * roofline(problem);
  std::vector<Proposal> proposals;
  for (const Choice& choice : Chooser(s, problem).choices())
    proposals.push_back({choice, estimate *= 1.05});
  return proposals;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const Graph& graph = problem.region.graph;
  const Value sort = problem.region.anchors()[0];
  Sorting s = sorting_of(graph, sort);
  const Values users = users_of(graph)[sort];
  const auto values = std::ranges::find_if(users, [&](Value user) {
    return user != kResult && gathers_sorted_keys(graph, graph[user]);
  });
  if (values != users.end()) s.values = emitter.result(*values);
  if (!s.values || users.size() > 1) s.indices = emitter.result(sort);
  emit_for_any_length(s, graph[sort].operands[0], config, problem, emitter);
}

}  // namespace

Operand emit_sort(Value sort, const Problem& problem, Emitter& emitter) {
  Sorting s = sorting_of(emitter.graph(), sort);
  s.indices = emitter.result(sort);
  emit_for_any_length(s, emitter.graph()[sort].operands[0], likeliest(s, problem), problem,
                      emitter);
  return *s.indices;
}

const Tactic kSort{"sort", propose, build};

}  // namespace cupola::cuda
