// q, and one head of a tile's K or V, in the forms that the bf16 GEMMs read. Dead slots read as zeros. No
// factor can go into a bf16 operand without rounding it, so the scale and descales multiply scores and P.
#pragma once

#include "cpu/vector/bf16/blocks.h"
#include "cpu/vector/linear_rows.h"
#include "cpu/vector/rows.h"

// For GEMMs that read whole blocks.
class RowsInPlace {
 public:
  struct View {
    const char* const* rows;
    const float* descales;
  };

  FMHA_NO_INLINE void load(const CacheTile& tile, int head, LinearRows& linear, Fp32Row*,
                           Prefetcher& prefetcher) {
    linear.locate(tile, head, prefetcher);
    // A block of keys may overhang.
    std::fill(linear.rows + tile.count, linear.rows + kSmallTileKeys, kZeroRow);
    rows_ = linear.rows;
    descales_.load(tile, head);
  }

  View from(int key) const { return {rows_ + key, descales_.from(key)}; }

 private:
  const char* const* rows_;
  KeyDescales descales_;
};

// For GEMMs that broadcast words. One of K is two channels of a key, and one of V a channel of two keys.
template <int kKeysPerRow>
class PackedRows {
 public:
  void load(const CacheTile& tile, int head, LinearRows& linear, Fp32Row* buffer, Prefetcher& prefetcher) {
    linear.locate(tile, head, prefetcher);
    run_for_narrow_type<Pack>(tile.view->type, linear.rows, tile.count, tile.view->channels, buffer,
                              prefetcher);
    rows_ = buffer;
    descales_.load(tile, head);
  }

  BufferedRows from(int key) const { return {rows_ + key / kKeysPerRow, descales_.from(key)}; }

 private:
  struct Pack {
    template <DType kType>
    FMHA_NO_INLINE static void run(const char* const* rows, int64_t count, int64_t channels, Fp32Row* buffer,
                                   Prefetcher& prefetcher) {
      const BlockReader<kType> read_block;
      for (int64_t key = 0; key < count; key += 2) {
        prefetcher.step();
        const char *const even = rows[key], *const odd = key + 1 < count ? rows[key + 1] : kZeroRow;
        for (int64_t channel = 0; channel < channels; channel += kBlockChannels) {
          const BlockChannels part(channel, channels);
          if constexpr (kKeysPerRow == 1) {
            read_block(even, part).write_to(buffer[key] + channel / 2);
            read_block(odd, part).write_to(buffer[key + 1] + channel / 2);
          } else {
            Floats words[4];
            pair_keys(read_block(even, part), read_block(odd, part), words);
            FMHA_UNROLLED
            for (int i = 0; i < 4; ++i) write(buffer[key / 2] + channel + i * kLanes, words[i]);
          }
        }
      }
    }
  };

  const Fp32Row* rows_;
  KeyDescales descales_;
};

// A word is two bf16.
struct Bf16Words {
  using Keys = PackedRows<1>;
  using Values = PackedRows<2>;
  static constexpr int kElements = 2;
  static constexpr bool kHasLessRange = true;

  FMHA_ALWAYS_INLINE static Floats broadcast(const float* word) { return _mm512_set1_ps(*word); }
  FMHA_ALWAYS_INLINE static Floats add_product(Floats a, Floats b, Floats sum) { return dot_add(a, b, sum); }

  // Fills the last block up with zeros.
  static void read_query(const PanelRows& rows, int row, float* words) {
    const RowsView& q = rows.params->q;
    run_for_narrow_type<CopyRow>(q.type, rows.address_in(q, row), q.channels, words);
  }

  template <int kKeys, int kVectors>
  FMHA_ALWAYS_INLINE static void scale_scores(Floats (&scores)[kKeys][kVectors], float factor,
                                              const float* descales) {
    FMHA_UNROLLED
    for (int key = 0; key < kKeys; ++key) {
      const Floats own = splat(descales ? factor * descales[key] : factor);
      FMHA_UNROLLED
      for (int j = 0; j < kVectors; ++j) scores[key][j] *= own;
    }
  }

  // In place: row i becomes the words of keys 2i and 2i + 1.
  template <int kVectors, class Rows>
  FMHA_ALWAYS_INLINE static void pack_probabilities(Rows& p, int keys, const float* descales) {
    for (int j = 0; j < kVectors; ++j) write(p[keys] + j * kLanes, Floats{});  // an odd key's partner
    for (int64_t key = 0; key < keys; key += 2) {
      FMHA_UNROLLED
      for (int j = 0; j < kVectors; ++j) {
        Floats even = read(p[key] + j * kLanes), odd = read(p[key + 1] + j * kLanes);
        if (descales) even *= descales[key], odd *= descales[key + 1];
        const HalfPairs both = HalfPairs(to_words(even, odd));
        write(p[key / 2] + j * kLanes, Floats(shuffled<ZipHalves>(both, both)));
      }
    }
  }

 private:
  struct ZipHalves {
    static constexpr int source_of(uint32_t lane, uint32_t lanes) {
      return lane % 2 * (lanes / 2) + lane / 2;
    }
  };

  struct CopyRow {
    template <DType kType>
    static void run(const char* row, int64_t channels, float* words) {
      const BlockReader<kType> read_block;
      for (int64_t channel = 0; channel < channels; channel += kBlockChannels)
        read_block(row, {channel, channels}).write_to(words + channel / 2);
    }
  };
};
