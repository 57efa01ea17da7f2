// The host's half of scheduling: which kernels a call takes, and bounds on their grids and scratch.
#pragma once

#include "arch/tile_table.h"
#include "core/device.h"
#include "core/schedule.h"

namespace fmha {

struct TilePlan {
  TileKind kind;
  Schedule schedule;  // without its pointers
  uint32_t blocks;
  int64_t partials_bytes;
};

struct CallPlan {
  int bucket;
  TilePlan small, large;
};

namespace detail {

// Soft cap aside.
inline bool is_plain(const PrefillParams& params) {
  const PagedCache& cache = params.cache;
  return !is_fp8(cache.k.type) && cache.k.is_linear() && !cache.k_descale.per_slot &&
         !cache.v_descale.per_slot && !params.alibi_slopes.data && !params.batch.mask_indptr.present;
}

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
  if (schedule.min_rows > schedule.max_rows) return 0;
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

inline TilePlan plan_tiles(const PrefillParams& params, const Device& device, int bucket, TileKind kind,
                           uint32_t min_rows, uint32_t max_rows) {
  // Below this many keys, writing and joining a partial result costs more than splitting gains.
  constexpr uint32_t kWorthwhileKeys = 256;
  const TileShape shape = tile_shape(*device.target, bucket, kind);

  Schedule schedule{};
  schedule.min_rows = min_rows;
  schedule.max_rows = max_rows;
  schedule.tile_rows = shape.rows();
  schedule.partial_rows = uint32_t(smaller<int64_t>(shape.rows(), all_packed_rows(params)));
  schedule.min_split_keys = params.num_splits > 0 ? shape.keys : kWorthwhileKeys;
  schedule.max_splits = most_splits(params, schedule);

  // One slot for each block that the device holds at once, so scratch never grows with the batch.
  const int64_t tiles = most_tiles(params, schedule), heads = params.cache.heads;
  const int64_t resident = device.compute_units * shape.blocks_per_unit / heads;
  if (schedule.max_splits > 1 && resident > 1)
    schedule.slots = uint32_t(smaller(resident, tiles * schedule.max_splits));

  return {kind, schedule, uint32_t((tiles + schedule.slots) * heads),
          schedule.slots * heads * schedule.partial_rows * partial_bytes(params.out.channels)};
}

}  // namespace detail

// A request's tile follows from its own rows alone, so its bits do not depend on the batch.
inline CallPlan plan_call(const PrefillParams& params, const Device& device) {
  const int bucket = head_size_bucket(larger(params.cache.k.channels, params.cache.v.channels));
  const bool plain = detail::is_plain(params), wgmma = plain && device.uses_wgmma;
  const TileKind small = plain && params.soft_cap == 0 ? TileKind::small : TileKind::general;
  const TileKind large = wgmma ? TileKind::wgmma : TileKind::large;
  const bool two_sizes = wgmma || (small == TileKind::small && has_large_tile(bucket));
  const uint32_t most = INT32_MAX,
                 boundary = two_sizes ? tile_shape(*device.target, bucket, small).rows() : most;
  return {bucket, detail::plan_tiles(params, device, bucket, small, 1, boundary),
          detail::plan_tiles(params, device, bucket, large, boundary + 1, most)};
}

}  // namespace fmha
