#pragma once

#include <fmt/ranges.h>

#include <set>

#include "cuda/jit/atom.h"
#include "cuda/jit/kernel.h"
#include "cuda/jit/printer.h"
#include "cuda/jit/shared_layout.h"
#include "plan/emitter.h"

namespace cupola::cuda {

/// A member of a template's Config.
struct Constant {
  template <class T>
  Constant(std::string_view name, const T& value)
      : text(fmt::format("static constexpr auto {} = {}", name, value)) {}

  static Constant type(std::string_view name, std::string_view type) {
    Constant alias(name, type);
    alias.text = fmt::format("using {} = {}", name, type);
    return alias;
  }

  std::string text;
};

/// What a block of a kernel takes of a multiprocessor.
struct Footprint {
  int threads, shared_bytes;
  int cluster = 1;
  int resident = 1;             ///< How many blocks the compiler should leave registers for.
  bool prefers_cache = false;   ///< See Kernel.
  bool is_cooperative = false;  ///< See Kernel.

  /// What that leaves a thread.
  [[nodiscard]] int registers() const;
  /// Whether those are enough for one wgmma of this width, which cannot be spilled.
  [[nodiscard]] bool admits_wgmma(int columns) const { return columns / 2 + 32 <= registers(); }
};

/// How many blocks have room on a multiprocessor, as far as shared memory goes.
int blocks_fitting(int shared_bytes, const Target& target);
/// The most shared memory that leaves room for a second block, such as the next kernel's.
int half_of_shared(const Target& target);

/// The source and the arguments of a kernel that instantiates a template with printed functors.
/// What makes an argument returns an expression for it.
class Instantiation {
 public:
  explicit Instantiation(Emitter& emitter) : emitter_(emitter) {}

  Emitter& emitter() { return emitter_; }
  Writer& out() { return out_; }
  void include(std::string_view header) { headers_.emplace(header); }

  /// Defines the struct Config, for a kernel that uses tensor cores or for one that does not.
  void config(const Atom& atom, const std::vector<Constant>& constants, const SharedLayout& shared,
              const std::vector<Wgmma>& products = {});
  void config(DType element, const std::vector<Constant>& constants, const SharedLayout& shared);

  /// Defines the struct `name`. Its first members are what the instructions `code` need, `members`
  /// prints the rest, and the `program` is of `part`. It stores to the result() of each of `roots`.
  std::string functor(std::string_view name, const Program& program, const std::vector<int>& code,
                      const Subgraph& part, const Values& roots,
                      const std::function<void(Printer&)>& members);

  std::string pointer(std::string_view type, Operand operand);
  std::string tensor_map(Operand operand, TensorMap map);
  /// Of the type Index: a constant, or an argument.
  std::string size(Expr size);
  /// Makes Index wide enough for a size that the kernel works out.
  void admit(Expr size) { needs_i64_ |= size.range().max > 1 << 30; }
  /// An i64 that is an argument whatever its value, so that all values share one binary.
  std::string given(Expr value);
  /// The config's trigger, which is given so.
  std::string trigger(const Json& config);
  /// Likewise, whether to go through the tiles from the last. The planner sets "backwards" in turn.
  std::string direction(const Json& config);
  /// Makes the kernel persistent, and gives its blocks on the `target`.
  Expr persist(const PersistentGrid& grid, const Target& target, int cluster = 1);

  /// What the report says of a kernel that only assists the tactic's main one.
  void describe(std::string tactic, std::string op) {
    note_ = {.tactic = std::move(tactic), .ops = {std::move(op)}};
  }

  /// Adds the kernel to the emitter's steps. `body` must make no more arguments.
  void launch(Expr blocks, const Footprint& footprint, const std::function<void()>& body) &&;

 private:
  void print_constants(DType element, const std::vector<Constant>& constants);

  Emitter& emitter_;
  Writer out_;
  Kernel kernel_;
  Note note_;
  std::set<std::string> headers_;
  std::vector<std::string> pointers_;
  bool needs_i64_ = false;
};

/// How a kernel spells the tile that its block takes, and the block as a persistent kernel's
/// Worker.
constexpr std::string_view kOwnTile = "blockIdx.x", kOwnWorker = "Worker{blockIdx.x, gridDim.x}";

/// How many points kernels/core/pdl.cuh's Trigger has, and the earliest of them.
constexpr int kTriggers = 4, kOnEntry = 3;

}  // namespace cupola::cuda
