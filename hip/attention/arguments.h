// What the kernels of one batch_prefill call receive.
#pragma once

#include "attention/tile_scheduler.h"

namespace fmha {

// Scratch that the planner fills, to be read instead of a slot that must not be: a row of zeros,
// then a row in which each word holds a NaN, whatever type it is read as. Kernels for heads of over 256
// channels read only its first vector.
constexpr int kFillerRowBytes = 2 * 256;
constexpr int kFillerBytes = 2 * kFillerRowBytes;
constexpr uint32_t kNanInAnyType = 0x7FFF7F80;
constexpr uint32_t kNanPair = 0x7FFF7FFF;  // of either 16-bit type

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
