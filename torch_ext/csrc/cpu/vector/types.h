// Vectors of `kLanes` elements, and what GCC's and clang's vector extensions do well on any processor.
#pragma once

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Uints = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using HalfPairs = uint16_t __attribute__((vector_size(4 * kLanes)));  // as many as two vectors of floats

constexpr int kPairLanes = 2 * kLanes;
constexpr int kHeadSizeStep = 8;
// The vectorized layout keeps this much together: channels of one key in K, keys of one channel in V.
constexpr int kRunBytes = 16;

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

template <class Vector>
FMHA_ALWAYS_INLINE void write_bits(void* destination, Vector vector) {
  std::memcpy(destination, &vector, sizeof vector);
}

// Has a vector computed here, into a register. Otherwise GCC loads it anew for each use, and puts off each
// chain of an unrolled loop until its end, where the operands no longer fit in the registers.
template <class Vector>
FMHA_ALWAYS_INLINE Vector in_register(Vector vector) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(vector));
#endif
  return vector;
}

FMHA_ALWAYS_INLINE Floats splat(float value) { return value - Floats{}; }

constexpr int round_up(int count, int step) { return ceil_div(count, step) * step; }

// Rows of converted channels lie an odd number of cache lines apart, to spread over all the cache's sets.
constexpr int kRowStride = kMaxHeadSize + 16;
using Fp32Row = float[kRowStride];
