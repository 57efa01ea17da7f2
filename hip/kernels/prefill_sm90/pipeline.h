// Stages of shared memory between a producer and its consumers, as in CUTLASS. Each stage has an mbarrier
// that says when it is full and one that says when it is empty. Every thread has a Pipeline of its own, and
// goes through all stages.
#pragma once

#include "arch/kernel_traits.h"

namespace fmha {

// The stages start at byte `kOffset` of the block's shared memory.
template <int kStages, int kStageBytes, int kOffset, int kMbarriersOffset>
class Pipeline {
 public:
  static constexpr int kEnd = kOffset + kStages * kStageBytes;
  static constexpr int kMbarriersEnd = kMbarriersOffset + 16 * kStages;

  FMHA_DEVICE explicit Pipeline(SharedAddress smem) : smem_(smem) {}

  // One thread calls this, before a barrier of the block.
  FMHA_DEVICE void initialize(int producers, int consumers) const {
    for (int stage = 0; stage < kStages; ++stage) {
      isa::init_mbarrier(full(stage), producers);
      isa::init_mbarrier(empty(stage), consumers);
    }
  }

  // The first time round it waits for the phase before the first, which counts as complete.
  FMHA_DEVICE SharedAddress producer_acquire() const {
    isa::wait_for_phase(empty(stage_), phase_ ^ 1);
    return stage();
  }

  FMHA_DEVICE void producer_commit_stores() {
    isa::arrive(full(stage_));
    advance();
  }

  // This returns at once. The stage is full when the copies have landed.
  FMHA_DEVICE void producer_commit_copies() {
    isa::arrive_after_copies(full(stage_));
    advance();
  }

  FMHA_DEVICE SharedAddress consumer_wait() const {
    isa::wait_for_phase(full(stage_), phase_);
    return stage();
  }

  FMHA_DEVICE void consumer_release() {
    isa::arrive(empty(stage_));
    advance();
  }

  FMHA_DEVICE void consumer_skip() {
    consumer_wait();
    consumer_release();
  }

  // The one that was acquired or waited for.
  FMHA_DEVICE SharedAddress stage() const { return smem_ + (kOffset + stage_ * kStageBytes); }

 private:
  FMHA_DEVICE void advance() {
    const bool wraps = stage_ == kStages - 1;
    stage_ = wraps ? 0 : stage_ + 1;
    phase_ ^= wraps;
  }

  FMHA_DEVICE SharedAddress full(int stage) const { return smem_ + (kMbarriersOffset + 16 * stage); }
  FMHA_DEVICE SharedAddress empty(int stage) const { return full(stage) + 8; }

  SharedAddress smem_;
  int stage_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace fmha
