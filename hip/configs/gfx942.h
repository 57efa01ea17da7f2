// The kernels of MI300. A request gets the first that covers it.
#pragma once

#include "configs/cdna.h"

namespace fmha {

FMHA_16_BIT_KERNELS(gfx942_large_d64, CdnaLarge<Target::gfx942, 64>);
FMHA_16_BIT_KERNELS(gfx942_large_d128, CdnaLarge<Target::gfx942, 128>);
FMHA_16_BIT_KERNELS(gfx942_small_d64, CdnaSmall<Target::gfx942, 64>);
FMHA_16_BIT_KERNELS(gfx942_small_d128, CdnaSmall<Target::gfx942, 128>);
FMHA_16_BIT_KERNELS(gfx942_small_d256, CdnaSmall<Target::gfx942, 256>);
FMHA_16_BIT_KERNELS(gfx942_general_d64, General<CdnaSmall<Target::gfx942, 64>>);
FMHA_16_BIT_KERNELS(gfx942_general_d128, General<CdnaSmall<Target::gfx942, 128>>);
FMHA_16_BIT_KERNELS(gfx942_general_d256, General<CdnaSmall<Target::gfx942, 256>>);

}  // namespace fmha
