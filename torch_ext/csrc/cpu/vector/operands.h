// One head of a tile's K or V, in the form that a panel's GEMMs read. Dead slots read as zeros.
#pragma once

#include "cpu/vector/widen_tile.h"

// Always in fp32, for GEMMs that broadcast its elements.
class WidenedRows {
 public:
  void load(const CacheTile& tile, int head, WideRow* buffer, LookAhead& look_ahead) {
    run_for_type<WidenTile>(tile.view->type, tile, head, buffer, look_ahead);
    rows_ = buffer;
  }

  const WideRow* from(int key) const { return rows_ + key; }

 private:
  const WideRow* rows_;
};

// In the cache itself if whole vectors can be read there, and widened otherwise.
class RowPointers {
 public:
  struct View {
    const char* const* rows;
    DType type;
  };

  void load(const CacheTile& tile, int head, WideRow* buffer, LookAhead& look_ahead) {
    const CacheView& view = *tile.view;
    const int64_t count = tile.count, head_offset = head * view.head_stride;
    if (view.is_linear() && view.channels % kLanes == 0 && !tile.descale->per_slot) {
      type_ = view.type;
      for (int64_t i = 0; i < count; ++i) rows_[i] = tile.row_or_zeros(i, head_offset);
    } else {
      type_ = DType::f32;
      run_for_type<WidenTile>(view.type, tile, head, buffer, look_ahead);
      for (int64_t i = 0; i < count; ++i) rows_[i] = reinterpret_cast<const char*>(buffer[i]);
    }
    std::fill(rows_ + count, std::end(rows_), kZeroRow);  // the last block of keys may overhang
  }

  View from(int key) const { return {rows_ + key, type_}; }

 private:
  DType type_;
  const char* rows_[kSmallTileKeys];
};
