// The families of GPU that have kernels of their own. arch/targets.h says what each can do.
#pragma once

#include "core/numeric.h"

namespace fmha {

// `sm_80` stands for every NVIDIA GPU from compute capability 8.0 on: all of them run `mma.sync`.
enum class Target { gfx942, gfx950, sm_80, sm_90a };

// Whether a kernel that is written for `architecture` runs on `target`.
constexpr bool runs_on(Target architecture, Target target) {
  return architecture == target || (architecture == Target::sm_80 && target == Target::sm_90a);
}

// The instructions that must lie between an MFMA of four or more passes and a use of its result.
constexpr int mfma_wait_states(int passes, Target target) { return passes + 3 + (target == Target::gfx950); }

}  // namespace fmha
