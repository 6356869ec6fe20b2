// A libFuzzer target: all that loading does with a file before a device sees it. Whatever the
// bytes, that may only succeed or throw EngineFileError.

#include <cstring>
#include <random>

#include "base/check.h"
#include "engine/manifest.h"
#include "runtime/memory_plan.h"
#include "runtime/signature.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace {

using namespace cupola;

/// An exact copy on the heap, so that AddressSanitizer sees any read past its end.
Bytes copy_of(const uint8_t* data, size_t size) {
  const auto copy = std::make_shared<std::vector<char>>(data, data + size);
  return {{copy->data(), size}, copy};
}

void gather(Json& json, std::vector<Json*>& values) {
  values.push_back(&json);
  if (!json.is_structured()) return;
  for (Json& child : json) gather(child, values);
}

/// Spoils one value, mostly in a way that keeps its JSON type, so as to get past the parser.
void spoil(Json& manifest, std::mt19937& random) {
  static const Json kOddities = Json::parse(R"([-1, 0, 1, 2, 65, 2147483647, 4294967296,
      4611686018427387904, 9223372036854775807, -9223372036854775808, 0.5, 1e300, null, true, "",
      [], {}, ["symbol", "s", 0, 9], ["index", "i", 4], ["//", 1, 0], ["%", 1, 0], ["", 1, 2]])");
  std::vector<Json*> values;
  gather(manifest, values);
  Json& value = *values[random() % values.size()];
  const bool is_subtle = random() % 4 != 0;
  if (is_subtle && value.is_number_integer()) {
    const auto nearby = static_cast<int64_t>(value.get<uint64_t>() + random() % 7 - 3);
    value = random() % 2 == 0 ? Json(nearby) : kOddities[random() % 10];
  } else if (is_subtle && value.is_array() && !value.empty()) {
    const size_t at = random() % value.size();
    random() % 2 == 0 ? value.erase(at) : value.push_back(Json(value[at]));
  } else if (is_subtle) {
    std::erase_if(values, [&](const Json* other) { return other->type() != value.type(); });
    value = Json(*values[random() % values.size()]);
  } else {
    value = kOddities[random() % kOddities.size()];
  }
}

}  // namespace

/// Most mutations change the manifest and then mend the checksums. The rest change raw bytes.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  std::mt19937 random(seed);
  std::string result;
  try {
    require(random() % 8 != 0, "raw bytes");
    EngineFile file = decode(copy_of(data, size));
    spoil(file.manifest, random);
    for (const Bytes& piece : encode(file)) result += piece.view;
  } catch (const std::exception&) {
    return LLVMFuzzerMutate(data, size, most);
  }
  if (result.size() > most) return size;
  std::memcpy(data, result.data(), result.size());
  return result.size();
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    explain_damage("cannot load", [&] {
      for (const Contents& engine : read_manifest(decode(copy_of(data, size))).engines) {
        const Plan& plan = engine.plan;
        const Signature signature(plan);
        (void)plan_memory(plan.variant(plan.usual), plan.usual);
        (void)engine.read_graph();
        (void)engine.read_recipe();
      }
    });
  } catch (const EngineFileError&) {
    return 0;
  }
  return 0;
}
