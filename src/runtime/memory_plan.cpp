#include "runtime/memory_plan.h"

#include <algorithm>
#include <climits>

namespace cupola {
namespace {

struct Block {
  int buffer = 0, first = INT_MAX, last = -1;
  int64_t size = 0, offset = 0;
};

}  // namespace

MemoryPlan plan_memory(const Variant& variant, const Bindings& sizes) {
  std::vector<Block> blocks;
  for (Expr bytes : variant.buffers) {
    blocks.push_back(
        {.buffer = static_cast<int>(blocks.size()), .size = aligned(bytes.evaluate(sizes))});
  }
  for (int step = 0; step < std::ssize(variant.steps); ++step) {
    for (const Operand& operand : variant.steps[step].operands) {
      if (operand.space != Operand::Space::buffer) continue;
      Block& block = blocks.at(operand.index);
      block.first = std::min(block.first, step);
      block.last = step;
    }
  }

  // Largest first, each into the lowest gap that is free throughout its life.
  std::ranges::stable_sort(blocks, std::greater(), &Block::size);
  MemoryPlan plan{.offsets = Ints(blocks.size()), .workspace = variant.workspace};
  std::vector<Block> placed;  // By offset.
  for (Block block : blocks) {
    if (block.last < 0) continue;
    for (const Block& other : placed) {
      if (other.last < block.first || block.last < other.first) continue;
      if (block.offset + block.size <= other.offset) break;
      block.offset = std::max(block.offset, other.offset + other.size);
    }
    placed.insert(std::ranges::upper_bound(placed, block.offset, {}, &Block::offset), block);
    plan.offsets[block.buffer] = block.offset;
    plan.activations = std::max(plan.activations, block.offset + block.size);
  }
  return plan;
}

}  // namespace cupola
