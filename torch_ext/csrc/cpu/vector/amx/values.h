// One head of a tile's V, transposed: AMX sums along the rows of its left factor, and P.V sums over keys.
#pragma once

#include "cpu/vector/amx/tiles.h"
#include "cpu/vector/bf16/operands.h"

class TransposedValues {
 public:
  using Channel = float[kLargeTileKeys / 2];  // a word is two keys

  struct View {
    const Channel* channels;
    int first_word;
    const float* descales;
  };

  void load(const CacheTile& tile, int head, LinearRows& linear, Fp32Row* buffer, Prefetcher& prefetcher) {
    static_assert(kMaxValueHeadSize * sizeof(Channel) <= kLargeTileKeys * sizeof(Fp32Row));
    linear.locate(tile, head, prefetcher);
    std::fill(linear.rows + tile.count, linear.rows + round_up(tile.count, kGemmDepth), kZeroRow);
    channels_ = reinterpret_cast<Channel*>(buffer);
    run_for_narrow_type<Transpose>(tile.view->type, linear.rows, tile.count, tile.view->channels, channels_,
                                   prefetcher);
    descales_.load(tile, head);
  }

  View from(int key) const { return {channels_, key / 2, descales_.from(key)}; }

 private:
  struct Transpose {
    template <DType kType>
    FMHA_NO_INLINE static void run(const char* const* rows, int64_t count, int64_t channels, Channel* buffer,
                                   Prefetcher& prefetcher) {
      const BlockReader<kType> read_block;
      Prefetcher::Pace pace(prefetcher);
      for (int64_t key = 0; key < count; key += kGemmDepth) {
        for (int64_t channel = 0; channel < channels; channel += kBlockChannels) {
          const BlockChannels part(channel, channels);
          Floats pairs[kTileWords][4];
          for (int64_t pair = 0; pair < kTileWords; ++pair) {
            pace.keep<2 * kBlockChannels * element_size(kType)>(0);
            pair_keys(read_block(rows[key + 2 * pair], part), read_block(rows[key + 2 * pair + 1], part),
                      pairs[pair]);
          }
          for (int i = 0; i < 4; ++i) {
            transpose<kBlockChannels, kLargeTileKeys / 2>(reinterpret_cast<const float*>(&pairs[0][i]),
                                                          buffer[channel + i * kLanes] + key / 2);
          }
        }
      }
    }
  };

  Channel* channels_;
  KeyDescales descales_;
};
