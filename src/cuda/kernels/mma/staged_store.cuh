#pragma once

// From a tile's sums to memory through shared memory, on sm_90, so that whole lines are stored.
//
// The unit is a panel, which a team writes: a warp or a warpgroup. If the panel then holds the
// result, TMA stores it. Otherwise the team's threads take it through an epilogue.

#include "core/tma.cuh"
#include "mma/accumulators.cuh"
#include "mma/epilogue.cuh"
#include "mma/stage.cuh"
#include "mma/wgmma.cuh"

/// True in one thread of a warpgroup, always the same. Whole warps must call it.
CUPOLA_DEVICE bool is_leader() { return uniform_number() % 4 == 0 && is_elected(); }

/// A stage as a team's kRows rows by kRowBytes' worth of columns, laid out for TMA. If kTransposed,
/// a line of the stage is a column. For float32 it is half of one, and there are two boxes.
/// Two rows of 64 bytes share a line.
template <class Element, int kRows, bool kTransposed = false,
          int kRowBytes = sizeof(Element) == 1 ? 64 : 128>
struct Panel {
  using T = Element;
  static constexpr int kRowsInLine = kStepChunks * kChunkBytes / kRowBytes;
  static constexpr int kColumns = kRowBytes / sizeof(T);
  using Buffer = Stage<kRows / kRowsInLine>;
  static constexpr int kBoxes = kTransposed ? kRows / kColumns : 1;
  static constexpr int kThreads = kRows / kMmaRows * 32, kElements = kRows * kColumns;

  Buffer& stage;
  u32 barrier = 0;  ///< The number of a warpgroup's own.

  CUPOLA_DEVICE void meet() const {
    if constexpr (kThreads == 32) {
      __syncwarp();
    } else {
      wait_at<kThreads>(barrier);
    }
  }

  /// Calls f(address, corner) for each copy that moves the panel from or to the place `at`.
  template <class Function>
  CUPOLA_DEVICE void for_each_box(const int (&at)[4], Function f) const {
    const auto [column, row, third, fourth] = at;
    CUPOLA_UNROLL for (int box = 0; box < kBoxes; ++box) {
      const int corner[4] = {kTransposed ? row + box * kColumns : column,
                             kTransposed ? column : row, third, fourth};
      f(shared_address(&stage.at[box * kColumns]), corner);
    }
  }

  /// Waits until TMA has read this panel, for a team that goes round kPanels of them.
  template <int kPanels>
  CUPOLA_DEVICE void acquire() const {
    wait_for_stores<(kPanels - 1) * kBoxes>();
    meet();
  }

  /// Has TMA store what the team has written.
  CUPOLA_DEVICE void store(const TensorMap& map, const int (&at)[4]) const {
    fence_async_proxy();
    meet();
    if (kThreads == 32 ? is_elected() : is_leader()) {
      for_each_box(at, [&](SharedAddress from, const int (&to)[4]) { map.store(from, to); });
    }
  }

  /// The row and the column of element number `i`, counting along the lines.
  static CUPOLA_DEVICE u32 row_of(u32 i) {
    return kTransposed ? i / (kColumns * kColumns) * kColumns + i % kColumns : i / kColumns;
  }
  static CUPOLA_DEVICE u32 column_of(u32 i) { return (kTransposed ? i / kColumns : i) % kColumns; }

  /// The column is a sum. `first` is a multiple of eight, and if constant costs no arithmetic.
  CUPOLA_DEVICE T* element(u32 row, int first, u32 column) const {
    static_assert(kRowsInLine == 1);
    const u32 line = kTransposed ? row / kColumns * kColumns + column : row;
    const u32 along = kTransposed ? row % kColumns : first + column;
    return reinterpret_cast<T*>(&(
               stage.at + (kTransposed ? first : 0))[line][along / kChunkElements<T> ^ line % 8]) +
           along % kChunkElements<T>;
  }

  /// This warp's rows of float32, from `column` on, in the order of to_fragment().
  CUPOLA_DEVICE FragmentA read(int column) const {
    FragmentA a;
    CUPOLA_UNROLL for (int i = 0; i < 4; ++i) {
      a.at[i] = __float_as_uint(
          *element(first_row() + i % 2 * 8 + fragment_row(), column, fragment_column() + i / 2));
    }
    return a;
  }

  /// Writes this warp's rows of two adjacent accumulators, from `column` on.
  CUPOLA_DEVICE void write(int column, const Accumulator (&pair)[2]) const {
    if constexpr (is_half<T>) {
      Matrices four;
      CUPOLA_UNROLL for (int i = 0; i < 4; ++i) {
        four.at[i] = narrow_pair<T>(pair[i / 2].at[i % 2][0], pair[i / 2].at[i % 2][1]);
      }
      const u32 lane = threadIdx.x % 32, row = first_row() + (lane & 8), across = lane / 16 * 8;
      if constexpr (kTransposed) {
        store_matrices_transposed(shared_address(element(row, column, across + lane % 8)), four);
      } else {
        store_matrices(shared_address(element(row + lane % 8, column, across)), four);
      }
    } else {
      CUPOLA_UNROLL for (int i = 0; i < 4; ++i) {
        const u32 row = first_row() + i % 2 * 8 + fragment_row();
        const int first = column + i / 2 * 8, own = fragment_column();
        const f32(&two)[2] = pair[i / 2].at[i % 2];
        if constexpr (kTransposed) {
          *element(row, first, own) = two[0], *element(row, first, own + 1) = two[1];
        } else {
          store_run(element(row, first, own), two);
        }
      }
    }
  }

 private:
  static CUPOLA_DEVICE u32 first_row() { return threadIdx.x % kThreads / 32 * kMmaRows; }
};

/// A thread's runs of a panel, along its lines, on their way through an epilogue.
template <class Index, class Panel, class Epilogue>
class PanelRuns {
 public:
  /// Starts the epilogue's loads. locate(row, column) gives the Spot for a place in the panel.
  template <class Function>
  CUPOLA_DEVICE PanelRuns(const Epilogue& epilogue, Function locate) {
    CUPOLA_UNROLL for (int i = 0; i < kRuns; ++i) {
      runs_[i].load(epilogue, locate(Panel::row_of(start(i)), Panel::column_of(start(i))));
    }
  }

  /// The team must have met since it wrote the panel.
  CUPOLA_DEVICE void finish(const Panel& panel) const {
    constexpr int kAtOnce = 4;  // So that the reads' latencies overlap.
    CUPOLA_UNROLL for (int first = 0; first < kRuns; first += kAtOnce) {
      Run<typename Panel::T, kWidth> staged[kAtOnce];
      CUPOLA_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        const u32 own = start(first + i);
        staged[i] = load_run<kWidth>(panel.element(Panel::row_of(own), 0, Panel::column_of(own)));
      }
      CUPOLA_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        f32 values[kWidth];
        CUPOLA_UNROLL for (int j = 0; j < kWidth; ++j) values[j] = widen(staged[i].at[j]);
        runs_[first + i].finish(values);
      }
    }
  }

 private:
  static constexpr int kWidth = Epilogue::kWidth,
                       kRuns = Panel::kElements / kWidth / Panel::kThreads;

  static CUPOLA_DEVICE u32 start(int run) {
    return (run * Panel::kThreads + threadIdx.x % Panel::kThreads) * kWidth;
  }

  EpilogueRun<Index, Epilogue> runs_[kRuns];
};
