#include "cuda/jit/atom.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

namespace cupola::cuda {
namespace {

using enum DType;

constexpr auto kAtoms = std::to_array<Atom>({
    {f16, f16, f32, 16, "f16.f16", &Rates::f16, false, true, 16},
    {bf16, bf16, f32, 16, "bf16.bf16", &Rates::f16, false, true},
    {f32, f32, f32, 8, "tf32.tf32", &Rates::tf32, true, false},
    {i8, i8, i32, 32, "s8.s8", &Rates::i8, false, false, 8},
    {u8, i8, i32, 32, "u8.s8", &Rates::i8, false, false, 8},
    {i8, u8, i32, 32, "s8.u8", &Rates::i8, false, false, 8},
    {u8, u8, i32, 32, "u8.u8", &Rates::i8, false, false, 8},
    {e4m3, e4m3, f32, 32, "e4m3.e4m3", &Rates::i8, false, false, 0, true},
    {e4m3, e5m2, f32, 32, "e4m3.e5m2", &Rates::i8, false, false, 0, true},
    {e5m2, e4m3, f32, 32, "e5m2.e4m3", &Rates::i8, false, false, 0, true},
    {e5m2, e5m2, f32, 32, "e5m2.e5m2", &Rates::i8, false, false, 0, true},
});

/// The operands of an asm statement, from number `first` on, as a vector.
std::string numbered(int first, int count) {
  std::vector<std::string> names;
  for (int i = first; i < first + count; ++i) names.push_back(fmt::format("%{}", i));
  return fmt::format("{{{}}}", fmt::join(names, ", "));
}

/// The constraints for `count` of a lane's sums of the accumulators at `c`.
std::string sums_of(const Atom& atom, int count, char access, int first = 0) {
  std::vector<std::string> sums;
  for (int i = first; i < first + count; ++i) {
    sums.push_back(fmt::format("\"{}{}\"(c[{}].at[{}][{}])", access,
                               is_float(atom.sums) ? 'f' : 'r', i / 4, i / 2 % 2, i % 2));
  }
  return fmt::format("{}", fmt::join(sums, ", "));
}

std::string_view sums_type(const Atom& atom) { return is_float(atom.sums) ? "f32" : "s32"; }

constexpr std::string_view kFragmentA = R"("r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]))";

/// The instructions of an atom's mma(), which each take `rows` of its rows and `chunks` of its
/// depth.
void print_mmas(Writer& out, const Atom& atom, int rows, int chunks) {
  const int eights = rows / 8, sums = 2 * eights, lefts = eights * chunks;
  for (int chunk = 0; chunk < 2; chunk += chunks) {
    for (int eight = 0; eight < 2; eight += eights) {
      std::vector<std::string> words;
      for (int i = 0; i < lefts; ++i)
        words.push_back(fmt::format(R"("r"(a.at[{}]))", 2 * chunk + eight + i));
      for (int i = 0; i < chunks; ++i) words.push_back(fmt::format(R"("r"(b.at[{}]))", chunk + i));
      out.line(R"(asm("mma.sync.aligned.m{0}n8k{1}.row.col.{2}.{3}.{2} {4}, {5}, {6}, {4};")", rows,
               atom.depth / 2 * chunks, sums_type(atom), atom.operands, numbered(0, sums),
               numbered(sums, lefts), numbered(sums + lefts, chunks));
      out.line("    : {} : {});", sums_of(atom, sums, '+', 2 * eight), fmt::join(words, ", "));
    }
  }
}

}  // namespace

const Atom* atom_for(DType operands) {
  const auto* atom = std::ranges::find(kAtoms, operands, &Atom::left);
  return atom == kAtoms.end() ? nullptr : atom;
}

const Atom* atom_for(DType left, DType right) {
  const auto* atom = std::ranges::find_if(
      kAtoms, [&](const Atom& row) { return row.left == left && row.right == right; });
  return atom == kAtoms.end() ? nullptr : atom;
}

const Atom* atom_for(const Node& anchor) {
  const Atom* atom = atom_for(anchor.type.dtype);
  return atom && atom->rounds && anchor.integer("tf32") == 0 ? nullptr : atom;
}

const Atom* atom_for(const Graph& graph, const Node& anchor) {
  const DType left = graph[anchor.operands[0]].type.dtype;
  return is_narrow(left) ? atom_for(left, graph[anchor.operands[1]].type.dtype) : atom_for(anchor);
}

bool has_atom(const Target& target, DType operands) {
  const Atom* atom = atom_for(operands);
  return atom && (is_fp8(operands) || atom->piece_rows > 0 || hardware_of(target).has.cp_async);
}

void print_atom(Writer& out, const Atom& atom) {
  const auto mma = [&] {
    if (atom.splits) return out.line("multiply_in_parts(*c, a, b);");
    if (atom.promotes) {
      out.line("#if CUPOLA_CAPABILITY >= 89");
      out.line("Accumulator part = {{}}, *const sums = c;");
      out.line("c = &part;");
      print_mmas(out, atom, 16, 2);
      out.line("promote(*sums, part);");
      out.line("#else");
      out.line("multiply_in_halves<Left, Right>(*c, a, b);");
      return out.line("#endif");
    }
    if (atom.piece_rows == 0) return print_mmas(out, atom, 16, 2);
    out.line("#if CUPOLA_CAPABILITY >= 80");
    print_mmas(out, atom, 16, 2);
    out.line("#else");
    print_mmas(out, atom, atom.piece_rows, 1);
    out.line("#endif");
  };
  const auto members = [&] {
    out.line("using Left = {};", atom.left);
    out.line("using Right = {};", atom.right);
    out.line("using Accumulator = AccumulatorOf<{}>;", atom.sums);
    out.line("static constexpr int kDepth = {};", atom.depth);
    out.line("static constexpr bool kRounds = {}, kTransposes = {}, kPromotes = {};", atom.rounds,
             atom.transposes, atom.promotes);
    out.block(
        "static CUPOLA_DEVICE void mma(Accumulator* c, const FragmentA& a, const FragmentB& b)",
        mma);
  };
  out.block("struct Atom", members, ";");
}

void print_wgmma(Writer& out, const Atom& atom, const Wgmma& wgmma) {
  const int count = wgmma.columns / 2;
  const bool held = wgmma.left_in_registers;
  // Whether it adds, the signs of float operands, and which operands are transposed.
  std::vector<int> flags{wgmma.overwrites ? 0 : 1};
  if (is_float(atom.sums)) flags.insert(flags.end(), {1, 1});
  if (atom.transposes && !held) flags.push_back(wgmma.transposed_left ? 1 : 0);
  if (atom.transposes) flags.push_back(wgmma.transposed_right ? 1 : 0);
  const auto body = [&] {
    out.line(R"(asm volatile("wgmma.mma_async.sync.aligned.m64n{}k{}.{}.{} {}, {}, %{}, {};")",
             wgmma.columns, atom.depth, sums_type(atom), atom.operands, numbered(0, count),
             held ? numbered(count + 1, 4) : fmt::format("%{}", count + 1), count,
             fmt::join(flags, ", "));
    out.line(R"(             : {} : "l"(b), {});)",
             sums_of(atom, count, wgmma.overwrites ? '=' : '+'), held ? kFragmentA : R"("l"(a))");
  };
  out.block(fmt::format("static CUPOLA_DEVICE void {}(Atom::Accumulator* c, {} a, u64 b)",
                        wgmma.name, held ? "FragmentA" : "u64"),
            body);
}

}  // namespace cupola::cuda
