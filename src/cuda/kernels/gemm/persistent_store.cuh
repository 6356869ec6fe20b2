#pragma once

// How gemm/persistent.cuh stores: a warp takes its sums through the epilogue, and then through
// panels of its own to TMA, so it never waits for another warp. The weights are so ordered that a
// lane holds two adjacent runs of a panel's row, each a chunk or else eight bytes.

#include "gemm/persistent_input.cuh"
#include "mma/staged_store.cuh"

namespace persistent {

/// A product's weights, as in gemm/tma.cuh but interleaved by panels, and what follows its sums.
/// The epilogue is on runs of Config::Result, and keeps its first result. Its prefetch() serves
/// all rows, and comes kPanelsAhead of its use. With kHasResidual it is given a tensor that lies as
/// the result does, whose panels arrive while the product is summed. Config::kColumns are those of
/// a tile of the result, and as many sums of a `partner` may follow the filter's.
template <class LayerConfig, class LayerEpilogue>
struct Layer {
  using Config = LayerConfig;
  using Epilogue = LayerEpilogue;
  static constexpr int kPanelColumns = Config::kPanelColumns;
  static constexpr int kLayers = kLayersOf<Epilogue>, kSumColumns = kLayers * Config::kColumns;

  Epilogue epilogue;
  const TensorMap &filter, &result, &residual;
  const TensorMap* partner = nullptr;

  CUPOLA_DEVICE void prefetch() const { filter.prefetch(), result.prefetch(), residual.prefetch(); }
};

constexpr auto kKeepNothing = [](int, int, const auto&) {};

template <class Layer>
class PanelStore {
  using Config = typename Layer::Config;
  using Epilogue = typename Layer::Epilogue;
  using Index = typename Config::Index;
  using Result = typename Config::Result;
  using Panel = ::Panel<Result, kMmaRows, false, Layer::kPanelColumns * sizeof(Result)>;
  static constexpr int kWidth = Epilogue::kWidth, kBuffers = Config::kBuffers;
  static constexpr int kAcross = Config::kColumns / Layer::kPanelColumns;
  static constexpr int kChunks = 2 * kWidth / kChunkElements<Result>;  // Of a lane, in a row.

 public:
  static constexpr int kDown = Config::kConsumerRows / kWarpgroupRows;
  static_assert(Config::kHasResidual ? kBuffers == kDown * kAcross
                                     : kDown * kAcross % kBuffers == 0);

  using Buffer = typename Panel::Buffer;
  using Buffers = Buffer[kBuffers];
  using Accumulator = typename Config::Atom::Accumulator;
  using WarpSums = Accumulator[kDown * Layer::kSumColumns / kMmaColumns];
  /// A lane's part of a panel, as it is stored: two runs in each of two rows.
  using Values = Run<u32, 4>[2][kChunks];

  CUPOLA_DEVICE PanelStore(const Layer& layer, const Sizes<Index>& sizes, Buffers& buffers)
      : layer_(layer), sizes_(sizes), buffers_(buffers) {}

  /// Starts on a tile, in which `corner` is the warp's. With `has_vectors`, what it prefetched for
  /// all the panels of the last tile serves again.
  CUPOLA_DEVICE void move_to(const Place& corner, bool has_vectors = false) {
    corner_ = corner;
    if (Config::kPrefetchesEarly && !has_vectors) prefetch_first();
  }

  CUPOLA_DEVICE void fetch_residual(Barrier& landed) const {
    wait_for_stores();
    if (is_elected()) {
      landed.arrive_expecting(sizeof(Buffers));
      CUPOLA_UNROLL for (int panel = 0; panel < kBuffers; ++panel) {
        const auto [column, x, y, image] = panel_at(panel % kDown, panel / kDown);
        layer_.residual.copy(shared_address(&buffers_[panel]), {column, x, y, image}, landed);
      }
    }
    __syncwarp();
  }

  /// One that is not inside the result has the number of one that is.
  struct Row {
    Index row;
    bool is_inside;
  };

  /// One of this lane's two rows in block i of the sums.
  CUPOLA_DEVICE Row row_of(int i, int half) const {
    const auto [column, x, y, image] =
        panel_at(i, 0).template below<Config>(8 * half + fragment_row());
    const bool is_inside = (x < sizes_.width) & (y < sizes_.height) & (image < sizes_.images);
    return {is_inside
                ? image * sizes_.height * sizes_.width + y * sizes_.y_stride + x * sizes_.x_stride
                : 0,
            is_inside};
  }

  /// The residual must have landed. Calls keep(i, j, values) for each panel, with its place down
  /// and across. The sums of row_of(i, half) are first multiplied by any scale(i, half).
  template <class Keep, class... Scale>
  CUPOLA_DEVICE void finish(const WarpSums& sums, Keep keep, Scale... scale) {
    if constexpr (!Config::kPrefetchesEarly) prefetch_first();
    unrolled<kAcross>([&](int j) {
      if (j + Config::kPanelsAhead < kAcross) prefetch(j + Config::kPanelsAhead);
      CUPOLA_UNROLL for (int i = 0; i < kDown; ++i) {
        auto& buffer = buffers_[(j * kDown + i) % kBuffers];
        Values values;
        compute(i, j, &sums[(i * Layer::kSumColumns + j * Layer::kPanelColumns) / kMmaColumns],
                buffer, values, scale...);
        keep(i, j, values);
        store(panel_at(i, j), values, buffer);
      }
    });
  }

 private:
  CUPOLA_DEVICE Place panel_at(int i, int j) const {
    Place panel = corner_.below<Config>(i * kWarpgroupRows);
    panel.column += j * Layer::kPanelColumns;
    return panel;
  }

  /// One of this lane's two runs in a row of panel j.
  CUPOLA_DEVICE Index run_of(int j, int own) const {
    return u32(panel_at(0, j).column) / kWidth + fragment_column() + own;
  }
  static CUPOLA_DEVICE bool is_in_row(Index run) {
    return Config::kResultColumns % Config::kColumns == 0 || run < Config::kResultColumns / kWidth;
  }
  static CUPOLA_DEVICE Run<u32, 4>& chunk_in(Buffer& buffer, int half, int own) {
    // In rows of 64 bytes, chunk c of row r lies at c ^ r / 2 % 4.
    const u32 row = fragment_row(), chunk = threadIdx.x % 4 ^ row / 2;
    const u32 place = Panel::kRowsInLine == 1 ? place_in_stage(row, fragment_column() + own)
                                              : (row * 4 + chunk) * kChunkBytes;
    return *reinterpret_cast<Run<u32, 4>*>(
        reinterpret_cast<u8*>(buffer.at[8 / Panel::kRowsInLine * half]) + place);
  }

  CUPOLA_DEVICE void prefetch_first() {
    CUPOLA_UNROLL for (int j = 0; j < Config::kPanelsAhead; ++j) prefetch(j);
  }
  CUPOLA_DEVICE void prefetch(int j) {
    CUPOLA_UNROLL for (int own = 0; own < 2; ++own) {
      const Index run = run_of(j, own);
      (runs_[j][own] = layer_.epilogue).prefetch(0, 0, is_in_row(run) ? run : 0);
    }
  }

  template <class... Scale>
  CUPOLA_DEVICE void compute(int i, int j, const Accumulator* sums, Buffer& buffer, Values& values,
                             Scale... scale) const {
    CUPOLA_UNROLL for (int half = 0; half < 2; ++half) {
      const auto [row, has_row] = row_of(i, half);
      Run<u32, 4>(&chunks)[kChunks] = values[half];
      if constexpr (Config::kHasResidual) {
        CUPOLA_UNROLL for (int own = 0; own < kChunks; ++own) chunks[own] =
            chunk_in(buffer, half, own);
      }
      CUPOLA_UNROLL for (int own = 0; own < 2; ++own) {
        typename Accumulator::Element total[Layer::kLayers * kWidth];
        CUPOLA_UNROLL for (int e = 0; e < Layer::kLayers * kWidth; ++e) {
          const int first = e / kWidth * Config::kColumns / kMmaColumns;
          total[e] = (sums[first + (own * kWidth + e % kWidth) / 2].at[half][e % 2] * ... *
                      scale(i, half));
        }
        Result* const place = reinterpret_cast<Result*>(chunks) + own * kWidth;
        Choose<Epilogue::kKeepsUnquantized, f32, Wide<Result>> kept[kWidth];
        const Index run = run_of(j, own);
        runs_[j][own].finish(0, row, is_in_row(run) ? run : 0, total, place, kept,
                             has_row & is_in_row(run));
        if constexpr (Epilogue::kKeepsUnquantized) {
          store_quantized(place, kept);
        } else {
          store_run(place, kept);
        }
      }
    }
  }

  CUPOLA_DEVICE void store(const Place& at, const Values& values, Buffer& buffer) const {
    const Panel panel{buffer};
    if constexpr (!Config::kHasResidual) panel.template acquire<kBuffers>();
    CUPOLA_UNROLL for (int k = 0; k < 2 * kChunks; ++k) chunk_in(buffer, k / kChunks, k % kChunks) =
        values[k / kChunks][k % kChunks];
    panel.store(layer_.result, {at.column, at.x, at.y, at.image});
  }

  const Layer& layer_;
  const Sizes<Index> sizes_;
  Place corner_;
  Buffers& buffers_;
  Epilogue runs_[kAcross][2];
};

}  // namespace persistent
