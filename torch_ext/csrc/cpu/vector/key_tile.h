// Finds a tile of keys in the paged KV cache, through the block table (`page_table`).
#pragma once

#include "cpu/vector/look_ahead.h"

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
  int64_t page;
  uint32_t token;
};

alignas(64) constexpr char kZeroRow[sizeof(WideRow)] = {};

// K's or V's side of a tile.
struct CacheTile {
  const CacheView* view;
  const DescaleView* descale;
  const Slot* slots;
  int count;
  const char* rows[kLargeTileKeys];  // of head 0; null if the slot is dead

  const char* row_or_zeros(int64_t key, int64_t head_offset) const {
    return rows[key] ? rows[key] + head_offset : kZeroRow;
  }

  // 1 if the slot is dead, or if descales are not per slot.
  float slot_descale(int64_t key, int head) const {
    if (!descale->per_slot || !rows[key]) return 1.0f;
    return descale->of_slot<HostAddress>(slots[key].page, slots[key].token, head);
  }

  // In the order of memory as far as possible, which lets the processor's own prefetcher help.
  void look_ahead_to(Range heads, LookAhead& look_ahead) const {
    const int row_bytes = view->channels * element_size(view->type);
    const int heads_per_run = view->head_stride == row_bytes ? heads.size() : 1;
    for (int head = heads.begin; head < heads.end; head += heads_per_run) {
      for (int i = 0; i < count; ++i) {
        if (!rows[i]) continue;
        // A head's page of the vectorized layout is one block, so its tokens may stand for equal parts of it.
        const int64_t shift =
            view->is_linear() ? 0 : int64_t{slots[i].token} * row_bytes - view->token_offset(slots[i].token);
        look_ahead.add(rows[i] + (head * view->head_stride + shift), heads_per_run * row_bytes);
      }
    }
  }
};

class KeyTile {
 public:
  KeySpan keys;
  CacheTile k, v;

  void locate(const PrefillParams& params, const Request& request, KeySpan span,
              MaxPageTableIdx max_page_table_idx) {
    const VisibleKeys live = live_keys(params.window, request);
    const int64_t page_size = params.cache.page_size.value();
    keys = span;
    for (int i = 0; i < span.count;) {
      const TableEntry entry =
          read_page_table<HostAddress>(params, request.table_offset, span.first + i, max_page_table_idx);
      // Live ids were validated, but another thread may have written to the table since.
      const int64_t id = params.batch.page_table.value(entry.page),
                    page = in_pool(params.cache, id) ? id : kDead;
      for (uint32_t token = entry.token; token < page_size && i < span.count; ++token, ++i) {
        slots_[i] = {live.contains(span.first + i) ? page : kDead, token};
      }
    }
    find_rows(k, params.cache.k, params.cache.k_descale);
    find_rows(v, params.cache.v, params.cache.v_descale);
  }

 private:
  static constexpr int64_t kDead = -1;

  void find_rows(CacheTile& tile, const CacheView& view, const DescaleView& descale) const {
    tile.view = &view;
    tile.descale = &descale;
    tile.slots = slots_;
    tile.count = keys.count;
    const CacheView layout = view;  // a copy, which the stores below cannot change
    for (int i = 0; i < keys.count; ++i) {
      const Slot slot = slots_[i];
      tile.rows[i] = slot.page == kDead ? nullptr
                                        : static_cast<const char*>(layout.data) +
                                              layout.slot_offset(slot.page, slot.token, 0);
    }
  }

  Slot slots_[kLargeTileKeys];
};
