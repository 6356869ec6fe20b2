#include "cuda/tactics/sort/methods.h"

#include <algorithm>
#include <bit>

#include "cuda/jit/functor.h"

namespace cupola::cuda {
namespace {

constexpr int kWarp = 32, kSmallBlock = 128, kDigitBits = 8, kDigits = 1 << kDigitBits;
constexpr SharedType kCount{"u32", 4};

int bits_of(DType dtype) { return 8 * static_cast<int>(size_of(dtype)); }
int words_of(DType dtype) { return size_of(dtype) == 8 ? 2 : 1; }

Expr is_at_least(Expr size, int64_t least) { return min(max(size - least + 1, 0), 1); }

/// What holds a key's radix with its position, which is below `positions`.
SharedType entry_type(DType dtype, int64_t positions) {
  if (size_of(dtype) == 8) return {"WideEntry", 12};
  if (size_of(dtype) <= 2 && positions < 1 << 16) return {"PackedEntry<u32>", 4};
  return {"PackedEntry<u64>", 8};
}

/// One launch of a template whose Config describes a Sorting.
class Launch {
 public:
  Launch(Emitter& emitter, std::string_view header, const Sorting& s, int threads,
         std::vector<Constant> constants, const SharedLayout& shared = {})
      : text_(emitter), footprint_{threads, shared.bytes()} {
    constants.insert(constants.end(), {{"kDescending", s.is_descending}, {"kThreads", threads}});
    text_.include(header);
    text_.config(s.dtype, constants, shared);
  }

  /// Has the compiler keep to about this many registers, so that more blocks are resident.
  void limit_registers(int registers) {
    constexpr int kRegisters = 1 << 16, kFewest = 64;
    footprint_.resident =
        std::max(kRegisters / (std::max(registers, kFewest) * footprint_.threads), 1);
  }

  /// The constants that say which of its tensors a Sorting has, after some `others`.
  static std::vector<Constant> tensors_of(const Sorting& s, std::vector<Constant> others) {
    others.insert(others.end(), {{"kHasOrigins", s.origins.has_value()},
                                 {"kValues", s.values.has_value()},
                                 {"kIndices", s.indices.has_value()}});
    return others;
  }

  std::string pointer(std::string_view type, const std::optional<Operand>& operand) {
    return operand ? text_.pointer(type, *operand) : "nullptr";
  }
  std::string size(Expr size) { return text_.size(size); }
  std::string given(int value) { return fmt::format("int({})", text_.given(value)); }

  std::string sorting(const Sorting& s) {
    const std::vector<std::string> fields{pointer("const Config::Element", s.keys),
                                          pointer("const i64", s.origins),
                                          pointer("Config::Element", s.values),
                                          pointer("i64", s.indices),
                                          size(s.rows),
                                          size(s.length),
                                          size(s.first),
                                          size(s.count)};
    return fmt::format("Sorting<Config>{{{}}}", fmt::join(fields, ", "));
  }

  void call(Expr blocks, std::string_view function, const std::vector<std::string>& arguments) {
    Writer& out = text_.out();
    std::move(text_).launch(blocks, footprint_,
                            [&] { out.line("{}({});", function, fmt::join(arguments, ", ")); });
  }

 private:
  Instantiation text_;
  Footprint footprint_;
};

/// A Sorting with the results of `s`, whose keys are `length` in scratch memory for each row; and
/// `s`, changed to write those.
std::pair<Sorting, Sorting> through_scratch(Sorting s, Expr length, Emitter& emitter) {
  Sorting later = s;
  later.length = length;
  s.values = later.keys = emitter.scratch(s.rows * length * size_of(s.dtype));
  if (s.indices) s.indices = later.origins = emitter.scratch(s.rows * length * size_of(DType::i64));
  return {s, later};
}

/// The results' rows have `columns`.
void select(const Sorting& s, Team team, bool in_parts, Expr columns, Emitter& emitter) {
  constexpr int kSortedItems = 4;
  const int threads = team.threads == kWarp && !in_parts ? kSmallBlock : team.threads;
  const int teams = threads / team.threads;
  const auto capacity =
      static_cast<int>(std::bit_ceil<uint64_t>(std::max<int64_t>(s.kept().range().max, kWarp)));
  int run = kAlignment / static_cast<int>(size_of(s.dtype));
  while (team.items % run != 0 || !is_multiple(s.length, run)) run /= 2;
  const SharedType entry = entry_type(s.dtype, in_parts ? team.keys() : s.length.range().max);
  Launch launch(emitter, "sort/select.cuh", s, threads,
                Launch::tensors_of(
                    s, {Constant::type("Entry", entry.spelling),
                        {"kTeam", team.threads},
                        {"kItems", team.items},
                        {"kRun", run},
                        {"kInParts", in_parts},
                        {"kOneRank", s.count == 1},
                        {"kCapacity", capacity},
                        {"kSorters", std::clamp(capacity / kSortedItems, kWarp, team.threads)}}),
                {{{"entries", entry, teams, capacity},
                  {"counts", kCount, teams, kDigits + 4},
                  {"taken", kCount, teams}}});
  launch.limit_registers(48 + team.items * words_of(s.dtype));
  const Expr blocks = in_parts ? s.rows * ceil_div(s.length, team.keys()) : ceil_div(s.rows, teams);
  launch.call(blocks, "select_ranks", {launch.sorting(s), launch.size(columns)});
}

/// The place of a Span of all the keys.
Operand find_span(const Sorting& s, Emitter& emitter) {
  constexpr int kThreads = 1024, kLeastEach = 16, kMostBlocks = 256, kSpanBytes = 16;
  const Expr count = s.rows * s.length;
  const Expr blocks = min(ceil_div(count, kThreads * kLeastEach), kMostBlocks);
  const Operand spans = emitter.scratch(blocks * kSpanBytes);
  const auto find = [&](std::string_view type, Operand items, Expr items_count, Expr among) {
    Launch launch(emitter, "sort/radix.cuh", s, kThreads, {});
    launch.call(
        among, "find_span<Config>",
        {launch.pointer(type, items), launch.size(items_count), launch.pointer("Span", spans)});
  };
  find("const Config::Element", s.keys, count, blocks);
  if (const Expr has_many = is_at_least(blocks, 2); has_many != 0)
    find("Span", spans, blocks, has_many);
  return spans;
}

}  // namespace

Sorting Sorting::if_length(int64_t shortest, int64_t longest) const {
  Sorting some = *this;
  some.rows = rows * is_at_least(length, shortest);
  if (longest >= length.range().max) return some;
  some.rows = some.rows * (1 - is_at_least(length, longest + 1));
  some.length = min(length, longest);
  return some;
}

int64_t largest_network(DType dtype) { return size_of(dtype) == 8 ? 4096 : 8192; }

void sort_by_network(const Sorting& s, Team team, Emitter& emitter) {
  const int threads = team.threads <= kWarp ? kSmallBlock : team.threads;
  const int teams = threads / team.threads;
  const SharedType entry = entry_type(s.dtype, team.keys());
  Launch launch(emitter, "sort/bitonic.cuh", s, threads,
                Launch::tensors_of(s, {Constant::type("Entry", entry.spelling),
                                       {"kTeam", team.threads},
                                       {"kItems", team.items}}),
                {{{"entries", entry, teams, static_cast<int>(team.keys())}}});
  launch.call(ceil_div(s.rows, teams), "sort_short_rows", {launch.sorting(s)});
}

void sort_by_radix(const Sorting& s, Team block, Emitter& emitter) {
  // The blocks of a row of this few tiles sum its counts themselves, which spares a launch.
  constexpr int kFewTiles = 32, kSummedDigits = 8, kSummers = 1024;
  const SharedType position =
      s.length.range().max > kLongestSelection ? SharedType{"u64", 8} : kCount;
  const Expr tiles = ceil_div(s.length, block.keys()), elements = s.rows * s.length;
  const auto tile = static_cast<int>(block.keys());
  const SharedLayout shared{.arrays = {{"counts", kCount, block.threads / kWarp, kDigits},
                                       {"offsets", position, kDigits},
                                       {"tile_sums", kCount, kDigits / kWarp},
                                       {"row_sums", position, kDigits / kWarp}},
                            .early = {{"keys", SharedType::of(s.dtype), tile}},
                            .late = {{"positions", position, s.indices ? tile : 0}}};
  std::optional<Operand> span, unsorted;
  if (!is_float(s.dtype) && size_of(s.dtype) >= 4) span = find_span(s, emitter), unsorted = s.keys;
  const std::vector<Constant> common{Constant::type("Position", position.spelling),
                                     {"kItems", block.items},
                                     {"kTile", tile},
                                     {"kHasSpan", span.has_value()}};

  Operand keys = s.keys;
  std::optional<Operand> carried;
  for (int shift = 0; shift < bits_of(s.dtype); shift += kDigitBits) {
    const Operand counts = emitter.scratch(s.rows * (tiles + 1) * kDigits * position.bytes);
    const auto pass = [&](Launch& launch) {
      const std::vector<std::string> fields{
          launch.pointer("Config::Position", counts), launch.size(s.length), launch.given(shift),
          launch.pointer("const Span", span), launch.pointer("const Config::Element", unsorted)};
      return fmt::format("RadixPass<Config>{{{}}}", fmt::join(fields, ", "));
    };
    Launch count(emitter, "sort/radix.cuh", s, block.threads, common);
    count.call(s.rows * tiles, "count_digits",
               {count.pointer("const Config::Element", keys), pass(count)});

    if (const Expr has_many = is_at_least(tiles, kFewTiles + 1); has_many != 0) {
      Launch sum(emitter, "sort/radix.cuh", s, kSummers, common);
      sum.call(s.rows * has_many * (kDigits / kSummedDigits),
               fmt::format("sum_counts<{}>", kSummedDigits), {pass(sum)});
    }

    const bool is_last = shift + kDigitBits == bits_of(s.dtype);
    Sorting own = s;
    own.keys = keys;
    std::optional<Operand> moved;
    if (!is_last) {
      own.first = 0, own.count = s.length;
      own.values = keys = emitter.scratch(elements * size_of(s.dtype));
      own.origins = own.indices = std::nullopt;
      if (s.indices) moved = emitter.scratch(elements * position.bytes);
    }
    std::vector<Constant> constants = Launch::tensors_of(own, common);
    constants.insert(constants.end(), {{"kFewTiles", kFewTiles},
                                       {"kCarried", carried.has_value()},
                                       {"kMoved", moved.has_value()}});
    Launch move(emitter, "sort/radix.cuh", s, block.threads, constants, shared);
    move.limit_registers(32 + block.items * (words_of(s.dtype) + (s.indices ? 4 : 2)));
    move.call(s.rows * tiles, "move_keys",
              {move.sorting(own), pass(move), move.pointer("const Config::Position", carried),
               move.pointer("Config::Position", moved)});
    carried = moved;
  }
}

void select_by_team(const Sorting& s, Team team, Emitter& emitter) {
  select(s, team, false, s.count, emitter);
}

Sorting select_from_parts(const Sorting& s, Team block, Emitter& emitter) {
  const Expr best = s.first + s.count;
  const Expr left = s.length / block.keys() * best + min(s.length % block.keys(), best);
  auto [own, later] = through_scratch(s, left, emitter);
  own.first = 0, own.count = best;
  select(own, block, true, left, emitter);
  return later;
}

std::optional<Sorting> sieve(const Sorting& s, int64_t parts, Emitter& emitter) {
  constexpr Team kBlock{256, 16};
  constexpr int kFoundBytes = 16, kTallyBytes = 8;
  const int digit_bits = bits_of(s.dtype) <= 16 ? 8 : 11;
  const int passes = (bits_of(s.dtype) + digit_bits - 1) / digit_bits;
  const Operand counts = emitter.scratch(s.rows * passes * (kCount.bytes << digit_bits));
  const Operand found = emitter.scratch(s.rows * passes * kFoundBytes);
  const Operand tallies = emitter.scratch(s.rows * parts * kTallyBytes);
  const auto launch = [&](const Sorting& own, std::string_view step, Expr blocks,
                          std::optional<int> pass = {}) {
    Launch text(emitter, "sort/sieve.cuh", own, kBlock.threads,
                Launch::tensors_of(own, {{"kItems", kBlock.items},
                                         {"kDigitBits", digit_bits},
                                         {"kPasses", passes},
                                         {"kOneRank", s.count == 1}}));
    const std::vector<std::string> fields{
        text.sorting(own),
        text.pointer("u32", counts),
        text.pointer("Found", found),
        text.pointer("Tally", tallies),
        text.size(parts),
        text.size(round_up(ceil_div(s.length, parts), kBlock.keys()))};
    text.call(blocks, fmt::format("Sieve<Config>{{{}}}.{}", fmt::join(fields, ", "), step),
              {pass ? text.given(*pass) : ""});
  };

  Sorting reading = s;
  reading.origins = reading.values = reading.indices = std::nullopt;
  launch(reading, "clear", s.rows * passes);
  for (int pass = 0; pass < passes; ++pass) launch(reading, "count", s.rows * parts, pass);
  launch(reading, "tally", s.rows * parts);
  if (s.count == 1) return launch(s, "collect", s.rows * parts), std::nullopt;
  const auto [own, later] = through_scratch(s, s.kept(), emitter);
  launch(own, "collect", s.rows * parts);
  return later;
}

}  // namespace cupola::cuda
