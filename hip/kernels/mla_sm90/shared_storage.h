// All that the three warpgroups of a wide-head block pass to each other, and its layout in shared memory.
#pragma once

#include "attention/softmax.h"
#include "kernels/prefill_sm90/shared_storage.h"

namespace fmha {

template <class Traits>
class WideHeadStorage {
  using Probabilities = typename MmaOf<Traits>::Probabilities;
  static constexpr int kVecs = sizeof(Probabilities) / kVecBytes, kPitch = kWarpgroupThreads * kVecBytes;
  static constexpr int kKeyTileBytes = Traits::kAtomsK * Traits::kAtomBytes;
  static constexpr int kValueTileBytes = Traits::kVInsideK ? 0 : Traits::kAtomsV * Traits::kAtomBytes;
  static_assert(Traits::kBlockM == Traits::kBlockN, "Q is as large as a tile of K");

  using PipelineQ = Pipeline<1, kKeyTileBytes, 0, Traits::kSmemBytes - 128>;
  using PipelineK = Pipeline<Traits::kStages, kKeyTileBytes, PipelineQ::kEnd, PipelineQ::kMbarriersEnd>;
  using PipelineV = Pipeline<1, kValueTileBytes, PipelineK::kEnd, PipelineK::kMbarriersEnd>;
  using PipelineP = Pipeline<1, (kVecs + 1) * kPitch, PipelineV::kEnd, PipelineV::kMbarriersEnd>;
  using PipelineKeys = Pipeline<2, Traits::kBlockN * 4, PipelineP::kEnd, PipelineP::kMbarriersEnd>;
  static_assert(PipelineKeys::kEnd <= Traits::kSmemBytes - 128 &&
                PipelineKeys::kMbarriersEnd <= Traits::kSmemBytes);

 public:
  PipelineQ q;
  PipelineK k;
  PipelineV v;        // unless it lies inside K
  PipelineKeys keys;  // which key each row of the tile is, or kNoKey

  // All threads of the block construct it together.
  FMHA_DEVICE explicit WideHeadStorage(SharedAddress smem) : q(smem), k(smem), v(smem), keys(smem), p_(smem) {
    if (isa::thread_index() == 0) {
      q.initialize(kWarpgroupThreads, kWarpgroupThreads);
      k.initialize(kWarpgroupThreads, (Traits::kVInsideK ? 2 : 1) * kWarpgroupThreads);
      v.initialize(kWarpgroupThreads, 2 * kWarpgroupThreads);
      keys.initialize(kWarpgroupThreads, kWarpgroupThreads);
      p_.initialize(kWarpgroupThreads, kWarpgroupThreads);
    }
    isa::barrier();
  }

  // Both consumers hold a fragment alike, so P and the rows' states go from thread to thread.

  FMHA_DEVICE void send(const Probabilities& probabilities, const Softmax<Traits>& softmax) {
    const SharedAddress own = p_.producer_acquire() + own_offset();
    FMHA_UNROLL
    for (int i = 0; i < kVecs; ++i) store(own + i * kPitch, probabilities.by_sixteen_keys[i]);
    store(own + kVecs * kPitch, bit_cast<Words<4>>(States{softmax.state(0), softmax.state(1)}));
    p_.producer_commit_stores();
  }

  FMHA_DEVICE auto receive(Probabilities& probabilities, Softmax<Traits>& softmax) {
    const SharedAddress own = p_.consumer_wait() + own_offset();
    FMHA_UNROLL
    for (int i = 0; i < kVecs; ++i) probabilities.by_sixteen_keys[i] = load<Words<4>>(own + i * kPitch);
    const auto states = bit_cast<States>(load<Words<4>>(own + kVecs * kPitch));
    p_.consumer_release();
    typename Softmax<Traits>::Rescale rescale{};
    softmax.follow(0, states.first, rescale);
    softmax.follow(1, states.second, rescale);
    return rescale;
  }

 private:
  struct States {
    SoftmaxState first, second;
  };

  static FMHA_DEVICE int own_offset() {
    return uint32_t(isa::thread_index()) % kWarpgroupThreads * kVecBytes;
  }

  PipelineP p_;
};

}  // namespace fmha
