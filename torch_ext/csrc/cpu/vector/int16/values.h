// One head of a tile's V as 16-bit integers, for P.V. docs/internals/cpu.md derives the error.
#pragma once

#include "cpu/vector/fp32/operands.h"
#include "cpu/vector/functions.h"

// The greatest power of two that is at most `x`, which must be normal. It is infinite if `x` is not finite.
FMHA_ALWAYS_INLINE Floats power_of_two_below(Floats x) { return Floats(Uints(x) & 0x7F800000); }

// Words of two integers: each value times its factor, rounded to nearest even. Both must fit in 16 bits.
FMHA_ALWAYS_INLINE Floats to_int16_pairs(Floats low, Floats low_factor, Floats high, Floats high_factor) {
  const Floats rounder = splat(0x1.8p23f);  // adding this leaves the integer in the low bits
  return Floats((Uints(multiply_add(low, low_factor, rounder)) & 0xFFFF) |
                Uints(multiply_add(high, high_factor, rounder)) << 16);
}

// A word is one channel of two keys. Each key has a descale of its own, so an outlier token costs the others
// nothing. That is a power of two, so a bf16 is exact unless its key has a channel 128 times as large.
class Int16Values {
 public:
  FMHA_NO_INLINE void load(const CacheTile& tile, int head, LinearRows& linear, Fp32Row* buffer,
                           Prefetcher& prefetcher) {
    converted_.load(tile, head, linear, buffer, prefetcher);
    const int64_t keys = tile.count, channels = round_up(tile.view->channels, kLanes);
    if (keys % 2) std::fill_n(buffer[keys], channels, 0.0f);
    for (int64_t first = 0; first < keys; first += kLanes) {
      const int64_t count = smaller<int64_t>(kLanes, round_up(keys - first, 2));
      const Floats descales = descales_of(buffer + first, count, channels), factors = 1.0f / descales;
      write(descales_ + first, descales);
      for (int64_t i = 0; i < count; i += 2) {
        const float *const even = buffer[first + i], *const odd = buffer[first + i + 1];
        const Floats even_factor = splat(factors[i]), odd_factor = splat(factors[i + 1]);
        float* const words = buffer[(first + i) / 2];
        for (int64_t channel = 0; channel < channels; channel += kLanes)
          write(words + channel,
                to_int16_pairs(read(even + channel), even_factor, read(odd + channel), odd_factor));
      }
    }
    words_ = buffer;
  }

  BufferedRows from(int key) const { return {words_ + key / 2, descales_ + key}; }

 private:
  // A lane for each key. An infinity or a NaN in a key makes its descale infinite.
  FMHA_ALWAYS_INLINE static Floats descales_of(const Fp32Row* rows, int64_t count, int64_t channels) {
    Floats largest[kLanes];
    for (int64_t i = 0; i < kLanes; ++i) {
      Uints bits{};  // as integers, NaNs are the largest of all
      for (int64_t channel = 0; i < count && channel < channels; channel += kLanes) {
        const Uints own = Uints(magnitude(read(rows[i] + channel)));
        bits = own > bits ? own : bits;
      }
      largest[i] = power_of_two_below(Floats(bits) * kRoomToRound);
    }
    return max_or_second(maxima_of_lanes(largest), splat(kLeastMagnitude)) * 0x1p-14f;
  }

  static constexpr float kRoomToRound = 1 + 0x1p-14f;  // so that no value rounds up to 2^15
  static constexpr float kLeastMagnitude = 0x1p-100f;  // so that a descale and its reciprocal are normal

  ConvertedRows converted_;
  const Fp32Row* words_;
  float descales_[kLargeTileKeys];
};
