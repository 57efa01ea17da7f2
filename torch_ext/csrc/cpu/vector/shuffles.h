// Moves between lanes, all built from one shuffle.
#pragma once

// Every second lane of a and then of b, starting at lane `kFirst`.
template <uint32_t kFirst, uint32_t... kLane>
FMHA_ALWAYS_INLINE Floats alternate_lanes(Floats a, Floats b, std::integer_sequence<uint32_t, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
#else
  return __builtin_shuffle(a, b, Uints{(2 * kLane + kFirst)...});
#endif
}

constexpr auto kEachLane = std::make_integer_sequence<uint32_t, kLanes>();
constexpr int kLog2Lanes = __builtin_ctz(kLanes);

FMHA_ALWAYS_INLINE Floats even_lanes(Floats a, Floats b) { return alternate_lanes<0>(a, b, kEachLane); }
FMHA_ALWAYS_INLINE Floats odd_lanes(Floats a, Floats b) { return alternate_lanes<1>(a, b, kEachLane); }

FMHA_ALWAYS_INLINE Floats lane_numbers() {
  Floats numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// The largest lane, in every lane.
FMHA_ALWAYS_INLINE Floats max_of_lanes(Floats x) {
  FMHA_UNROLLED
  for (int round = 0; round < kLog2Lanes; ++round) x = max_or_second(even_lanes(x, x), odd_lanes(x, x));
  return x;
}

// Lane i of the result is the sum of the lanes of vectors[i], if there are `kLanes` vectors.
template <int kCount = kLanes>
FMHA_ALWAYS_INLINE Floats sums_of_lanes(const Floats* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    const Floats low = sums_of_lanes<kCount / 2>(vectors),
                 high = sums_of_lanes<kCount / 2>(vectors + kCount / 2);
    return even_lanes(low, high) + odd_lanes(low, high);
  }
}

// Transposes one square of `kLanes` x `kLanes` floats.
template <int kSourceStride, int kDestinationStride>
void transpose(const float* source, float* destination) {
  Floats rows[kLog2Lanes + 1][kLanes];
  FMHA_UNROLLED
  for (int i = 0; i < kLanes; ++i) rows[0][i] = read(source + i * kSourceStride);
  FMHA_UNROLLED
  for (int round = 0; round < kLog2Lanes; ++round) {
    FMHA_UNROLLED
    for (int i = 0; i < kLanes / 2; ++i) {
      rows[round + 1][i] = even_lanes(rows[round][2 * i], rows[round][2 * i + 1]);
      rows[round + 1][i + kLanes / 2] = odd_lanes(rows[round][2 * i], rows[round][2 * i + 1]);
    }
  }
  FMHA_UNROLLED
  for (int i = 0; i < kLanes; ++i) write(destination + i * kDestinationStride, rows[kLog2Lanes][i]);
}
