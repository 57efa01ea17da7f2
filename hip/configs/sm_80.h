// The mma.sync kernels, which every NVIDIA GPU runs. A request gets the first that covers it.
#pragma once

#include "configs/entry.h"
#include "kernels/decode/config.h"
#include "kernels/fp8_matmul/config.h"
#include "kernels/generic/config.h"
#include "kernels/prefill/config.h"

namespace fmha {

FMHA_FP8_KERNELS(sm89_fp8_matmul_d128, e4m3fn, Fp8MatmulConfig<Sm80>);

FMHA_16_BIT_KERNELS(sm80_decode_d64, DecodeConfig<Sm80, 64>);
FMHA_16_BIT_KERNELS(sm80_decode_d128, DecodeConfig<Sm80, 128>);
FMHA_16_BIT_KERNELS(sm80_decode_d256, DecodeConfig<Sm80, 256>);
FMHA_16_BIT_KERNELS(sm80_decode_vectorized_d128, DecodeConfig<Sm80, 128, Kv16Bit, kVectorizedCache>);
FMHA_16_BIT_KERNELS(sm80_decode_fn_d128, DecodeConfig<Sm80, 128, KvFp8<DType::e4m3fn>>);
FMHA_16_BIT_KERNELS(sm80_decode_fn_d256, DecodeConfig<Sm80, 256, KvFp8<DType::e4m3fn>>);
FMHA_16_BIT_KERNELS(sm80_decode_vectorized_fn_d128,
                    DecodeConfig<Sm80, 128, KvFp8<DType::e4m3fn>, kVectorizedCache>);
FMHA_16_BIT_KERNELS(sm80_decode_fnuz_d128, DecodeConfig<Sm80, 128, KvFp8<DType::e4m3fnuz>>);
FMHA_16_BIT_KERNELS(sm80_decode_e5m2_d128, DecodeConfig<Sm80, 128, KvFp8<DType::e5m2>>);

FMHA_16_BIT_KERNELS(sm80_prefill_m128_d64, LongPrefillConfig<Sm80, 64>);
FMHA_16_BIT_KERNELS(sm80_prefill_m128_d128, LongPrefillConfig<Sm80, 128>);
// A kernel of its own, since chunks change how ptxas schedules the whole loop. Llama 4 has this head size.
FMHA_16_BIT_KERNELS(sm80_prefill_m128_chunks_d128, LongPrefillConfig<Sm80, 128, Kv16Bit, kChunks>);
FMHA_16_BIT_KERNELS(sm80_prefill_m64_d64, PrefillConfig<Sm80, 64>);
FMHA_16_BIT_KERNELS(sm80_prefill_m64_d128, PrefillConfig<Sm80, 128>);
FMHA_16_BIT_KERNELS(sm80_prefill_m64_d256, PrefillConfig<Sm80, 256>);
FMHA_16_BIT_KERNELS(sm80_prefill_m64_fallback_d64, FallbackPrefillConfig<Sm80, 64>);
FMHA_16_BIT_KERNELS(sm80_prefill_m64_fallback_d128, FallbackPrefillConfig<Sm80, 128>);
FMHA_16_BIT_KERNELS(sm80_prefill_m64_fallback_d256, FallbackPrefillConfig<Sm80, 256>);

FMHA_MLA_AND_GENERIC_KERNELS(sm80, Sm80);

}  // namespace fmha
