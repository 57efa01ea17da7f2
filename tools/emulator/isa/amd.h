// Stands in for hip/isa/amd.h.
#pragma once

#include "isa/common.h"
#include "machine/async.h"
#include "machine/mma.h"

namespace fmha::isa {

constexpr int kWarpLanes = 64;

struct F32x16 {
  float value[16];

  float operator[](int index) const { return value[index]; }
  float& operator[](int index) { return value[index]; }
  void operator*=(float factor) {
    for (float& each : value) each *= factor;
  }
};

inline void keep_in_accumulators(F32x16&) {}
inline float in_accumulator(float value) { return value; }

inline uint32_t permute_bytes(uint32_t high, uint32_t low, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int shift = 0; shift < 32; shift += 8)
    result |= (bytes >> (selector >> shift & 7) * 8 & 0xFF) << shift;
  return result;
}

inline F32x16 mfma(DType type, int depth, const uint32_t* a, const uint32_t* b, F32x16 c, Site site) {
  emulator::Mfma operands{{type, depth, a, b, c.value}};
  emulator::collective(operands, site);
  return c;
}

template <DType kType>
F32x16 mfma_32x32x8(Words<2> a, Words<2> b, const F32x16& c, Site site = Site::here()) {
  return mfma(kType, 8, a.word, b.word, c, site);
}

#if defined(FMHA_ISA_GFX950)

template <DType kType>
F32x16 mfma_32x32x16(Words<4> a, Words<4> b, const F32x16& c, Site site = Site::here()) {
  return mfma(kType, 16, a.word, b.word, c, site);
}

struct TransposingRead {
  template <class Lanes>
  static Words<2> result(int lane, Lanes given, Site) {
    const auto element = [&](int n) {
      return halfword(given(((lane & ~15) | (lane >> 2 & 3)) + 4 * n).word, lane & 3);
    };
    return {element(0) | element(1) << 16, element(2) | element(3) << 16};
  }
};

inline Words<2> load_transposed(SharedAddress address, Site site = Site::here()) {
  return exchange<TransposingRead, Words<2>, Words<2>>(load<Words<2>>(address, site), site);
}

struct SwapHalves {
  template <class Lanes>
  static Words<2> result(int lane, Lanes given, Site) {
    if (lane < 32) return {given(lane).word[0], given(lane + 32).word[0]};
    return {given(lane - 32).word[1], given(lane).word[1]};
  }
};

inline Words<2> swap_halves(uint32_t first, uint32_t second, Site site = Site::here()) {
  return exchange<SwapHalves, Words<2>, Words<2>>({first, second}, site);
}

// The hardware takes only lane 0's destination, so the others must agree with it.
inline void copy_to_shared(SharedAddress destination, GlobalAddress source, Site site = Site::here()) {
  uniform(destination.offset - 16 * running.lane(), site);
  emulator::start_copy(destination.offset, source.checked_for_reading(16, site), running.thread, site);
}

inline void wait_for_copies() { emulator::finish_copies(); }

#endif

}  // namespace fmha::isa
