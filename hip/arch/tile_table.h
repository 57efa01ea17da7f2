// The one table of tile sizes. The host reads it at run time, the kernels at compile time.
#pragma once

#include "core/basics.h"
#include "core/target.h"

namespace fmha {

// `large` and `small` are the plain kernels, for long and short queries. `general` also takes what
// they leave out: FP8, the vectorized layout, descales per slot, soft cap, ALiBi and custom masks.
// `wgmma` is Hopper's kernel for long queries: the plain path, and soft cap.
enum class TileKind { large, small, general, wgmma };

// A chunk is the eight 16-bit channels that one 16-byte access moves.
constexpr int kChunkChannels = 8;
constexpr int kChunkBytes = 16;

constexpr int kStages = 2;

struct TileShape {
  int lanes, waves, wave_rows;
  int keys;             // staged at a time
  int step_keys;        // multiplied at a time; a wave skips the steps that its rows cannot see
  int threads_per_key;  // while staging
  int blocks_per_unit;  // that the registers must leave room for
  bool queries_in_shared;
  int producer_waves = 0;  // further waves that do all the staging, and nothing else

  constexpr int threads() const { return lanes * (waves + producer_waves); }
  constexpr int staging_threads() const { return lanes * (producer_waves ? producer_waves : waves); }
  constexpr int rows() const { return waves * wave_rows; }
  constexpr int signal_bytes() const { return producer_waves ? 64 : 0; }

  constexpr int shared_bytes(int head_size) const {
    return (kStages * 2 * keys + (queries_in_shared ? rows() : 0)) * head_size * 2 + signal_bytes();
  }
};

// Head sizes round up to 64, 128 or 256. At 256 the accumulators leave no room for a large tile.
constexpr int head_size_bucket(int head_size) { return head_size <= 64 ? 64 : head_size <= 128 ? 128 : 256; }
constexpr bool has_large_tile(int bucket) { return bucket <= 128; }

constexpr TileShape tile_shape(Target target, int bucket, TileKind kind) {
  const bool amd = target == Target::gfx942 || target == Target::gfx950;
  const bool large = kind == TileKind::large, wide = bucket == 256;
  const int wgmma_keys = wide ? 64 : 128;
  // clang-format off
  //                                            lanes waves rows keys        step        per key blocks    Q in shared
  if (large && target == Target::gfx942) return {64,  8,    32,  64,         32,         8, 1,            false};
  if (large && target == Target::gfx950) return {64,  8,    32,  64,         64,         8, 1,            false};
  if (amd)                               return {64,  4,    32,  32,         32,         8, wide ? 1 : 2, false};
  if (large && bucket == 64)             return {32,  4,    32,  64,         32,         4, 2,            false};
  if (large)                             return {32,  4,    32,  32,         32,         4, 2,            true};
  if (kind == TileKind::wgmma)           return {32,  8,    16,  wgmma_keys, wgmma_keys, 4, 1,            true, 4};
  return                                        {32,  4,    16,  32,         32,         4, 2,            wide};
  // clang-format on
}

// For sm_80 this is the least among the GPUs that it stands for: compute capabilities 8.6, 8.9 and 12.0.
constexpr int shared_bytes_limit(Target target) {
  constexpr int kKibibytes[] = {64, 160, 99, 227};
  return kKibibytes[int(target)] * 1024;
}

}  // namespace fmha
