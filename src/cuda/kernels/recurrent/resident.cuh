#pragma once

// All the steps of a recurrent layer, with its weights kept on the chip.
//
// A job is one direction of kBatch rows. A team of kTeam blocks does it, each for kUnits of the
// hidden units. At each step a block multiplies its weights by all the hidden states, its threads
// advance a cell or a few each, and the team exchanges the new states.

#include "recurrent/exchange.cuh"

namespace recurrent {

/// The values of the adjacent lanes that this one shares a chunk with.
template <class T>
CUPOLA_DEVICE Chunk gather_chunk(Wide<T> value) {
  const auto from = [](auto x, int lane) { return __shfl_sync(~0u, x, lane, kChunkElements<T>); };
  if constexpr (is_half<T>) {
    const u32 pair = narrow_pair<T>(value, __shfl_down_sync(~0u, value, 1));
    return {from(pair, 0), from(pair, 2), from(pair, 4), from(pair, 6)};
  } else if constexpr (is_same<T, f32>) {
    const u32 word = __float_as_uint(value);
    return {from(word, 0), from(word, 1), from(word, 2), from(word, 3)};
  } else {
    const u32 low = __double2loint(value), high = __double2hiint(value);
    return {from(low, 0), from(high, 0), from(low, 1), from(high, 1)};
  }
}

CUPOLA_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// What a block works on.
struct Job {
  int direction, first_unit;
  i64 first_row;
};

/// One hidden unit of one row. Past the batch it repeats the last row, and stores nothing.
template <class Config>
class Unit {
  using T = typename Config::Element;
  using F = Wide<T>;
  static constexpr int kGates = Config::kGates, kPitch = Config::kPitch, kUnits = Config::kUnits;
  /// How many steps ahead its operands are brought into the L2 cache.
  static constexpr int kLead = 4;

 public:
  CUPOLA_DEVICE void start(const Layer<Config>& layer, const Job& job, int number) {
    row_ = min(number / kUnits, Config::kBatch - 1), own_ = number % kUnits;
    unit_ = job.first_unit + own_;
    exists_ = number < kUnits * Config::kBatch && unit_ < kPitch;
    is_stored_ = exists_ && job.first_row + row_ < layer.batch;
    const i64 row = min(job.first_row + row_, layer.batch - 1);
    const int unit = min(unit_, kPitch - 1);
    given_ = layer.given_at(layer.time_of(0, job.direction), row, job.direction) + unit;
    result_ = layer.result + layer.position(0, row, job.direction) + unit;
    kept_ = widen(layer.initial[layer.position(layer.kKept, row, job.direction) + unit]);
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      bias_[gate] = widen(layer.bias[(job.direction * kGates + gate) * kPitch + unit]);
    }
  }

  /// Starts loading the input's share of the next step's gates. `left` steps follow that one.
  CUPOLA_DEVICE void load(i64 stride, i64 left) {
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) next_[gate] = given_[gate * kPitch];
    if (left >= kLead) prefetch_to_l2(given_ + kLead * stride + own_ % kGates * kPitch);
    given_ += stride;
  }

  /// `offset` is that of the step in the result. Whole warps must call this.
  template <class Exchange>
  CUPOLA_DEVICE void step(const typename Config::Shared& shared, const Exchange& exchange, i64 step,
                          i64 offset, bool is_last) {
    F given[kGates], recalled[kGates];
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      given[gate] = widen(next_[gate]), recalled[gate] = bias_[gate];
#pragma unroll
      for (int part = 0; part < Config::kAlong; ++part) {
        recalled[gate] += shared.partial[part][row_][gate * kUnits + own_];
      }
    }
    const F output = advance<Config>(given, recalled, kept_);
    const Chunk chunk = gather_chunk<T>(unit_ < Config::kWidth ? output : 0);
    const int place = own_ % kChunkElements<T>;
    if (exists_ && !is_last) exchange.send(step, row_, unit_ - place, chunk);
    if (is_stored_ && place == 0) publish(result_ + offset, chunk);
  }

  CUPOLA_DEVICE void store_kept(i64 offset) const {
    if (is_stored_) result_[offset] = narrow<T>(kept_);
  }

 private:
  const T* given_;
  T* result_;
  int row_, own_, unit_;
  bool exists_, is_stored_;
  F kept_, bias_[kGates];
  T next_[kGates];
};

/// Fills every buffer of `hidden` with the initial states, and zeros after them.
template <class Config>
CUPOLA_DEVICE void load_initial(typename Config::Shared& shared, const Layer<Config>& layer,
                                const Job& job) {
  constexpr int kElements = kChunkElements<typename Config::Element>;
  constexpr int kPerRow = sizeof(shared.hidden[0][0]) / kChunkBytes;
  for (int i = threadIdx.x; i < Config::kBatch * kPerRow; i += Config::kThreads) {
    const int row = i / kPerRow, unit = i % kPerRow * kElements;
    const i64 start = layer.position(0, min(job.first_row + row, layer.batch - 1), job.direction);
    const Chunk chunk = unit < Config::kPitch ? load_chunk(layer.initial + start + unit) : Chunk{};
    for (auto& buffer : shared.hidden) *reinterpret_cast<Chunk*>(&buffer[row][unit]) = chunk;
  }
  __syncthreads();
}

template <class Config, class Exchange>
CUPOLA_DEVICE void run_job(const Layer<Config>& layer, const Job& job) {
  constexpr int kThreads = Config::kThreads, kCells = Config::kUnits * Config::kBatch;
  constexpr i64 kMatrix = i64(Config::kGates) * Config::kPitch * Config::kPitch;
  auto& shared = dynamic_shared<typename Config::Shared>();
  const Product<Config> product(shared, layer.weights + job.direction * kMatrix, job.first_unit);

  Unit<Config> units[(kCells + kThreads - 1) / kThreads];
  const auto for_units = [&](auto visit) {
#pragma unroll
    for (int i = 0; i * kThreads < kCells; ++i) {
      const int number = i * kThreads + threadIdx.x;
      if ((i + 1) * kThreads <= kCells || number / 32 * 32 < kCells) visit(units[i], number);
    }
  };
  const i64 stride = job.direction == 0 ? layer.time_stride : -layer.time_stride;
  for_units([&](auto& unit, int number) {
    unit.start(layer, job, number);
    if (layer.steps > 0) unit.load(stride, layer.steps - 1);
  });
  load_initial(shared, layer, job);
  const Exchange exchange{shared};

  const int last_row = min(layer.batch - 1 - job.first_row, i64(Config::kBatch));
  for (i64 step = 0; step < layer.steps; ++step) {
    const i64 offset = layer.position(layer.time_of(step, job.direction), 0, 0);
    const bool is_last = step + 1 == layer.steps;
    product.multiply(exchange.buffer(step));
    __syncthreads();
    for_units([&](auto& unit, int) { unit.step(shared, exchange, step, offset, is_last); });
    if (is_last) break;
    for_units([&](auto& unit, int) { unit.load(stride, layer.steps - 2 - step); });
    const auto* states = layer.result + offset + layer.position(0, job.first_row, job.direction);
    exchange.receive(step,
                     [&](int row) { return states + layer.position(0, min(row, last_row), 0); });
  }
  if constexpr (Config::kCell == Cell::lstm) {
    for_units([&](auto& unit, int) { unit.store_kept(layer.position(layer.steps, 0, 0)); });
  }
}

/// Only teams that exchange through memory may be fewer than the jobs.
template <class Config, class Exchange>
CUPOLA_DEVICE void run_resident(const Layer<Config>& layer) {
  constexpr int kTeam = Config::kTeam, kDirections = Config::kDirections;
  const i64 jobs = (layer.batch + Config::kBatch - 1) / Config::kBatch * kDirections;
  wait_for_previous_kernel();
  for (i64 job = blockIdx.x / kTeam; job < jobs; job += gridDim.x / kTeam) {
    run_job<Config, Exchange>(layer,
                              {int(job % kDirections), int(blockIdx.x % kTeam) * Config::kUnits,
                               job / kDirections * Config::kBatch});
  }
}

}  // namespace recurrent
