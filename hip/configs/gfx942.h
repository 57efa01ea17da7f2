// The kernels of MI300. A request gets the first that covers it.
#pragma once

#include "configs/entry.h"
#include "kernels/decode/config.h"
#include "kernels/fp8_matmul/config.h"
#include "kernels/generic/config.h"
#include "kernels/prefill/config.h"
#include "kernels/prefill_cdna/config.h"

namespace fmha {

FMHA_FP8_KERNELS(gfx942_fp8_matmul_d128, e4m3fnuz, Fp8MatmulConfig<Gfx942>);
FMHA_FP8_KERNELS(gfx942_fp8_matmul_vectorized_d128, e4m3fnuz, Fp8MatmulConfig<Gfx942, kVectorizedCache>);

FMHA_16_BIT_KERNELS(gfx942_decode_d64, DecodeConfig<Gfx942, 64>);
FMHA_16_BIT_KERNELS(gfx942_decode_d128, DecodeConfig<Gfx942, 128>);
FMHA_16_BIT_KERNELS(gfx942_decode_d256, DecodeConfig<Gfx942, 256>);
FMHA_16_BIT_KERNELS(gfx942_decode_vectorized_d128, DecodeConfig<Gfx942, 128, Kv16Bit, kVectorizedCache>);
FMHA_16_BIT_KERNELS(gfx942_decode_fnuz_d64, DecodeConfig<Gfx942, 64, KvFp8<DType::e4m3fnuz>>);
FMHA_16_BIT_KERNELS(gfx942_decode_fnuz_d128, DecodeConfig<Gfx942, 128, KvFp8<DType::e4m3fnuz>>);
FMHA_16_BIT_KERNELS(gfx942_decode_fnuz_d256, DecodeConfig<Gfx942, 256, KvFp8<DType::e4m3fnuz>>);
FMHA_16_BIT_KERNELS(gfx942_decode_vectorized_fnuz_d128,
                    DecodeConfig<Gfx942, 128, KvFp8<DType::e4m3fnuz>, kVectorizedCache>);
FMHA_16_BIT_KERNELS(gfx942_decode_fn_d128, DecodeConfig<Gfx942, 128, KvFp8<DType::e4m3fn>>);
FMHA_16_BIT_KERNELS(gfx942_decode_e5m2_d128, DecodeConfig<Gfx942, 128, KvFp8<DType::e5m2>>);

FMHA_16_BIT_KERNELS(gfx942_prefill_m256_d64, CdnaPrefillConfig<Gfx942, 64>);
FMHA_16_BIT_KERNELS(gfx942_prefill_m256_d128, CdnaPrefillConfig<Gfx942, 128>);
FMHA_16_BIT_KERNELS(gfx942_prefill_m256_d192_128, CdnaPrefillConfig<Gfx942, 192, 128>);
FMHA_16_BIT_KERNELS(gfx942_prefill_m128_pipelined_d256, CdnaPrefillConfig<Gfx942, 256>);
FMHA_16_BIT_KERNELS(gfx942_prefill_m256_fp8_d128, CdnaPrefillConfig<Gfx942, 128, 128, KvE4m3>);
FMHA_16_BIT_KERNELS(gfx942_prefill_m256_vectorized_d128,
                    CdnaPrefillConfig<Gfx942, 128, 128, Kv16Bit, kVectorizedCache>);
FMHA_16_BIT_KERNELS(gfx942_prefill_m256_vectorized_fp8_d128,
                    CdnaPrefillConfig<Gfx942, 128, 128, KvE4m3, kVectorizedCache>);

FMHA_16_BIT_KERNELS(gfx942_prefill_m128_d64, PrefillConfig<Gfx942, 64>);
FMHA_16_BIT_KERNELS(gfx942_prefill_m128_d128, PrefillConfig<Gfx942, 128>);
FMHA_16_BIT_KERNELS(gfx942_prefill_m128_d256, PrefillConfig<Gfx942, 256>);
FMHA_16_BIT_KERNELS(gfx942_prefill_m128_fallback_d64, FallbackPrefillConfig<Gfx942, 64>);
FMHA_16_BIT_KERNELS(gfx942_prefill_m128_fallback_d128, FallbackPrefillConfig<Gfx942, 128>);
FMHA_16_BIT_KERNELS(gfx942_prefill_m128_fallback_d256, FallbackPrefillConfig<Gfx942, 256>);

FMHA_MLA_AND_GENERIC_KERNELS(gfx942, Gfx942);

}  // namespace fmha
