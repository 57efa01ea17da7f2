// Copies one head of a tile's K or V, in any layout, into rows of fp32. Descales per page or token are
// applied here; one that all keys share goes into q or the output.
#pragma once

#include "cpu/vector/formats.h"
#include "cpu/vector/key_tile.h"
#include "cpu/vector/shuffles.h"

struct WidenTile {
  template <DType kType>
  FMHA_NO_INLINE static void run(const CacheTile& tile, int head, WideRow* rows, LookAhead& look_ahead) {
    const CacheView& view = *tile.view;
    const int64_t count = tile.count, channels = view.channels, head_offset = head * view.head_stride;
    if (view.is_linear() && !tile.descale->per_slot) {
      for (int64_t i = 0; i < count; ++i) {
        if (i % 2 == 0) look_ahead.step();
        widen_row<kType>(tile.row_or_zeros(i, head_offset), channels, 1.0f, rows[i]);
      }
      return;
    }
    constexpr int kSize = element_size(kType), kRunTokens = kRunBytes / kSize;
    for (int64_t i = 0; i < count;) {
      if (starts_dense_run<kRunTokens>(tile, i)) {
        widen_run<kType, kRunTokens>(tile, i, head, rows + i, look_ahead);
        i += kRunTokens;
        continue;
      }
      look_ahead.step();
      alignas(64) char gathered[kMaxHeadSize * kSize];
      const char* row = tile.row_or_zeros(i, head_offset);
      if (tile.rows[i] && !view.is_linear()) row = gather_row<kSize>(view, row, gathered);
      widen_row<kType>(row, channels, tile.slot_descale(i, head), rows[i]);
      ++i;
    }
  }

 private:
  // The vectorized layout keeps this much together: channels of one key in K, keys of one channel in V.
  static constexpr int kRunBytes = 16;

  template <int kSize>
  static const char* gather_row(const CacheView& view, const char* source, char* row) {
    const int64_t stride = view.channel_stride;
    const int channels = view.channels;
    if (view.channel_shift > 0) {
      for (int run = 0; run < channels * kSize / kRunBytes; ++run)
        std::memcpy(row + run * kRunBytes, source + run * stride, kRunBytes);
    } else {
      for (int i = 0; i < channels; ++i) std::memcpy(row + i * kSize, source + i * stride, kSize);
    }
    return row;
  }

  // Whether V's next keys are a whole run, all live, that whole vectors can read.
  template <int kTokens>
  static bool starts_dense_run(const CacheTile& tile, int64_t first) {
    const CacheView& view = *tile.view;
    if (view.token_shift == 0 || view.channel_stride != kRunBytes || view.channels % kLanes) return false;
    if (tile.slots[first].token % kTokens || first + kTokens > tile.count) return false;
    return std::count(tile.rows + first, tile.rows + first + kTokens, nullptr) == 0;
  }

  template <DType kType, int kTokens>
  static void widen_run(const CacheTile& tile, int64_t first, int head, WideRow* rows,
                        LookAhead& look_ahead) {
    const char* source = tile.rows[first] + head * tile.view->head_stride;
    float factors[kTokens];
    for (int i = 0; i < kTokens; ++i) factors[i] = tile.slot_descale(first + i, head);
    for (int64_t channel = 0, channels = tile.view->channels; channel < channels; channel += kLanes) {
      look_ahead.step();
      Floats vectors[kTokens];
      FMHA_UNROLLED
      for (int i = 0; i < kTokens; ++i)
        vectors[i] = read_as_floats<kType>(source + channel * kRunBytes + i * kLanes * element_size(kType));
      deinterleave(vectors);
      FMHA_UNROLLED
      for (int i = 0; i < kTokens; ++i) write(&rows[i][channel], vectors[i] * factors[i]);
    }
  }
};
