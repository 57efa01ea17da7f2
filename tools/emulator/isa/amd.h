// Stands in for hip/isa/amd.h.
#pragma once

#include "isa/common.h"
#include "machine/async.h"
#include "machine/mma.h"

namespace fmha::isa {

constexpr int kWarpLanes = 64;

template <int kCount>
struct Floats {
  float value[kCount];

  float operator[](int index) const { return value[index]; }
  float& operator[](int index) { return value[index]; }
  void operator*=(float factor) {
    for (float& each : value) each *= factor;
  }
};

using F32x4 = Floats<4>;
using F32x16 = Floats<16>;

template <class Block>
void keep_in_accumulators(Block&) {}
constexpr bool kMfmaResultsInAgprs = false;
template <class T>
T in_accumulator(T value) {
  return value;
}
template <class T>
T in_scalar_register(T value, Site site = Site::here()) {
  return bit_cast<T>(uniform(bit_cast<int>(value), site));
}
inline void keep_order() {}
template <class T>
void compute_by_here(const T&) {}
template <int kWaitStates>
void idle() {}
template <int kPriority>
void set_priority() {}

// Right only where nothing is rounded, which is all that the kernels ask of it.
inline uint32_t pack_f16_toward_zero(float low, float high) { return pack<DType::f16>(low, high); }

template <int kCount>
Floats<kCount> mfma(DType type, int depth, const uint32_t* a, const uint32_t* b, Floats<kCount> c,
                    Site site) {
  emulator::Mfma operands{{type, depth, a, b, c.value}, kCount == 4 ? 16 : 32};
  emulator::collective(operands, site);
  return c;
}

template <DType kType>
F32x16 mfma_32x32x8(Words<2> a, Words<2> b, const F32x16& c, Site site = Site::here()) {
  return mfma(kType, 8, a.word, b.word, c, site);
}

template <DType kType>
F32x4 mfma_16x16x16(Words<2> a, Words<2> b, const F32x4& c, Site site = Site::here()) {
  return mfma(kType, 16, a.word, b.word, c, site);
}

#if defined(FMHA_ISA_GFX950)

template <DType kType>
F32x4 mfma_16x16x32(Words<4> a, Words<4> b, const F32x4& c, Site site = Site::here()) {
  return mfma(kType, 32, a.word, b.word, c, site);
}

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

inline void copy_warp_to_shared(SharedAddress destination, GlobalAddress source, Site site = Site::here()) {
  emulator::start_copy(uniform(destination.offset, site) + 16 * running.lane(),
                       source.checked_for_reading(16, site), running.thread, site);
}

inline void wait_for_copies() { emulator::finish_copies(); }

#endif

}  // namespace fmha::isa
