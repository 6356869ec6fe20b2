#include "cuda/hardware.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <ranges>

#include "base/check.h"

namespace cupola::cuda {
namespace {

constexpr Features kTuring{};
constexpr Features kAmpere{.cp_async = true, .bf16 = true};
constexpr Features kAda{.cp_async = true, .bf16 = true, .fp8 = true};
constexpr Features kHopper{
    .cp_async = true, .bf16 = true, .fp8 = true, .pdl = true, .wgmma = true, .largest_cluster = 8};
constexpr Features kBlackwell{
    .cp_async = true, .bf16 = true, .fp8 = true, .pdl = true, .largest_cluster = 8};

// The bandwidth is about nine tenths of that of the GPU that is named.
constexpr auto kTable = std::to_array<Hardware>({
    {75, "", 40, 64, 4, kTuring, {1024, 128, 128, 4, 1270, 7.2e3}},                      // T4
    {80, "", 108, 163, 40, kAmpere, {2048, 1024, 128, 128, 1370, 15e3}},                 // A100
    {86, "", 82, 99, 6, kAmpere, {1024, 512, 256, 4, 1700, 10.3e3}},                     // RTX 3090
    {87, "", 16, 163, 4, kAmpere, {2048, 1024, 256, 4, 1300, 11.5e3}},                   // AGX Orin
    {88, "", 82, 99, 6, kAmpere, {1024, 512, 256, 4, 1700, 10.3e3, 1, true}},            // As sm_86
    {89, "", 76, 99, 64, kAda, {1024, 512, 256, 4, 2500, 8.5e3}},                        // RTX 4080
    {90, "a", 132, 227, 50, kHopper, {4096, 2048, 256, 256, 1465, 23e3}},                // H100
    {100, "", 148, 227, 126, kBlackwell, {8192, 4096, 256, 128, 1500, 46e3, 0.25}},      // B200
    {103, "", 148, 227, 126, kBlackwell, {8192, 4096, 256, 4, 1500, 46e3, 0.25}},        // B300
    {110, "", 20, 227, 32, kBlackwell, {8192, 4096, 256, 4, 1570, 12.3e3, 0.25, true}},  // Thor
    {120, "", 84, 99, 64, kBlackwell, {1024, 512, 256, 4, 2600, 10.3e3}},                // RTX 5080
    {121, "", 48, 99, 24, kBlackwell, {1024, 512, 256, 4, 2500, 5.1e3, 1, true}},  // DGX Spark
});
static_assert(kTable[0].capability == kOldestCapability);

std::string name_of(const Hardware& row) { return fmt::format("sm_{}", row.capability); }

}  // namespace

int capability_of(const std::string& architecture) {
  return std::stoi(architecture.substr(std::strlen("sm_")));
}

const Hardware& hardware_of(const Target& target) {
  const std::string& name = target.limits.empty() ? target.architecture : target.limits;
  const int capability = capability_of(name);
  const auto* row = std::prev(std::ranges::upper_bound(kTable.begin() + 1, kTable.end(), capability,
                                                       {}, &Hardware::capability));
  return row->capability == capability || row->nvrtc_suffix.empty() ? *row : row[-1];
}

Target typical_target(const std::string& architecture) {
  const auto* row = std::ranges::find(kTable, architecture, name_of);
  require<UnsupportedError>(row != kTable.end(), "target is {:?}, but Cupola builds for {}",
                            architecture, fmt::join(kTable | std::views::transform(name_of), ", "));
  return {.architecture = architecture,
          .multiprocessors = row->multiprocessors,
          .shared_bytes = row->shared_kibibytes * 1024};
}

std::map<std::string, int> flops_a_cycle(const Target& target) {
  const auto* row = std::ranges::find(kTable, target.architecture, name_of);
  if (row == kTable.end() || row->rates.are_guessed) return {};
  const Rates& rates = row->rates;
  // A GeForce's tensor cores sum in float32 at half the rate.
  const int divisor = target.name.find("GeForce") == std::string::npos ? 1 : 2;
  const int fp8 = (row->has.fp8 ? rates.i8 : rates.f16) / divisor;
  return {{"f16", rates.f16 / divisor},
          {"bf16", rates.f16 / divisor},
          {"i8", rates.i8},
          {"e4m3", fp8},
          {"e5m2", fp8},
          {"tf32", std::max(rates.tf32 / divisor, rates.f32)},
          {"f32", rates.f32},
          {"f64", rates.f64}};
}

}  // namespace cupola::cuda
