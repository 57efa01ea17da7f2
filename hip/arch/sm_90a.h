// Hopper: a warpgroup of four warps multiplies 64 rows at once, asynchronously, straight from shared
// memory. So the two products are started here and waited for by the pipeline.
#pragma once

#include "arch/sm_80.h"
#include "arch/wgmma_descriptor.h"

namespace fmha {

template <DType kType, int kBucket>
struct Arch<Tile<kType, kBucket, TileKind::wgmma>> : MmaLayout<Tile<kType, kBucket, TileKind::wgmma>> {
  using T = Tile<kType, kBucket, TileKind::wgmma>;
  using Layout = MmaLayout<T>;
  using typename Layout::Output;
  using typename Layout::Scores;

  static constexpr int kGroupThreads = 128, kGroupRows = 64;

  // Q lies in panels like K's.
  struct Queries {
    static constexpr int kPanelBytes = T::kRows * T::kKeyBytes;
    SharedAddress tile;

    FMHA_DEVICE explicit Queries(SharedAddress shared) : tile(shared + T::kQueriesOffset) {}

    // Opaque, or the descriptors of all steps would be kept, and overflow the uniform registers.
    FMHA_DEVICE uint64_t group_descriptor() const {
      const int group = isa::uniform(isa::opaque(isa::thread_index()) / kGroupThreads);
      return wgmma_descriptor((tile + group * kGroupRows * T::kKeyBytes).offset);
    }
  };

  static FMHA_DEVICE void set_queries(Queries& queries, int panel, const Words<4> (&rows)[2]) {
    const uint32_t warp = isa::thread_index() / T::kLanes, lane = isa::thread_index() % T::kLanes;
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int in_panel = T::offset(warp * T::kWaveRows + Layout::row_of(lane, row), Layout::part_of(lane));
      store(queries.tile + (panel * Queries::kPanelBytes + in_panel), rows[row]);
    }
  }

  struct Weights {
    Words<4> by_sixteen_keys[T::kKeys / 16];

    FMHA_DEVICE void set(const Scores& p) {
      FMHA_UNROLL
      for (int i = 0; i < T::kKeys / 16; ++i) by_sixteen_keys[i] = Layout::pack_weights(p, 0, 16 * i);
    }
  };

  static FMHA_DEVICE void start_scores(Scores& scores, const Queries& queries, SharedAddress stage) {
    const uint64_t q = queries.group_descriptor(), k = wgmma_descriptor(stage.offset);
    isa::fence_product_registers();
    isa::wgmma_shared<kType, T::kKeys, false>(q, k, scores.block[0]);
    FMHA_UNROLL
    for (int step = 1; step < kBucket / 16; ++step) {
      const int panel = step / 2, in_panel = step % 2 * 2 * kChunkBytes;
      isa::wgmma_shared<kType, T::kKeys, true>(advanced(q, panel * Queries::kPanelBytes + in_panel),
                                               advanced(k, panel * T::kPanelBytes + in_panel),
                                               scores.block[0]);
    }
    isa::commit_products();
  }

  static FMHA_DEVICE void start_values(Output& output, Weights& weights, SharedAddress stage) {
    constexpr int kColumns = smaller(kBucket, 128);
    const uint64_t v = wgmma_descriptor((stage + T::kValuesOffset).offset, T::kPanelBytes);
    pin(output);
    FMHA_UNROLL
    for (int i = 0; i < T::kKeys / 4; ++i) isa::pin(weights.by_sixteen_keys[i / 4].word[i % 4]);
    isa::fence_product_registers();
    FMHA_UNROLL
    for (int key = 0; key < T::kKeys; key += 16) {
      FMHA_UNROLL
      for (int channel = 0; channel < kBucket; channel += kColumns) {
        isa::wgmma_registers<kType, kColumns>(weights.by_sixteen_keys[key / 16],
                                              advanced(v, T::offset(key, channel / kChunkChannels)),
                                              output.block[0] + channel / 8);
      }
    }
    isa::commit_products();
  }

  // Waits until `result` is there. The `kPending` products started after its own may go on.
  template <int kPending, class Accumulators>
  static FMHA_DEVICE void finish(Accumulators& result) {
    isa::wait_for_products<kPending>();
    pin(result);
  }

 private:
  template <class Accumulators>
  static FMHA_DEVICE void pin(Accumulators& accumulators) {
    FMHA_UNROLL
    for (int i = 0; i < 2 * Accumulators::kColumns; ++i) isa::pin(accumulators.block[0][i / 4][i % 4]);
  }
};

}  // namespace fmha
