// Finds a tile of keys in the paged cache, and widens its K or V to fp32.
#pragma once

#include "cpu/vector/formats.h"

// The keys [first, first + count).
struct KeySpan {
  uint32_t first;
  int count;

  // Without the hidden keys at either end.
  KeySpan trimmed_to(VisibleKeys visible) const {
    const uint32_t begin = first < visible.sink_end ? first : larger(first, visible.begin);
    const uint32_t end = smaller(first + count, visible.end);
    return {begin, begin < end ? int(end - begin) : 0};
  }
};

struct Slot {
  int64_t page;  // negative if the slot is dead
  uint32_t token;
};

struct KeyTile {
  KeySpan keys;
  Slot slots[kLargeTileKeys];

  void locate(const PrefillParams& params, const Request& request, KeySpan span,
              MaxPageTableIdx max_page_table_idx) {
    const VisibleKeys live = live_keys(params.window, request);
    keys = span;
    for (int i = 0; i < span.count; ++i) {
      const TableEntry entry =
          read_page_table<HostAddress>(params, request.table_offset, span.first + i, max_page_table_idx);
      const int64_t page = params.batch.page_table.value(entry.page);
      // Ids were validated, but another thread may have written to the table since.
      slots[i] = {live.contains(span.first + i) && in_pool(params.cache, page) ? page : -1, entry.token};
    }
  }
};

// One head of K or of V.
struct CacheHead {
  const CacheView& view;
  const DescaleView& descale;
  int request, head;

  const char* at(Slot slot) const {
    return static_cast<const char*>(view.data) + view.slot_offset(slot.page, slot.token, head);
  }
};

// Collects a row of the vectorized layout: K's channels come in runs of 16 bytes, V's one by one.
template <int kSize>
const char* gather_row(const CacheView& view, const char* source, char* row) {
  const int64_t stride = view.channel_stride;
  const int channels = view.channels;
  if (view.channel_shift > 0) {
    for (int run = 0; run < channels * kSize / 16; ++run)
      std::memcpy(row + run * 16, source + run * stride, 16);
  } else {
    for (int i = 0; i < channels; ++i) std::memcpy(row + i * kSize, source + i * stride, kSize);
  }
  return row;
}

// Descales on the way. Dead slots become zeros, unread.
struct WidenTile {
  template <DType kType>
  static void run(const CacheHead& cache, const KeyTile& tile, WideRow* rows) {
    const CacheView view = cache.view;
    const float shared_factor = cache.descale.of_request<HostAddress>(cache.request, cache.head);
    alignas(64) char gathered[kMaxHeadSize * element_size(kType)];
    for (int i = 0; i < tile.keys.count; ++i) {
      const Slot slot = tile.slots[i];
      if (slot.page < 0) {
        std::fill_n(rows[i], kMaxHeadSize, 0.0f);
        continue;
      }
      const char* source = cache.at(slot);
      if (!view.is_linear()) source = gather_row<element_size(kType)>(view, source, gathered);
      const float factor = cache.descale.per_slot
                               ? cache.descale.of_slot<HostAddress>(slot.page, slot.token, cache.head)
                               : shared_factor;
      widen_row<kType>(source, view.channels, factor, rows[i]);
    }
  }
};

inline void widen_tile(const CacheHead& cache, const KeyTile& tile, WideRow* rows) {
  run_for_type<WidenTile>(cache.view.type, cache, tile, rows);
}
