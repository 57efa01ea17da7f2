// One head of a tile's K or V as rows of adjacent channels, in the cache's type. A linear cache is read in
// place, and a vectorized one is rearranged in a buffer. Dead slots read as zeros.
#pragma once

#include "cpu/vector/formats.h"
#include "cpu/vector/key_tile.h"
#include "cpu/vector/shuffles.h"

class LinearRows {
 public:
  const char* rows[kLargeTileKeys];

  // Only finds where each row starts.
  FMHA_ALWAYS_INLINE void point_at(const CacheTile& tile, int head) {
    const int64_t count = tile.count, head_offset = head * tile.view->head_stride;
    if (tile.is_all_live) {
      for (int64_t i = 0; i < count; ++i) rows[i] = tile.rows[i] + head_offset;
    } else {
      for (int64_t i = 0; i < count; ++i) rows[i] = tile.rows[i] ? tile.rows[i] + head_offset : kZeroRow;
    }
  }

  FMHA_ALWAYS_INLINE void locate(const CacheTile& tile, int head, Prefetcher& prefetcher) {
    const CacheView& view = *tile.view;
    point_at(tile, head);
    if (view.is_linear()) return;
    if (view.channel_shift > 0) return gather_keys(tile, prefetcher);
    if (is_fp8(view.type)) return gather_values<uint8_t>(tile, prefetcher);
    view.type == DType::f32 ? gather_values<uint32_t>(tile, prefetcher)
                            : gather_values<uint16_t>(tile, prefetcher);
  }

 private:
  static constexpr int kVectorBytes = sizeof(Uints);

  // K keeps runs of one key's channels together.
  FMHA_NO_INLINE void gather_keys(const CacheTile& tile, Prefetcher& prefetcher) {
    const int64_t stride = tile.view->channel_stride, count = tile.count;
    const int64_t bytes = tile.view->channels * element_size(tile.view->type);
    for (int64_t key = 0; key < count; ++key) {
      if (!tile.rows[key]) continue;
      if (key % 4 == 0) prefetcher.step();
      const char* source = std::exchange(rows[key], buffer_[key]);
      int64_t done = 0;
      FMHA_UNROLLED_BY(4)
      for (; done + kVectorBytes <= bytes; done += kVectorBytes, source += kVectorBytes / kRunBytes * stride)
        write_bits(buffer_[key] + done, read_runs(source, stride));
      for (; done < bytes; done += kRunBytes, source += stride)
        std::memcpy(buffer_[key] + done, source, kRunBytes);
    }
  }

  // V keeps runs of one channel's keys together.
  template <class Element>
  FMHA_NO_INLINE void gather_values(const CacheTile& tile, Prefetcher& prefetcher) {
    constexpr int kRunKeys = kRunBytes / sizeof(Element), kVectorChannels = kVectorBytes / sizeof(Element);
    const int64_t stride = tile.view->channel_stride, channels = tile.view->channels;
    for (int64_t first = 0; first < tile.count;) {
      const bool is_whole = starts_live_run(tile, first, kRunKeys);
      prefetcher.step();
      const int64_t done = is_whole ? channels / kVectorChannels * kVectorChannels : 0;
      for (int64_t channel = 0; channel < done; channel += kVectorChannels) {
        transpose_runs<Element>(rows[first] + channel * stride, stride, first, channel);
      }
      for (const int64_t end = first + (is_whole ? kRunKeys : 1); first < end; ++first) {
        if (!tile.rows[first]) continue;
        const char* source = std::exchange(rows[first], buffer_[first]);
        for (int64_t channel = done; channel < channels; ++channel)
          std::memcpy(buffer_[first] + channel * sizeof(Element), source + channel * stride, sizeof(Element));
      }
    }
  }

  static bool starts_live_run(const CacheTile& tile, int64_t first, int keys) {
    if (tile.slots[first].token % keys || first + keys > tile.count) return false;
    // Listed keys lie anywhere, and a dead one nowhere.
    for (int i = 0; i < keys; ++i) {
      if (uintptr_t(tile.rows[first + i]) != uintptr_t(tile.rows[first]) + i * (kRunBytes / keys))
        return false;
    }
    return true;
  }

  template <class Element>
  FMHA_ALWAYS_INLINE void transpose_runs(const char* source, int64_t stride, int64_t key, int64_t channel) {
    constexpr int kCount = kRunBytes / sizeof(Element);
    typedef Element Vector __attribute__((vector_size(kVectorBytes)));
    Vector vectors[kCount];
    FMHA_UNROLLED
    for (int i = 0; i < kCount; ++i) vectors[i] = Vector(read_runs(source + i * stride, kCount * stride));
    transpose_spans(vectors);
    FMHA_UNROLLED
    for (int i = 0; i < kCount; ++i) write_bits(buffer_[key + i] + channel * sizeof(Element), vectors[i]);
  }

  alignas(64) char buffer_[kLargeTileKeys][sizeof(Fp32Row)];
};
