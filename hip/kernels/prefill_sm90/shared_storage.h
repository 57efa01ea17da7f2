// All that the three warpgroups of a Hopper block pass to each other, and its layout in shared memory.
#pragma once

#include "attention/tile_range.h"
#include "kernels/prefill_sm90/pipeline.h"

namespace fmha {

constexpr int kWarpgroupThreads = 128;

// The named barriers. Number 0 is that of the whole block.
constexpr int kFirstPingPongBarrier = 1, kFirstWarpgroupBarrier = 3;
constexpr int kProducerWarpgroup = 2;

FMHA_DEVICE void warpgroup_barrier(int warpgroup) {
  isa::wait_at_barrier<kWarpgroupThreads>(kFirstWarpgroupBarrier + warpgroup);
}

// The two consumer warpgroups start their MMAs in turn, so that one's softmax runs under the other's MMAs.
// Both must wait and arrive equally often.
class PingPong {
 public:
  FMHA_DEVICE explicit PingPong(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == 1) arrive();
  }

  FMHA_DEVICE void wait() const {
    isa::wait_at_barrier<2 * kWarpgroupThreads>(kFirstPingPongBarrier + warpgroup_);
  }
  FMHA_DEVICE void arrive() const {
    isa::arrive_at_barrier<2 * kWarpgroupThreads>(kFirstPingPongBarrier + 1 - warpgroup_);
  }

  // Leaves no barrier half full.
  FMHA_DEVICE void finish() const {
    if (warpgroup_ == 0) wait();
  }

 private:
  int warpgroup_;
};

// The producer reads an item's spans, and so only it can tell which keys the item has.
struct ClaimedItem {
  WorkItem work;
  SpannedKeys keys;
};

template <class Traits>
class SharedStorage {
  static constexpr int kKeyTileBytes = Traits::kAtomsK * Traits::kAtomBytes;
  static constexpr int kValueTileBytes = Traits::kAtomsV * Traits::kAtomBytes;
  static constexpr int kQueryTileBytes = Traits::kBlockM * Traits::kHeadDim * 2;
  static constexpr int kItemBytes = ceil_div<int>(sizeof(ClaimedItem), kVecBytes) * kVecBytes;
  static constexpr int kClaimsOffset = Traits::kTilesBytes + kItemBytes,
                       kScratchOffset = kClaimsOffset + 2 * kVecBytes;

  using PipelineK = Pipeline<Traits::kStages, kKeyTileBytes, 0, kScratchOffset + 4 * kVecBytes>;
  using PipelineV = Pipeline<Traits::kStagesV, kValueTileBytes, PipelineK::kEnd, PipelineK::kMbarriersEnd>;
  using PipelineQ = Pipeline<Traits::kStagesQ, kQueryTileBytes, PipelineV::kEnd, PipelineV::kMbarriersEnd>;
  using PipelineItems = Pipeline<1, kItemBytes, PipelineQ::kEnd, PipelineQ::kMbarriersEnd>;
  static_assert(PipelineItems::kEnd == kClaimsOffset && PipelineItems::kMbarriersEnd <= Traits::kSmemBytes);

 public:
  PipelineK k;
  PipelineV v;
  PipelineQ q;

  // All threads of the block construct it together.
  FMHA_DEVICE explicit SharedStorage(SharedAddress smem)
      : k(smem), v(smem), q(smem), items_(smem), claims_(smem + kClaimsOffset) {
    if (isa::thread_index() == 0) {
      k.initialize(kWarpgroupThreads, 2 * kWarpgroupThreads);
      v.initialize(kWarpgroupThreads, 2 * kWarpgroupThreads);
      q.initialize(kWarpgroupThreads, 2 * kWarpgroupThreads);
      items_.initialize(kWarpgroupThreads, 2 * kWarpgroupThreads);
    }
    isa::barrier();
  }

  // The producer's side. One thread asks for the number of the block's next item, and tells the others.
  FMHA_DEVICE uint32_t claim_item(GlobalAddress counter) {
    // Two words alternate, since a slow warp may not yet have read the last one.
    const SharedAddress claim = claims_ + claimed_++ % 2 * kVecBytes;
    if (leads_warpgroup()) store(claim, isa::fetch_and_increment(counter));
    warpgroup_barrier(kProducerWarpgroup);
    return isa::uniform(load<int>(claim));
  }

  FMHA_DEVICE SpannedKeys keys_of(const PrefillParams& params, const WorkItem& work) const {
    return keys_of_item<Traits, kWarpgroupThreads>(params, work, claims_ + (kScratchOffset - kClaimsOffset),
                                                   [] { warpgroup_barrier(kProducerWarpgroup); });
  }

  // An item without rows is the last.
  FMHA_DEVICE void send_item(const ClaimedItem& item) {
    const SharedAddress stage = items_.producer_acquire();
    if (leads_warpgroup()) {
      const auto words = bit_cast<ItemWords>(item);
      FMHA_UNROLL
      for (int i = 0; i < ItemWords::kCount; ++i) store(stage + i * 4, words.word[i]);
    }
    items_.producer_commit_stores();
  }

  // The consumers' side.
  FMHA_DEVICE ClaimedItem receive_item() {
    const SharedAddress stage = items_.consumer_wait();
    // Known to be uniform, the loops' counters and wgmma's descriptors stay in uniform registers.
    ItemWords words;
    FMHA_UNROLL
    for (int i = 0; i < ItemWords::kCount; ++i) words.word[i] = isa::uniform(load<int>(stage + i * 4));
    items_.consumer_release();
    return bit_cast<ClaimedItem>(words);
  }

 private:
  struct ItemWords {
    static constexpr int kCount = sizeof(ClaimedItem) / 4;
    int word[kCount];
  };

  static FMHA_DEVICE bool leads_warpgroup() { return isa::thread_index() % kWarpgroupThreads == 0; }

  PipelineItems items_;
  SharedAddress claims_;
  uint32_t claimed_ = 0;
};

}  // namespace fmha
