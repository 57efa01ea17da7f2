// The stages between a producer and its consumers, with the mbarriers that hand each back and forth.
#pragma once

#include "arch/tile.h"

namespace fmha {

template <class Tile>
class Ring {
 public:
  // All threads of the block construct it together.
  FMHA_DEVICE Ring(SharedAddress shared, int consumers) : shared_(shared) {
    if (isa::thread_index() == 0) {
      isa::init_mbarrier(queries_written(), consumers);
      for (int turn = 0; turn < kStages; ++turn) {
        isa::init_mbarrier(filled(turn), Tile::kLoaderThreads);
        isa::init_mbarrier(emptied(turn), consumers);
      }
    }
    isa::barrier();
  }

  // The producer's side. Turns count from 0.
  FMHA_DEVICE SharedAddress wait_until_empty(uint32_t turn) const {
    if (turn >= kStages) isa::wait_for_phase(emptied(turn), (turn / kStages - 1) % 2);
    return stage(turn);
  }

  FMHA_DEVICE void publish(uint32_t turn) const { publish_at(filled(turn)); }

  // The consumers' side.
  FMHA_DEVICE SharedAddress wait_until_full(uint32_t turn) const {
    isa::wait_for_phase(filled(turn), turn / kStages % 2);
    return stage(turn);
  }

  FMHA_DEVICE void release(uint32_t turn) const { isa::arrive(emptied(turn)); }

  FMHA_DEVICE void share_queries() const {
    publish_at(queries_written());
    isa::wait_for_phase(queries_written(), 0);
  }

 private:
  static constexpr int kStages = Tile::kStages;

  static FMHA_DEVICE void publish_at(SharedAddress mbarrier) {
    isa::fence_async_proxy();
    isa::arrive(mbarrier);
  }

  FMHA_DEVICE SharedAddress stage(uint32_t turn) const {
    return shared_ + turn % kStages * Tile::kStageBytes;
  }
  FMHA_DEVICE SharedAddress mbarrier(int index) const {
    return shared_ + (Tile::kMbarriersOffset + 8 * index);
  }
  FMHA_DEVICE SharedAddress filled(uint32_t turn) const { return mbarrier(turn % kStages); }
  FMHA_DEVICE SharedAddress emptied(uint32_t turn) const { return mbarrier(kStages + turn % kStages); }
  FMHA_DEVICE SharedAddress queries_written() const { return mbarrier(2 * kStages); }

  SharedAddress shared_;
};

}  // namespace fmha
