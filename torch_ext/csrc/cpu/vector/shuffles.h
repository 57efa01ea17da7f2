// Moves between lanes, all built from one shuffle.
#pragma once

constexpr int kLog2Lanes = __builtin_ctz(kLanes);

template <class Pattern, class Vector, uint32_t... kLane>
FMHA_ALWAYS_INLINE Vector shuffled(Vector a, Vector b, std::integer_sequence<uint32_t, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pattern::source_of(kLane, sizeof...(kLane))...);
#else
  return __builtin_shuffle(a, b, decltype(a == b){Pattern::source_of(kLane, sizeof...(kLane))...});
#endif
}

// Lane i is lane `Pattern::source_of(i, lanes)`, where the lanes of b are numbered after those of a.
template <class Pattern, class Vector>
FMHA_ALWAYS_INLINE Vector shuffled(Vector a, Vector b) {
  return shuffled<Pattern>(a, b, std::make_integer_sequence<uint32_t, sizeof a / sizeof a[0]>());
}

// Within each span of lanes, takes every second unit of a and then of b.
template <uint32_t kUnit, uint32_t kSpan>
class Alternate {
 public:
  FMHA_ALWAYS_INLINE static Floats even(Floats a, Floats b) { return shuffled<From<0>>(a, b); }
  FMHA_ALWAYS_INLINE static Floats odd(Floats a, Floats b) { return shuffled<From<1>>(a, b); }

 private:
  template <uint32_t kFirstUnit>
  struct From {
    static constexpr int source_of(uint32_t lane, uint32_t lanes) {
      const uint32_t place = (lane % kSpan / kUnit * 2 + kFirstUnit) * kUnit + lane % kUnit;
      return place / kSpan * lanes + lane / kSpan * kSpan + place % kSpan;
    }
  };
};

// Within each span of lanes, takes a lane of a and a lane of b in turn, from the span's low or high half.
template <uint32_t kSpan, bool kHigh>
struct Zip {
  static constexpr int source_of(uint32_t lane, uint32_t lanes) {
    return lane % 2 * lanes + lane / kSpan * kSpan + (kHigh * kSpan + lane % kSpan) / 2;
  }
};

// What a round of shuffles over a square takes. Alternating single lanes would always serve, but costs AVX2
// two instructions. This takes one: first within groups of four lanes, then by groups.
template <int kRound>
using Round = std::conditional_t<(kRound < 2), Alternate<1, 4>, Alternate<4, kLanes>>;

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
    return max_of_lanes<kRound + 1>(max_or_second(Round<kRound>::even(x, x), Round<kRound>::odd(x, x)));
  }
}

// Lane i of the result joins the lanes of vectors[i], if there are `kLanes` vectors.
template <Floats (*kJoin)(Floats, Floats), int kRounds = kLog2Lanes>
FMHA_ALWAYS_INLINE Floats reduce_each(const Floats* vectors) {
  if constexpr (kRounds == 0) {
    return vectors[0];
  } else {
    using Take = Round<kRounds - 1>;
    const Floats low = reduce_each<kJoin, kRounds - 1>(vectors),
                 high = reduce_each<kJoin, kRounds - 1>(vectors + (1 << kRounds) / 2);
    return kJoin(Take::even(low, high), Take::odd(low, high));
  }
}

FMHA_ALWAYS_INLINE Floats plus(Floats a, Floats b) { return a + b; }
FMHA_ALWAYS_INLINE Floats sums_of_lanes(const Floats* vectors) { return reduce_each<plus>(vectors); }
FMHA_ALWAYS_INLINE Floats maxima_of_lanes(const Floats* vectors) {
  return reduce_each<max_or_second>(vectors);
}

template <int kRound = 0>
FMHA_ALWAYS_INLINE void transpose(Floats (&square)[kLanes]) {
  Floats dealt[kLanes];
  FMHA_UNROLLED
  for (int i = 0; i < kLanes / 2; ++i) {
    dealt[i] = Round<kRound>::even(square[2 * i], square[2 * i + 1]);
    dealt[i + kLanes / 2] = Round<kRound>::odd(square[2 * i], square[2 * i + 1]);
  }
  if constexpr (kRound + 1 < kLog2Lanes) transpose<kRound + 1>(dealt);
  FMHA_UNROLLED
  for (int i = 0; i < kLanes; ++i) square[i] = dealt[i];
}

// Transposes the squares of `kCount` x `kCount` elements that lie side by side in these vectors.
template <int kRound = 0, class Vector, int kCount>
FMHA_ALWAYS_INLINE void transpose_spans(Vector (&vectors)[kCount]) {
  Vector zipped[kCount];
  FMHA_UNROLLED
  for (int i = 0; i < kCount / 2; ++i) {
    zipped[2 * i] = shuffled<Zip<kCount, false>>(vectors[i], vectors[i + kCount / 2]);
    zipped[2 * i + 1] = shuffled<Zip<kCount, true>>(vectors[i], vectors[i + kCount / 2]);
  }
  if constexpr (2 << kRound < kCount) transpose_spans<kRound + 1>(zipped);
  FMHA_UNROLLED
  for (int i = 0; i < kCount; ++i) vectors[i] = zipped[i];
}

// Transposes one square of `kLanes` x `kLanes` floats.
template <int kSourceStride, int kDestinationStride>
FMHA_ALWAYS_INLINE void transpose(const float* source, float* destination) {
  Floats rows[kLanes];
  FMHA_UNROLLED
  for (int i = 0; i < kLanes; ++i) rows[i] = read(source + i * kSourceStride);
  transpose(rows);
  FMHA_UNROLLED
  for (int i = 0; i < kLanes; ++i) write(destination + i * kDestinationStride, rows[i]);
}
