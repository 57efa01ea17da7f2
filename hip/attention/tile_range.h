// The tiles of keys that a block's main loop covers. With `key_indices`, they are tiles of the list of the
// block's one token.
#pragma once

#include "attention/row_spans.h"

namespace fmha {

// The key tiles of one work item, and the keys in them that any of its rows sees.
struct TileRange {
  KeyTiles tiles;
  uint32_t begin, end;
  VisibleKeys live;
};

template <class Traits>
FMHA_DEVICE bool has_key_lists(const PrefillParams& params) {
  return (Traits::kRequiredFeatures & kKeyLists) ||
         (Traits::kTakesKeyLists && isa::reloaded(params).key_lists.blocks.present);
}

// The keys that the work item's rows see. `kThreads` threads call this together, and `barrier()` is theirs.
// Each span is read once and shared through `scratch`, since the caller may be rewriting it, and warps that
// disagreed on the number of tiles would hang.
template <class Traits, int kThreads, class Barrier>
FMHA_DEVICE SpannedKeys keys_of_item(const PrefillParams& params, const WorkItem& work, SharedAddress scratch,
                                     Barrier barrier) {
  if (has_key_lists<Traits>(params))
    return {{0, 0, KeyList<GlobalAddress>::length(params, work.request)}, {}};
  const int first = query_row(params, work, 0).token, last = query_row(params, work, work.rows - 1).token;
  SpannedKeys keys{visible_to_any<Traits::kChunkEdges>(params.window, work.request, first, last), {}};
  if constexpr (Traits::kTakesKeySpans) {
    static_assert(Traits::kBlockM <= kThreads);
    if (!FMHA_RARELY(params.key_spans.firsts.present)) return keys;
    const uint32_t row = uint32_t(isa::thread_index()) % kThreads;
    const KeyRange span = read_span<GlobalAddress>(params, work.request, query_row(params, work, row).token);
    const bool matters = adds_keys(span, keys.hull), is_early = span.begin < keys.hull.begin;
    // Each warp gives the hull of its spans that start before the window, and that of the others.
    KeyRange early{}, late{};
    if (isa::any(matters)) {
      early = hull_across_lanes(span, matters & is_early);
      late = hull_across_lanes(span, matters & !is_early);
    }
    if (const uint32_t lane = row % Traits::kWarpSize; lane == 0) {
      store(scratch + row / Traits::kWarpSize * kVecBytes,
            Words<4>{early.begin, early.end, late.begin, late.end});
    }
    barrier();
    FMHA_NO_UNROLL
    for (int each = 0; each < 2 * ceil_div(Traits::kBlockM, Traits::kWarpSize); ++each)
      keys.add(bit_cast<KeyRange>(load<Words<2>>(scratch + each * sizeof(KeyRange))));
    barrier();
    return uniform_words(keys);
  }
  return keys;
}

// The work item's split of the tiles that hold those keys.
template <class Traits>
FMHA_DEVICE TileRange split_of(SpannedKeys keys, const WorkItem& work, uint32_t tile_keys) {
  // A second jump would cost every tile of every call registers and instructions. So a kernel that takes no
  // sinks beside spans jumps over the gap as if the keys before it were sinks, and starts at the first of
  // them.
  constexpr bool kJumpsTwice = Traits::kFeatures & kSpansWithSinks;
  const VisibleKeys& hull = keys.hull;
  const bool as_sinks = !kJumpsTwice && !keys.gap.is_empty();
  const KeyTiles tiles(as_sinks ? VisibleKeys{keys.gap.begin, keys.gap.end, hull.end} : hull, tile_keys,
                       kJumpsTwice ? keys.gap : KeyRange{});
  const uint32_t first = as_sinks ? hull.begin / tile_keys : 0;

  const uint32_t each = (tiles.count() - first) / work.splits, spare = (tiles.count() - first) % work.splits;
  const uint32_t begin = first + work.split * each + smaller(work.split, spare);
  const uint32_t end = begin + each + (work.split < spare);
  // The tile after the last is loaded like any other; this makes it cost no traffic.
  return {tiles, begin, end, end < tiles.count() ? hull.before(tiles.first_key(end)) : hull};
}

// All threads of the block call this together, before they use their shared memory.
template <class Traits>
FMHA_DEVICE TileRange tile_range(const PrefillParams& params, const WorkItem& work, uint32_t tile_keys,
                                 SharedAddress smem) {
  return split_of<Traits>(keys_of_item<Traits, Traits::kThreads>(params, work, smem, [] { isa::barrier(); }),
                          work, tile_keys);
}

}  // namespace fmha
