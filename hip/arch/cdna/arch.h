// AMD's side of arch/arch.h.
#pragma once

#include <type_traits>

#include "arch/cdna/lane_loads.h"
#include "arch/cdna/mfma_hazards.h"
#include "arch/cdna/mma_16_rows.h"

#if defined(FMHA_ISA_GFX950)
#include "arch/cdna/mma_gfx950.h"
#else
#include "arch/cdna/mma_gfx942.h"
#endif

namespace fmha {

template <class Traits>
using MmaOf =
    std::conditional_t<Traits::kWaitsForMfmas, WithWaitStates<typename Traits::template Mma<Traits>>,
                       typename Traits::template Mma<Traits>>;

}  // namespace fmha
