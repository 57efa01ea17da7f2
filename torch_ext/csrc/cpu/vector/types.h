// Vectors of `kLanes` elements, and what GCC's and clang's vector extensions do well on any processor.
#pragma once

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Uints = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

template <class Vector = Floats>
FMHA_ALWAYS_INLINE Vector read(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

// Through a float-typed vector, so that the compiler knows that no pointer or count changes.
FMHA_ALWAYS_INLINE void write(float* destination, Floats vector) {
  typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
  *reinterpret_cast<Unaligned*>(destination) = vector;
}

FMHA_ALWAYS_INLINE Floats splat(float value) { return value - Floats{}; }

constexpr int round_up(int count, int step) { return ceil_div(count, step) * step; }

// Rows of widened channels lie an odd number of cache lines apart, to spread over all the cache's sets.
constexpr int kRowStride = kMaxHeadSize + 16;
using WideRow = float[kRowStride];
