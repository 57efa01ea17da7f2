// Rows of bf16 or FP8 as words of two bf16, 64 channels at a time.
#pragma once

#include "cpu/vector/shuffles.h"

constexpr int kBlockChannels = 4 * kLanes;

// Adds both of a word's products to its lane. Subnormal operands and results count as 0.
FMHA_ALWAYS_INLINE Floats dot_add(Floats a, Floats b, Floats sum) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}

// The lanes of `first` and then those of `second`, rounded to nearest even.
FMHA_ALWAYS_INLINE Floats to_words(Floats first, Floats second) {
  return Floats(_mm512_cvtne2ps_pbh(second, first));
}

struct Block {
  Floats words[2];

  FMHA_ALWAYS_INLINE void write_to(float* destination) const {
    write(destination, words[0]);
    write(destination + kLanes, words[1]);
  }
};

// Takes an element of a and one of b in turn.
template <class Vector>
FMHA_ALWAYS_INLINE Block zipped(Vector a, Vector b) {
  constexpr int kCount = sizeof a / sizeof a[0];
  return {Floats(shuffled<Zip<kCount, false>>(a, b)), Floats(shuffled<Zip<kCount, true>>(a, b))};
}

// P.V sums over keys, so a word of V is one channel of two keys.
FMHA_ALWAYS_INLINE void pair_keys(Block even, Block odd, Floats (&words)[4]) {
  FMHA_UNROLLED
  for (int i = 0; i < 2; ++i) {
    const Block block = zipped(HalfPairs(even.words[i]), HalfPairs(odd.words[i]));
    words[2 * i] = block.words[0], words[2 * i + 1] = block.words[1];
  }
}

// The channels of a block that lie within the row. The others are not read, and give 0.
struct BlockChannels {
  int64_t first;
  __mmask64 mask;

  FMHA_ALWAYS_INLINE BlockChannels(int64_t first, int64_t channels)
      : first(first),
        mask(~uint64_t{0} >> (kBlockChannels - smaller<int64_t>(channels - first, kBlockChannels))) {}
};

// FP8 is looked up: 128 magnitudes, in a table for each byte of the result.
template <DType kType>
class BlockReader {
 public:
  FMHA_ALWAYS_INLINE BlockReader() : tables_(shared_tables()) {}

  FMHA_ALWAYS_INLINE Block operator()(const char* row, BlockChannels channels) const {
    const __m512i codes = in_register(_mm512_maskz_loadu_epi8(channels.mask, row + channels.first));
    Bytes low = look_up(tables_.low, codes), high = look_up(tables_.high, codes) | (Bytes(codes) & 0x80);
    if constexpr (kType == DType::e4m3fnuz) {
      const Bytes is_nan = Bytes(Bytes(codes) == 0x80);
      low |= is_nan, high |= is_nan;
    }
    return zipped(low, high);
  }

 private:
  using Bytes = uint8_t __attribute__((vector_size(kBlockChannels)));

  struct Tables {
    Bytes low[2], high[2];
  };

  FMHA_ALWAYS_INLINE static Bytes look_up(const Bytes (&table)[2], __m512i codes) {
    return Bytes(_mm512_permutex2var_epi8(__m512i(table[0]), codes, __m512i(table[1])));
  }

  FMHA_NO_INLINE static Tables make_tables() {
    Tables tables{};
    for (int code = 0; code < 2 * kBlockChannels; ++code) {
      const uint32_t bits = bit_cast<uint32_t>(fp8_to_float(code, kType));
      tables.low[code / kBlockChannels][code % kBlockChannels] = uint8_t(bits >> 16);
      tables.high[code / kBlockChannels][code % kBlockChannels] = uint8_t(bits >> 24);
    }
    return tables;
  }

  FMHA_ALWAYS_INLINE static const Tables& shared_tables() {
    static const Tables tables = make_tables();
    return tables;
  }

  const Tables tables_;
};

template <>
class BlockReader<DType::bf16> {
 public:
  FMHA_ALWAYS_INLINE Block operator()(const char* row, BlockChannels channels) const {
    const char* const first = row + 2 * channels.first;
    return {in_register(Floats(_mm512_maskz_loadu_epi16(__mmask32(channels.mask), first))),
            in_register(
                Floats(_mm512_maskz_loadu_epi16(__mmask32(channels.mask >> 32), first + sizeof(Floats))))};
  }
};

// Calls `Job::run<type>(arguments...)`, for bf16 or FP8.
template <class Job, class... Arguments>
FMHA_ALWAYS_INLINE void run_for_narrow_type(DType type, Arguments&&... arguments) {
  if (type == DType::bf16) return Job::template run<DType::bf16>(arguments...);
  if (type == DType::e4m3fn) return Job::template run<DType::e4m3fn>(arguments...);
  if (type == DType::e4m3fnuz) return Job::template run<DType::e4m3fnuz>(arguments...);
  Job::template run<DType::e5m2>(arguments...);
}
