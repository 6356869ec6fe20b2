#pragma once

// A second, pointwise layer in gemm/persistent.cuh, on results that are stored too. It takes them
// from the registers, which spares reading them back. A warpgroup must have 64 whole rows, of
// 16-bit floats or of eight-bit integers.
//
// The layer's weights stay in shared memory. Their depth is in the order of the first layer's sums.

#include "gemm/persistent_store.cuh"

namespace persistent {

struct NoLayer {
  CUPOLA_DEVICE void prefetch() const {}
};

template <class Layer, class Shared>
CUPOLA_DEVICE void fetch_relay(const Layer& layer, Shared& shared, const Barrier& landed) {
  using Config = typename Layer::Config;
  CUPOLA_UNROLL for (int step = 0; step < Config::kSteps; ++step) {
    layer.filter.template copy<false>(
        shared_address(&shared.relay_weights[step]),
        {step * kStepChannels<typename Config::Atom::Right>, 0, 0, 0, 0}, landed);
  }
}

/// finish(keep) is the first layer's PanelStore::finish().
template <class Layer, class Shared, class Index, class Finish>
CUPOLA_DEVICE void relay(const Layer& layer, Shared& shared, const Sizes<Index>& sizes,
                         const Place& corner, u32 warp, Finish finish) {
  using Config = typename Layer::Config;
  constexpr int kFragments = Config::kDepth / Config::Atom::kDepth, kPairs = kStepChunks / 2;
  FragmentA left[kFragments];
  finish([&](int, int panel, const auto& values) {
    constexpr int kWords = sizeof(values) / 4;
    CUPOLA_UNROLL for (int word = 0; word < kWords; ++word) {
      left[(panel * kWords + word) / 4].at[word % 4] = values[word % 2][word / 8].at[word / 2 % 4];
    }
  });

  PanelStore<Layer> results(layer, sizes, shared.relay_panels[warp]);
  results.move_to(corner);
  typename PanelStore<Layer>::WarpSums sums = {};
  const u64 right = describe_matrix<128>(shared_address(&shared.relay_weights));
  pin(left);
  start_wgmmas(sums, [&] {
    CUPOLA_UNROLL for (int k = 0; k < kFragments; ++k) {
      Config::wgmma(sums, left[k],
                    right + k / kPairs * Config::kColumns * kStepChunks + k % kPairs * 2);
    }
  });
  wait_for_wgmmas<0>(sums);
  results.finish(sums, kKeepNothing);
}

}  // namespace persistent
