// FP8 as the emulated target reads it. Not inlined, for the same reason as `pack`.
#pragma once

#include "isa/common.h"

namespace fmha::isa {

constexpr DType kHardwareFp8 = kTarget == Target::gfx942 ? DType::e4m3fnuz : DType::e4m3fn;

[[gnu::noinline]] inline float fp8_value(uint32_t bytes, int index) {
  return to_float(bytes >> 8 * index & 0xFF, kHardwareFp8);
}

[[gnu::noinline]] inline float f16_to_float(uint16_t bits) { return to_float(bits, DType::f16); }

}  // namespace fmha::isa
