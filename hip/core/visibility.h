// Which keys the window and the chunk let a row see, and the tiles that cover them.
#pragma once

#include "core/request.h"

namespace fmha {

// The keys [begin, end).
struct KeyRange {
  uint32_t begin, end;

  FMHA_INLINE bool is_empty() const { return begin >= end; }
  FMHA_INLINE bool contains(uint32_t key) const { return (key >= begin) & (key < end); }
};

// The keys [0, sink_end) and [begin, end).
struct VisibleKeys {
  uint32_t sink_end, begin, end;

  FMHA_INLINE bool contains(uint32_t key) const { return (key < end) & ((key >= begin) | (key < sink_end)); }

  FMHA_INLINE VisibleKeys before(uint32_t key) const {
    return {smaller(sink_end, key), smaller(begin, key), smaller(end, key)};
  }

  // Grown to take in a span, and any keys that lie between.
  FMHA_INLINE VisibleKeys reaching(KeyRange span) const {
    if (span.is_empty()) return *this;
    if (begin == end) return {sink_end, span.begin, larger(span.end, sink_end)};
    return {sink_end, smaller(begin, span.begin), larger(end, span.end)};
  }

  // These two are about the keys [first, first + count).
  FMHA_INLINE bool covers(uint32_t first, uint32_t count) const {
    return first + count <= end && (first >= begin || first + count <= sink_end);
  }

  FMHA_INLINE bool overlaps(uint32_t first, uint32_t count) const {
    return first < sink_end || larger(first, begin) < smaller(first + count, end);
  }

  // Bit i says whether key first + i is visible.
  FMHA_INLINE uint64_t bits(uint32_t first) const {
    const auto below = [first](uint32_t bound) {
      const uint32_t count = larger(bound, first) - first;
      return count < 64 ? (uint64_t{1} << count) - 1 : ~uint64_t{0};
    };
    return below(sink_end) | (below(end) & ~below(begin));
  }
};

// The keys that a window and some spans show. They lie in `hull`, and none but sinks lies in `gap`. Skipping
// the gap keeps a long prompt's cost linear where every row sees both its window and a prefix.
struct SpannedKeys {
  VisibleKeys hull;
  KeyRange gap;

  // Keeps the longest gap that is left or made.
  FMHA_INLINE void add(KeyRange span) {
    if (span.is_empty()) return;
    gap = longer({gap.begin, smaller(gap.end, span.begin)}, {larger(gap.begin, span.end), gap.end});
    if (hull.begin < hull.end)
      gap = longer(gap, {smaller(span.end, hull.end), larger(span.begin, hull.begin)});
    hull = hull.reaching(span);
  }

 private:
  static FMHA_INLINE KeyRange longer(KeyRange a, KeyRange b) {
    return int32_t(a.end - a.begin) >= int32_t(b.end - b.begin) ? a : b;
  }
};

// Those that a kernel looks for, since each costs it registers or time. A causal row stops before its chunk
// ends.
enum class ChunkEdges { none, starts, both };

namespace detail {

template <ChunkEdges kEdges>
FMHA_INLINE VisibleKeys keys_between(const Window& window, const Request& request, int row_of_begin,
                                     int row_of_end) {
  const int64_t first = request.first_position + row_of_begin, last = request.first_position + row_of_end;
  int64_t end = clamped<int64_t>(last + window.right + 1, 0, request.kv_len);
  const int64_t sink_end = smaller(window.sink_tokens, end);
  if (kEdges == ChunkEdges::both && window.chunks.size() > 0) {
    // A position before key 0 lies in a chunk that ends there.
    const int64_t chunk_end =
        last < 0 ? 0 : int64_t{window.chunks.start_of(uint32_t(last))} + window.chunks.size();
    end = clamped(chunk_end, sink_end, end);
  }
  const uint32_t chunk_start =
      kEdges == ChunkEdges::none ? 0 : window.chunks.start_of(first < 0 ? 0 : uint32_t(first));
  return {uint32_t(sink_end), uint32_t(clamped<int64_t>(first - window.left, chunk_start, end)),
          uint32_t(end)};
}

}  // namespace detail

// Rows count from the request's first, and `last_row` is included.
template <ChunkEdges kEdges = ChunkEdges::both>
FMHA_INLINE VisibleKeys visible_to_any(const Window& window, const Request& request, int first_row,
                                       int last_row) {
  return detail::keys_between<kEdges>(window, request, first_row, last_row);
}

template <ChunkEdges kEdges = ChunkEdges::both>
FMHA_INLINE VisibleKeys visible_to_all(const Window& window, const Request& request, int first_row,
                                       int last_row) {
  return detail::keys_between<kEdges>(window, request, last_row, first_row);
}

// The slots that some row of the request sees. Unless a span reaches them, all others are dead and never
// used.
FMHA_INLINE VisibleKeys live_keys(const Window& window, const Request& request) {
  return request.q_len > 0 ? visible_to_any(window, request, 0, request.q_len - 1) : VisibleKeys{};
}

// Numbers the aligned tiles that hold a visible key, leaving out those between sinks and window, and in
// `gap`.
class KeyTiles {
 public:
  FMHA_INLINE KeyTiles(VisibleKeys keys, uint32_t tile_keys, KeyRange gap = {})
      : tile_keys_(tile_keys), sink_tiles_(ceil_div(keys.sink_end, tile_keys)) {
    const uint32_t end = ceil_div(keys.end, tile_keys);
    const uint32_t first = keys.begin < keys.end ? larger(keys.begin / tile_keys, sink_tiles_) : end;
    skipped_ = first - sink_tiles_;
    gap_first_ = larger(ceil_div(gap.begin, tile_keys), first);
    gap_tiles_ = gap.is_empty() ? 0 : larger(gap.end / tile_keys, gap_first_) - gap_first_;
    count_ = end - skipped_ - gap_tiles_;
  }

  FMHA_INLINE uint32_t count() const { return count_; }

  // The inverse of `first_key`: how many of the tiles lie before key `index` * tile_keys. It may pass
  // `count`.
  FMHA_INLINE uint32_t count_before(uint32_t index) const {
    return index - (clamped(index, sink_tiles_, sink_tiles_ + skipped_) - sink_tiles_) -
           (clamped(index, gap_first_, gap_first_ + gap_tiles_) - gap_first_);
  }

  FMHA_INLINE uint32_t first_key(uint32_t tile) const {
    const uint32_t index = tile < sink_tiles_ ? tile : tile + skipped_;
    return (index < gap_first_ ? index : index + gap_tiles_) * tile_keys_;
  }

 private:
  uint32_t tile_keys_, sink_tiles_, skipped_, gap_first_, gap_tiles_, count_;
};

}  // namespace fmha
