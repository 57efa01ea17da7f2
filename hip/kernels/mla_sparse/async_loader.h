// Copies the keys of a 16-bit linear cache, with V inside them, into two stages of shared memory. The next
// tile's copies start before the wait for this one's, so some are always in flight.
#pragma once

#include "kernels/mla_sparse/gather.h"

namespace fmha {

template <class Traits>
class AsyncGatherLoader {
  using Passes = GatherPasses<Traits>;
  using Copy = AsyncCopy<Traits>;
  static_assert(Traits::kStages == 2 && Traits::kBlockN == Traits::kStepN);
  static_assert(!Traits::CacheFormat::kMayBeQuantized && !Traits::kTakesVectorizedCache && Traits::kVInsideK,
                "these need RegisterGatherLoader");
  static_assert(Traits::kHeadDim / kVecElems % Passes::kKeyThreads == 0);

 public:
  FMHA_DEVICE AsyncGatherLoader(const KvSource&, const KeyGather<Traits>& gather, SharedAddress smem)
      : smem_(smem) {
    start(gather.next());
  }

  // Returns the stage of the current tile. It needs a barrier before and after it.
  FMHA_DEVICE SharedAddress load_k(const KeyGather<Traits>& gather, int) {
    const SharedAddress arriving = smem_ + offset_;
    offset_ = Traits::kStepN * Traits::kKeyPitch - offset_;
    start(gather.next());
    Copy::wait_for_previous_group();
    return arriving;
  }

  // The tile after the last has been started like any other.
  FMHA_DEVICE void finish() const { Copy::wait_for_all(); }

 private:
  FMHA_DEVICE void start(const GatheredKey& found) const {
    FMHA_UNROLL
    for (int pass = 0; pass < Passes::kCount; ++pass) {
      const int key = Passes::key(pass), own = Passes::first_vec() * kVecBytes;
      const GatheredRow row = found.k.of_lane(key);
      const GlobalAddress source = Copy::as_base(row.address + own);
      const SharedAddress destination = smem_ + (offset_ + key * Traits::kKeyPitch + own);
      FMHA_UNROLL
      for (int byte = 0; byte < 2 * Traits::kHeadDim; byte += Passes::kKeyThreads * kVecBytes) {
        const bool in_head = uint32_t(own + byte) < row.bytes;
        Copy::start(destination + byte, source + byte, in_head);
      }
    }
    Copy::commit();
  }

  SharedAddress smem_;
  int offset_ = 0;  // of the stage that was started last
};

}  // namespace fmha
