// One row of the tile table as a type, with the layout of K and V in shared memory.
#pragma once

#include "arch/tile_table.h"
#include "isa/isa.h"

namespace fmha {

using isa::GlobalAddress;
using isa::SharedAddress;

template <DType kElementType, int kBucket, TileKind kKind>
struct Tile {
  static constexpr DType kType = kElementType;
  static constexpr int kHeadSize = kBucket;
  static constexpr bool kGeneral = kKind == TileKind::general;
  static constexpr bool kSoftCap = kGeneral || kKind == TileKind::wgmma;

  static constexpr TileShape kShape = tile_shape(isa::kTarget, kBucket, kKind);
  static constexpr int kLanes = kShape.lanes, kThreads = kShape.threads(), kWaveRows = kShape.wave_rows;
  static constexpr int kRows = kShape.rows(), kStagingThreads = kShape.staging_threads();
  static constexpr int kKeys = kShape.keys, kStepKeys = kShape.step_keys;
  static constexpr bool kQueriesInShared = kShape.queries_in_shared;
  static constexpr int kSharedBytes = kShape.shared_bytes(kBucket);
  static_assert(kSharedBytes <= shared_bytes_limit(isa::kTarget), "too much shared memory");

  // K and V are each cut by channel into panels of [key][kPanelChunks]. Staging threads fill a panel
  // in address order, which is what gfx950's direct copies need and what no bank objects to.
  static constexpr int kPanelChunks = kShape.threads_per_key;
  static constexpr int kPanels = kHeadSize / kChunkChannels / kPanelChunks;
  static constexpr int kKeyBytes = kPanelChunks * kChunkBytes;
  static constexpr int kPanelBytes = kKeys * kKeyBytes;
  static constexpr int kValuesOffset = kPanels * kPanelBytes;  // V follows K
  static constexpr int kStageBytes = 2 * kValuesOffset;
  static constexpr int kQueriesOffset = kStages * kStageBytes;
  static constexpr int kSignalsOffset = kSharedBytes - kShape.signal_bytes();

  // Each key permutes its chunks, so that the lanes of an operand read fall on different banks.
  // The pattern repeats every 16 keys.
  static FMHA_DEVICE int swizzle(uint32_t key) {
    if constexpr (isa::kTarget == Target::gfx942) return key % 8;
    // With 64 banks two keys span them; keys 2 apart must also differ in the half that V reads take.
    if constexpr (isa::kTarget == Target::gfx950) return (key & 2) << 1 | (key >> 2 & 3);
    return key / 2 % 4;  // which is also wgmma's 64-byte swizzle
  }

  static FMHA_DEVICE int offset(uint32_t key, uint32_t chunk) {
    return chunk / kPanelChunks * kPanelBytes + key * kKeyBytes +
           (chunk % kPanelChunks ^ swizzle(key)) * kChunkBytes;
  }
};

}  // namespace fmha
