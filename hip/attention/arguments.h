// What the kernels of one batch_prefill call receive.
#pragma once

#include "attention/schedule.h"
#include "core/limits.h"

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

// The most attention kernels that one call may launch.
constexpr uint32_t kMaxSchedules = 4;

struct CallArguments {
  PrefillParams params;
  Schedule schedules[kMaxSchedules];
  uint32_t schedule_count;
  void* filler;
};

}  // namespace fmha
