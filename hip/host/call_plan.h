// The host's half of scheduling: bounds on the grid and the scratch of each kernel that a call takes.
#pragma once

#include "attention/arguments.h"
#include "host/selection.h"

namespace fmha {

struct KernelPlan {
  const KernelInfo* kernel;
  Schedule schedule;  // without its pointers
  uint32_t blocks;
  int64_t partials_bytes;
};

struct CallPlan {
  std::vector<KernelPlan> attention;  // in the order of their launches
  uint32_t combine_blocks = 0;

  // As in the kernels' symbols.
  std::vector<const char*> kernel_names() const {
    std::vector<const char*> names{"plan_work"};
    for (const KernelPlan& each : attention) names.push_back(each.kernel->name);
    if (combine_blocks > 0) names.push_back("combine_splits");
    return names;
  }
};

namespace detail {

inline int64_t all_packed_rows(const PrefillParams& params) {
  return int64_t{params.batch.rows} * params.group.value();
}

// The hints can only take splitting away, which is why a wrong one costs nothing but speed.
inline int64_t longest_split_request(const PrefillParams& params, const Schedule& schedule) {
  const int64_t hinted_rows = smaller<int64_t>(params.max_seqlen_q_hint, INT32_MAX) * params.group.value();
  if (hinted_rows > 0 && hinted_rows < schedule.min_rows) return 0;
  const int64_t capacity =
      smaller(params.batch.table_entries, kMaxKeysPerRequest) * params.cache.page_size.value();
  return params.max_seqlen_k_hint > 0 ? smaller(params.max_seqlen_k_hint, capacity) : capacity;
}

// The most tiles that the requests of `min_rows` to `max_rows` packed rows can have between them.
inline int64_t most_tiles(const PrefillParams& params, const Schedule& schedule) {
  const int64_t rows = all_packed_rows(params), tile_rows = schedule.tile_rows;
  const int64_t requests =
      smaller<int64_t>(params.batch.requests, rows / larger(schedule.min_rows, params.group.value()));
  if (requests == 0 || schedule.max_rows <= tile_rows) return requests;
  return (rows + requests * (tile_rows - 1)) / tile_rows;
}

inline uint32_t most_splits(const PrefillParams& params, const Schedule& schedule) {
  constexpr int64_t kMostSplits = 256;
  const int64_t asked =
      params.num_splits > 0 ? smaller<int64_t>(params.num_splits, kMostSplits) : kMostSplits;
  const int64_t useful = longest_split_request(params, schedule) / schedule.min_split_keys;
  return uint32_t(clamped<int64_t>(useful, 1, asked));
}

inline KernelPlan plan_kernel(const PrefillParams& params, const Device& device, Choice choice) {
  // Below this many keys, writing and joining a partial result costs more than splitting gains.
  constexpr uint32_t kWorthwhileKeys = 256;
  const KernelInfo& kernel = *choice.kernel;

  Schedule schedule{};
  schedule.min_rows = choice.min_rows;
  schedule.max_rows = choice.max_rows;
  schedule.tile_rows = kernel.rows;
  schedule.partial_rows = uint32_t(smaller<int64_t>(kernel.rows, all_packed_rows(params)));
  schedule.min_split_keys = params.num_splits > 0 ? kernel.keys : kWorthwhileKeys;
  schedule.max_splits = most_splits(params, schedule);

  // One partial tile for each block that the device holds at once, so scratch never grows with the batch.
  const int64_t tiles = most_tiles(params, schedule), heads = params.cache.heads;
  const int64_t resident = device.compute_units * kernel.blocks_per_sm / heads;
  if (schedule.max_splits > 1 && resident > 1)
    schedule.partial_tiles = uint32_t(smaller(resident, tiles * schedule.max_splits));

  return {&kernel, schedule, uint32_t((tiles + schedule.partial_tiles) * heads),
          schedule.partial_tiles * heads * schedule.partial_rows * partial_bytes(params.out.channels)};
}

}  // namespace detail

// Throws if no kernel covers the call. It leaves out the kernels for which the shapes allow no request.
inline CallPlan plan_call(const PrefillParams& params, const Device& device) {
  CallPlan plan;
  for (const Choice& choice : choose_kernels(params, device)) {
    const KernelPlan each = detail::plan_kernel(params, device, choice);
    if (each.blocks > 0) plan.attention.push_back(each);
    plan.combine_blocks += each.schedule.partial_tiles * params.cache.heads;
  }
  if (plan.attention.size() > kMaxSchedules)
    throw std::runtime_error("fmha: the call needs too many kernels");
  return plan;
}

}  // namespace fmha
