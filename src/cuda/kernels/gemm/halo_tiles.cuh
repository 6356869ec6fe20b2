#pragma once

// Where the tiles of gemm/halo.cuh lie.
//
// A warpgroup's rows are a stack of kLayers layers, each of eight lines of eight pixels. In a
// volume the layers are adjacent planes. In an image they interleave: layer i has every kLayers-th
// line from line i on. Either way, one tap further along the first axis a layer reads what the next
// layer does.

#include "mma/scheduler.cuh"

namespace halo {

/// A convolution along one axis. With several phases, those take turns in the result.
struct Axis {
  int taps, dilation, padding, phases;

  __device__ constexpr int reach(int outputs) const { return outputs + (taps - 1) * dilation; }
  CUPOLA_DEVICE int first_read(int output, int phase) const {
    return output + (phases == 1 ? -padding : floor_quotient(phase - padding, phases));
  }
};

/// Of one phase of the result. An image has a depth of 1.
struct Sizes {
  int images, depth, height, width;
};

struct Point {
  int z, y, x;
};

/// It may lie past the last image, where nothing is written.
struct Tile {
  int image;
  Point corner, phase;
  u32 slice;  ///< Of the packed weights: the phase, and then the tile of columns.
};

/// The tiles that a block takes, one a round. The blocks of a cluster have the same slice.
template <class Config>
class Tiles {
  using Index = typename Config::Index;
  static constexpr u32 kCluster = Config::kCluster;

 public:
  static constexpr Axis kZ = Config::kZ, kY = Config::kY, kX = Config::kX;
  static constexpr bool kIsVolume = Config::kIsVolume;
  static constexpr int kStack = Config::kLayers * (Config::kPingPong ? 1 : Config::kWarpgroups);
  static constexpr Point kSize{kIsVolume ? kStack : 1, kIsVolume ? 8 : 8 * kStack, 8};
  static constexpr u32 kAcross = (Config::kResultColumns + Config::kColumns - 1) / Config::kColumns;
  static constexpr u32 kSlices = kZ.phases * kY.phases * kX.phases * kAcross;

  CUPOLA_DEVICE Tiles(Worker worker, const Sizes& sizes)
      : sizes_(sizes),
        scheduler_(worker, tiles_over<u32>(sizes.images * planes() * lines() * pixels(), kCluster) *
                               kSlices) {}

  CUPOLA_DEVICE bool has(u32 round) const { return scheduler_.has(round); }
  CUPOLA_DEVICE u32 rank() const { return scheduler_.rank(); }
  CUPOLA_DEVICE int images() const { return sizes_.images; }

  CUPOLA_DEVICE Tile at(u32 round) const {
    const u32 slice = scheduler_.tile(round) % kSlices, phase = slice / kAcross;
    const u32 place = scheduler_.tile(round) / kSlices * kCluster + rank();
    const u32 line = place / pixels(), plane = line / lines();
    return {int(plane / planes()),
            {int(plane % planes()) * kSize.z, int(line % lines()) * kSize.y,
             int(place % pixels()) * kSize.x},
            {int(phase / kX.phases / kY.phases), int(phase / kX.phases % kY.phases),
             int(phase % kX.phases)},
            slice};
  }

  static CUPOLA_DEVICE u32 first_column(const Tile& tile) {
    return tile.slice % kAcross * Config::kColumns;
  }

  /// The result's row for a pixel of a layer of one of a tile's stacks, or -1 if it has none.
  CUPOLA_DEVICE Index row_of(const Tile& tile, int stack, int layer, int line, int pixel) const {
    constexpr int kLayers = Config::kLayers;
    const int z = tile.corner.z + (kIsVolume ? stack * kLayers + layer : 0);
    const int y = tile.corner.y + (kIsVolume ? line : (stack * 8 + line) * kLayers + layer);
    const int x = tile.corner.x + pixel;
    const auto [images, depth, height, width] = sizes_;
    if (!((tile.image < images) & (z < depth) & (y < height) & (x < width))) return -1;
    const Index plane = (Index{tile.image} * depth + z) * kZ.phases + tile.phase.z;
    return (((plane * height + y) * kY.phases + tile.phase.y) * width + x) * kX.phases +
           tile.phase.x;
  }

 private:
  CUPOLA_DEVICE u32 planes() const { return tiles_over(sizes_.depth, kSize.z); }
  CUPOLA_DEVICE u32 lines() const { return tiles_over(sizes_.height, kSize.y); }
  CUPOLA_DEVICE u32 pixels() const { return tiles_over(sizes_.width, kSize.x); }

  const Sizes sizes_;
  const TileScheduler<TileOrder{.cluster = kCluster}> scheduler_;
};

}  // namespace halo
