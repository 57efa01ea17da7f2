// The kernels of MI350. A request gets the first that covers it.
#pragma once

#include "configs/cdna.h"

namespace fmha {

template <int kD, int kDv = kD>
struct Gfx950Large : CdnaLarge<Target::gfx950, kD, kDv> {
  // Its copies go straight to LDS, which frees the registers for a whole tile's scores.
  static constexpr int kStepKeys = 64;
};

FMHA_16_BIT_KERNELS(gfx950_large_d64, Gfx950Large<64>);
FMHA_16_BIT_KERNELS(gfx950_large_d128, Gfx950Large<128>);
FMHA_16_BIT_KERNELS(gfx950_small_d64, CdnaSmall<Target::gfx950, 64>);
FMHA_16_BIT_KERNELS(gfx950_small_d128, CdnaSmall<Target::gfx950, 128>);
FMHA_16_BIT_KERNELS(gfx950_small_d256, CdnaSmall<Target::gfx950, 256>);
FMHA_16_BIT_KERNELS(gfx950_general_d64, General<CdnaSmall<Target::gfx950, 64>>);
FMHA_16_BIT_KERNELS(gfx950_general_d128, General<CdnaSmall<Target::gfx950, 128>>);
FMHA_16_BIT_KERNELS(gfx950_general_d256, General<CdnaSmall<Target::gfx950, 256>>);

}  // namespace fmha
