// What the kernels of one batch_prefill call receive.
#pragma once

#include "attention/tile_scheduler.h"

namespace fmha {

// The most attention kernels that one call may launch.
constexpr uint32_t kMaxSchedules = 3;

// The schedules are in the order of their kernels' launches.
struct CallArguments {
  PrefillParams params;
  Schedule schedules[kMaxSchedules];
  uint32_t schedule_count;
};

struct AttentionArguments : CallArguments {
  Schedule schedule;  // this kernel's
  // If this kernel plans the call, the blocks from this one on do the work of `plan_work`. Otherwise it is 0.
  uint32_t first_planner_block;
};

// Enough for each thread to write a few rows if all are padding, up to a full device.
FMHA_INLINE uint32_t padding_blocks(const PrefillParams& params) {
  return uint32_t(clamped<int64_t>(int64_t{params.batch.rows} * params.heads / 1024, 1, 256));
}

// One for each schedule, and those that write the padding rows.
FMHA_INLINE uint32_t planner_blocks(const CallArguments& call) {
  return call.schedule_count + padding_blocks(call.params);
}

}  // namespace fmha
