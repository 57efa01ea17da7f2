// What Hopper runs before the kernels of sm_80.h. A request gets the first that covers it.
#pragma once

#include "configs/entry.h"
#include "kernels/mla_sm90/config.h"
#include "kernels/prefill_sm90/config.h"

namespace fmha {

FMHA_16_BIT_KERNELS(sm90a_wgmma_d64, Sm90PrefillConfig<64>);
FMHA_16_BIT_KERNELS(sm90a_wgmma_d128, Sm90PrefillConfig<128>);
FMHA_16_BIT_KERNELS(sm90a_wgmma_d192_128, Sm90PrefillConfig<192, 128>);
FMHA_16_BIT_KERNELS(sm90a_wgmma_d256, Sm90PrefillConfig<256>);
FMHA_16_BIT_KERNELS(sm90a_wgmma_fn_d128, Sm90PrefillConfig<128, 128, KvFp8<DType::e4m3fn>>);
FMHA_16_BIT_KERNELS(sm90a_wgmma_fn_d256, Sm90PrefillConfig<256, 256, KvFp8<DType::e4m3fn>>);

FMHA_16_BIT_KERNELS(sm90a_wgmma_mla_d576, Sm90MlaConfig<>);
FMHA_16_BIT_KERNELS(sm90a_wgmma_mla_fn_d576, Sm90MlaConfig<KvFp8<DType::e4m3fn>>);
FMHA_16_BIT_KERNELS(sm90a_wgmma_d512, Sm90WideHeadConfig<512>);

}  // namespace fmha
