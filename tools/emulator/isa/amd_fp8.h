// Stands in for hip/isa/amd_fp8.h.
#pragma once

#include "isa/amd.h"
#include "isa/fp8.h"

namespace fmha::isa {

template <bool kUpper>
Words<2> fp8_to_floats(uint32_t bytes) {
  return {bit_cast<uint32_t>(fp8_value(bytes, 2 * kUpper)),
          bit_cast<uint32_t>(fp8_value(bytes, 2 * kUpper + 1))};
}

#if defined(FMHA_ISA_GFX950)

template <DType kType, bool kUpper>
uint32_t fp8_to_pair(uint32_t bytes, float scale) {
  return pack<kType>(fp8_value(bytes, 2 * kUpper) * scale, fp8_value(bytes, 2 * kUpper + 1) * scale);
}

#endif

}  // namespace fmha::isa
