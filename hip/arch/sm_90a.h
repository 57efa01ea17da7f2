// Hopper: a warpgroup of four warps multiplies 64 rows at once, asynchronously, straight from shared
// memory. So the two MMAs are started here and waited for by the main loop.
#pragma once

#include "arch/sm_80.h"
#include "arch/wgmma_descriptor.h"

namespace fmha {

template <class T>
struct Wgmma : MmaLayout<T> {
  using Layout = MmaLayout<T>;
  using typename Layout::Output;
  using typename Layout::Scores;

  static constexpr int kGroupThreads = 128, kGroupRows = 64;

  // Q lies in strips like K's.
  struct Queries {
    static constexpr int kStripBytes = T::kRows * T::kKeyBytes;
    SharedAddress tile;

    FMHA_DEVICE explicit Queries(SharedAddress shared) : tile(shared + T::kQueriesOffset) {}

    // Opaque, or the descriptors of all steps would be kept, and overflow the uniform registers.
    FMHA_DEVICE uint64_t group_descriptor() const {
      const int group = isa::uniform(isa::opaque(isa::thread_index()) / kGroupThreads);
      return wgmma_descriptor((tile + group * kGroupRows * T::kKeyBytes).offset);
    }
  };

  static FMHA_DEVICE void set_queries(Queries& queries, int strip, const Words<4> (&rows)[2]) {
    const uint32_t warp = isa::thread_index() / T::kLanes, lane = isa::thread_index() % T::kLanes;
    FMHA_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int in_strip = T::offset(warp * T::kWarpRows + Layout::row_of(lane, row), Layout::part_of(lane));
      store(queries.tile + (strip * Queries::kStripBytes + in_strip), rows[row]);
    }
  }

  struct Probabilities {
    Words<4> by_sixteen_keys[T::kKeys / 16];

    FMHA_DEVICE void set(const Scores& p) {
      FMHA_UNROLL
      for (int i = 0; i < T::kKeys / 16; ++i) by_sixteen_keys[i] = Layout::pack_probabilities(p, 0, 16 * i);
    }
  };

  static FMHA_DEVICE void start_scores(Scores& scores, const Queries& queries, SharedAddress stage) {
    const uint64_t q = queries.group_descriptor(), k = wgmma_descriptor(stage.offset);
    isa::wgmma_fence();
    isa::wgmma_shared<T::kType, T::kKeys, false>(q, k, scores.block[0]);
    FMHA_UNROLL
    for (int step = 1; step < T::kHeadSize / 16; ++step) {
      const int strip = step / 2, in_strip = step % 2 * 2 * kPacketBytes;
      isa::wgmma_shared<T::kType, T::kKeys, true>(advanced(q, strip * Queries::kStripBytes + in_strip),
                                                  advanced(k, strip * T::kStripBytes + in_strip),
                                                  scores.block[0]);
    }
    isa::wgmma_commit();
  }

  static FMHA_DEVICE void start_values(Output& output, Probabilities& probabilities, SharedAddress stage) {
    constexpr int kColumns = smaller(T::kValueHeadSize, 128);
    const uint64_t v = wgmma_descriptor((stage + T::kValuesOffset).offset, T::kStripBytes);
    pin(output);
    FMHA_UNROLL
    for (int i = 0; i < T::kKeys / 4; ++i) isa::pin(probabilities.by_sixteen_keys[i / 4].word[i % 4]);
    isa::wgmma_fence();
    FMHA_UNROLL
    for (int key = 0; key < T::kKeys; key += 16) {
      FMHA_UNROLL
      for (int channel = 0; channel < T::kValueHeadSize; channel += kColumns) {
        isa::wgmma_registers<T::kType, kColumns>(probabilities.by_sixteen_keys[key / 16],
                                                 advanced(v, T::offset(key, channel / kPacketChannels)),
                                                 output.block[0] + channel / 8);
      }
    }
    isa::wgmma_commit();
  }

  // Waits until `result` is there. The `kPending` MMAs started after its own may go on.
  template <int kPending, class Accumulators>
  static FMHA_DEVICE void finish(Accumulators& result) {
    isa::wgmma_wait<kPending>();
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
