// What the kernels of one batch_prefill call receive.
#pragma once

#include "core/limits.h"
#include "core/schedule.h"

namespace fmha {

// Scratch that the planner fills, to be read in place of a slot that must not be: a row of zeros,
// then a row of what is NaN in both 16-bit types.
constexpr int kFillerRowBytes = 2 * kMaxHeadSize;
constexpr int kFillerBytes = 2 * kFillerRowBytes;
constexpr uint32_t kNanPair = 0x7FFF7FFF;

struct AttentionArguments {
  PrefillParams params;
  Schedule schedule;
  void* filler;
};

struct CallArguments {
  PrefillParams params;
  Schedule small, large;
  void* filler;
};

}  // namespace fmha
