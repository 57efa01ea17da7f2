// What Hopper runs before the kernels of sm_80.h. A request gets the first that covers it.
#pragma once

#include "configs/entry.h"
#include "kernels/fp8_matmul/config.h"
#include "kernels/prefill_sm90/config.h"

namespace fmha {

FMHA_FP8_KERNELS(sm90a_wgmma_fp8_matmul_d128, e4m3fn, Fp8MatmulConfig<Sm90a>);

FMHA_16_BIT_KERNELS(sm90a_wgmma_d64, Sm90PrefillConfig<64>);
FMHA_16_BIT_KERNELS(sm90a_wgmma_d128, Sm90PrefillConfig<128>);
FMHA_16_BIT_KERNELS(sm90a_wgmma_d256, Sm90PrefillConfig<256>);

}  // namespace fmha
