// The first launch of a call whose attention kernels cannot plan it themselves.
#pragma once

#include "attention/planner.h"

namespace fmha {

struct plan_work {
  using Arguments = CallArguments;
  static constexpr int kThreads = 256, kBlocksPerSm = 1, kSmemBytes = Planner<kThreads>::kScratchBytes;

  static FMHA_DEVICE void run(const Arguments& arguments, uint32_t block, SharedAddress smem) {
    Planner<kThreads>::plan_call(arguments, block, smem);
  }
};

}  // namespace fmha
