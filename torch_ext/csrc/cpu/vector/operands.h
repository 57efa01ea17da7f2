// One head of a tile's K or V, in the form that a panel's products read. Descales per page or token
// are applied here; one that all keys share goes into q or the output. Dead slots read as zeros.
#pragma once

#include "cpu/vector/formats.h"
#include "cpu/vector/key_tile.h"

alignas(64) constexpr char kZeroRow[sizeof(WideRow)] = {};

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

struct WidenTile {
  template <DType kType>
  FMHA_NO_INLINE static void run(const CacheTile& tile, int head, WideRow* rows, LookAhead& look_ahead) {
    const CacheView& view = *tile.view;
    const int64_t count = tile.count, channels = view.channels, head_offset = head * view.head_stride;
    if (view.is_linear() && !tile.descale->per_slot) {
      for (int64_t i = 0; i < count; ++i) {
        if (i % 2 == 0) look_ahead.step();
        widen_row<kType>(tile.rows[i] ? tile.rows[i] + head_offset : kZeroRow, channels, 1.0f, rows[i]);
      }
      return;
    }
    alignas(64) char gathered[kMaxHeadSize * element_size(kType)];
    for (int64_t i = 0; i < count; ++i) {
      look_ahead.step();
      const Slot slot = tile.slots[i];
      const char* row = kZeroRow;
      float factor = 1.0f;
      if (tile.rows[i]) {
        row = tile.rows[i] + head_offset;
        if (!view.is_linear()) row = gather_row<element_size(kType)>(view, row, gathered);
        if (tile.descale->per_slot) factor = tile.descale->of_slot<HostAddress>(slot.page, slot.token, head);
      }
      widen_row<kType>(row, channels, factor, rows[i]);
    }
  }
};

// Always in fp32, for products that broadcast its elements.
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
      for (int64_t i = 0; i < count; ++i) rows_[i] = tile.rows[i] ? tile.rows[i] + head_offset : kZeroRow;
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
