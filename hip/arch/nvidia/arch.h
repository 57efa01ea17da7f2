// NVIDIA's side of arch/arch.h.
#pragma once

#include "arch/nvidia/fp8_gemm.h"
#include "arch/nvidia/lane_loads.h"
#include "arch/nvidia/mma_16_rows.h"
#include "arch/nvidia/mma_sync.h"

namespace fmha {

template <class Traits>
using MmaOf = typename Traits::template Mma<Traits>;

#if defined(FMHA_ISA_FP8_MMA_SYNC)
constexpr bool kHasOptionalFp8Mma = true;
#else
constexpr bool kHasOptionalFp8Mma = false;
#endif

}  // namespace fmha
