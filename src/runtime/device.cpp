#include "runtime/device.h"

#include <utility>

namespace cupola {

bool Launch::patch(std::span<void* const> arguments) {
  bool moved = false;
  for (const auto& [operand, argument, offset] : patches) {
    void* address = static_cast<std::byte*>(arguments[argument]) + offset;
    moved |= std::exchange(operands[operand], address) != address;
  }
  return moved;
}

}  // namespace cupola
