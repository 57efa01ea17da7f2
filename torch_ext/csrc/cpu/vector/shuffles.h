// Moves between lanes, all built from one shuffle.
#pragma once

constexpr int kLog2Lanes = __builtin_ctz(kLanes);

// Within each span of lanes, takes every second unit of a and then of b.
template <uint32_t kUnit, uint32_t kSpan>
class Alternate {
 public:
  FMHA_ALWAYS_INLINE static Floats even(Floats a, Floats b) { return take<0>(a, b, EachLane()); }
  FMHA_ALWAYS_INLINE static Floats odd(Floats a, Floats b) { return take<1>(a, b, EachLane()); }

 private:
  using EachLane = std::make_integer_sequence<uint32_t, kLanes>;

  // Lanes of b are numbered after those of a.
  static constexpr uint32_t source_of(uint32_t lane, uint32_t first_unit) {
    const uint32_t place = (lane % kSpan / kUnit * 2 + first_unit) * kUnit + lane % kUnit;
    return place / kSpan * kLanes + lane / kSpan * kSpan + place % kSpan;
  }

  template <uint32_t kFirstUnit, uint32_t... kLane>
  FMHA_ALWAYS_INLINE static Floats take(Floats a, Floats b, std::integer_sequence<uint32_t, kLane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, source_of(kLane, kFirstUnit)...);
#else
    return __builtin_shuffle(a, b, Uints{source_of(kLane, kFirstUnit)...});
#endif
  }
};

// What a round of shuffles over `kCount` vectors takes. Alternating single lanes always serves, but costs
// AVX2 two instructions. A whole square can do with one: first within groups of four lanes, then by groups.
template <int kCount, int kRound>
using Round = std::conditional_t<kCount != kLanes, Alternate<1, kLanes>,
                                 std::conditional_t<(kRound < 2), Alternate<1, 4>, Alternate<4, kLanes>>>;

FMHA_ALWAYS_INLINE Floats lane_numbers() {
  Floats numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// The largest lane, in every lane.
template <int kRound = 0>
FMHA_ALWAYS_INLINE Floats max_of_lanes(Floats x) {
  if constexpr (kRound == kLog2Lanes) {
    return x;
  } else {
    using Take = Round<kLanes, kRound>;
    return max_of_lanes<kRound + 1>(max_or_second(Take::even(x, x), Take::odd(x, x)));
  }
}

// Lane i of the result is the sum of the lanes of vectors[i], if there are `kLanes` vectors.
template <int kRounds = kLog2Lanes>
FMHA_ALWAYS_INLINE Floats sums_of_lanes(const Floats* vectors) {
  if constexpr (kRounds == 0) {
    return vectors[0];
  } else {
    using Take = Round<kLanes, kRounds - 1>;
    const Floats low = sums_of_lanes<kRounds - 1>(vectors),
                 high = sums_of_lanes<kRounds - 1>(vectors + (1 << kRounds) / 2);
    return Take::even(low, high) + Take::odd(low, high);
  }
}

// Deals the vectors' elements out like cards: vector i gets elements i, i + kCount, i + 2 kCount and so on.
template <int kCount, int kRound = 0>
FMHA_ALWAYS_INLINE void deinterleave(Floats (&vectors)[kCount]) {
  using Take = Round<kCount, kRound>;
  Floats dealt[kCount];
  FMHA_UNROLLED
  for (int i = 0; i < kCount / 2; ++i) {
    dealt[i] = Take::even(vectors[2 * i], vectors[2 * i + 1]);
    dealt[i + kCount / 2] = Take::odd(vectors[2 * i], vectors[2 * i + 1]);
  }
  if constexpr (2 << kRound < kCount) deinterleave<kCount, kRound + 1>(dealt);
  FMHA_UNROLLED
  for (int i = 0; i < kCount; ++i) vectors[i] = dealt[i];
}

// Transposes one square of `kLanes` x `kLanes` floats.
template <int kSourceStride, int kDestinationStride>
void transpose(const float* source, float* destination) {
  Floats rows[kLanes];
  FMHA_UNROLLED
  for (int i = 0; i < kLanes; ++i) rows[i] = read(source + i * kSourceStride);
  deinterleave(rows);
  FMHA_UNROLLED
  for (int i = 0; i < kLanes; ++i) write(destination + i * kDestinationStride, rows[i]);
}
