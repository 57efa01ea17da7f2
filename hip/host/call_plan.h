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
  bool launches_planner = true;  // unless the first attention kernel plans the call

  // Whether a later launch reads the schedule of that attention kernel.
  bool needs_records(size_t index) const {
    return launches_planner || index > 0 || attention[index].schedule.partial_tiles > 0;
  }

  // As in the kernels' symbols.
  std::vector<const char*> kernel_names() const {
    std::vector<const char*> names;
    if (launches_planner) names.push_back("plan_work");
    for (const KernelPlan& each : attention) names.push_back(each.kernel->name);
    if (combine_blocks > 0) names.push_back("combine_splits");
    return names;
  }
};

namespace detail {

// The hint can only take splitting away, which is why a wrong one costs nothing but speed.
inline int64_t longest_request(const PrefillParams& params) {
  if (params.key_lists.blocks.present) return int64_t{params.key_lists.entries} * params.key_lists.block_size;
  const int64_t capacity =
      smaller(params.batch.table_entries, kMaxKeysPerRequest) * params.cache.page_size.value();
  return params.max_seqlen_k_hint > 0 ? smaller(params.max_seqlen_k_hint, capacity) : capacity;
}

inline int64_t most_requests(const PrefillParams& params, const Schedule& schedule) {
  const uint32_t least_rows = larger(schedule.min_rows, params.group.value());
  if (least_rows > schedule.max_rows) return 0;
  return smaller<int64_t>(params.batch.requests, all_packed_rows(params) / least_rows);
}

// The most tiles that the requests of `min_rows` to `max_rows` packed rows can have between them.
inline int64_t most_tiles(const PrefillParams& params, const Schedule& schedule) {
  const int64_t rows = all_packed_rows(params), tile_rows = schedule.tile_rows;
  const int64_t requests = most_requests(params, schedule);
  if (requests == 0 || schedule.max_rows <= tile_rows) return requests;
  const int64_t a_token_each = params.batch.rows * ceil_div<int64_t>(params.group.value(), tile_rows);
  return smaller((rows + requests * (tile_rows - 1)) / tile_rows, a_token_each);
}

// The blocks that the device holds at once. A kernel's registers leave room for `blocks_per_sm`, but its
// shared memory may not.
inline int64_t resident_blocks(const KernelInfo& kernel, const Device& device) {
  const int block_bytes = kernel.smem_bytes + info_of(*device.target).reserved_smem_bytes;
  return device.compute_units * clamped(device.shared_bytes_per_sm / block_bytes, 1, kernel.blocks_per_sm);
}

// A device runs a grid in rounds of `resident` blocks, and waits for the last round however empty that is.
// This finds the fewest rounds that like requests, each cut into as many splits as fit, fill well enough. It
// takes eleven at the most, for blocks that are just over five rounds and are each cut in two.
inline int64_t rounds_to_fill(int64_t unsplit_blocks, int64_t resident, int64_t max_splits) {
  constexpr int64_t kFullPercent = 85;
  for (int64_t rounds = 1;; ++rounds) {
    const int64_t blocks = unsplit_blocks * larger<int64_t>(rounds * resident / unsplit_blocks, 1);
    if (100 * blocks >= kFullPercent * ceil_div(blocks, resident) * resident) return rounds;
    if ((rounds + 1) * resident / unsplit_blocks > max_splits) return rounds;  // no work to fill another
  }
}

inline uint32_t most_splits(const PrefillParams& params, const Schedule& schedule) {
  constexpr int64_t kMostSplits = 256;
  const int64_t asked =
      params.num_splits > 0 ? smaller<int64_t>(params.num_splits, kMostSplits) : kMostSplits;
  const int64_t useful = longest_request(params) / schedule.min_split_keys;
  return uint32_t(clamped<int64_t>(useful, 1, asked));
}

// A token's list is its own, so a tile then has a whole share of one token's heads.
inline uint32_t rows_of_a_tile(const PrefillParams& params, const KernelInfo& kernel) {
  uint32_t rows = kernel.block_m;
  while (params.key_lists.blocks.present && params.group.value() % rows != 0) --rows;
  return rows;
}

inline KernelPlan plan_kernel(const PrefillParams& params, const Device& device, Choice choice) {
  const KernelInfo& kernel = *choice.kernel;
  const bool decodes = kernel.max_rows <= uint32_t(kernel.block_m);
  const bool listed = params.key_lists.blocks.present;
  // Below this many keys, writing and joining a partial result costs more than splitting gains.
  const uint32_t worthwhile_keys = decodes && kernel.head_dim_v <= 256 ? larger(kernel.block_n, 128) : 256;

  Schedule schedule{};
  schedule.min_rows = choice.min_rows;
  schedule.max_rows = choice.max_rows;
  schedule.tile_rows = rows_of_a_tile(params, kernel);
  schedule.partial_rows = uint32_t(smaller<int64_t>(schedule.tile_rows, all_packed_rows(params)));
  schedule.min_split_keys = params.num_splits > 0 ? kernel.block_n : worthwhile_keys;
  schedule.max_splits = most_splits(params, schedule);

  // A partial tile for each block of a few rounds, so scratch never grows with the batch. Only the tiles of
  // decode are all alike, and small enough for more than one round.
  const int64_t tiles = most_tiles(params, schedule), heads = params.cache.heads;
  const int64_t resident = resident_blocks(kernel, device);
  const int64_t like_tiles = listed ? tiles : most_requests(params, schedule);
  const int64_t rounds =
      decodes && tiles > 0 ? rounds_to_fill(like_tiles * heads, resident, schedule.max_splits) : 1;
  const int64_t room = rounds * resident / heads;
  // If like requests fill the device unsplit, splits would only even out their lengths. For short requests
  // that is not worth a launch.
  constexpr int64_t kShortRequestKeys = 1024;
  if (decodes && params.num_splits == 0 && room < 2 * like_tiles &&
      longest_request(params) <= kShortRequestKeys)
    schedule.max_splits = 1;
  if (schedule.max_splits > 1 && room > 1)
    schedule.partial_tiles = uint32_t(smaller(room, tiles * schedule.max_splits));

  return {&kernel, schedule, uint32_t((tiles + schedule.partial_tiles) * heads),
          schedule.partial_tiles * heads * schedule.partial_rows * partial_bytes(params.out.channels)};
}

}  // namespace detail

// Throws if no kernel covers the call. It leaves out the kernels for which the shapes allow no request.
inline CallPlan plan_call(const PrefillParams& params, const Device& device) {
  CallPlan plan;
  for (const Choice& choice : choose_kernels(params, device)) {
    KernelPlan each = detail::plan_kernel(params, device, choice);
    if (each.kernel->persistent)
      each.blocks = smaller<int64_t>(each.blocks, detail::resident_blocks(*each.kernel, device));
    if (each.blocks > 0) plan.attention.push_back(each);
    plan.combine_blocks += each.schedule.partial_tiles * params.cache.heads;
  }
  if (plan.attention.size() > kMaxSchedules)
    throw std::runtime_error("fmha: the call needs too many kernels");
  plan.launches_planner =
      plan.attention.empty() || params.batch.requests > plan.attention[0].kernel->most_planned_requests;
  return plan;
}

}  // namespace fmha
