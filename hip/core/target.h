// The families of GPU that have kernels of their own.
#pragma once

namespace fmha {

// `sm_80` stands for every NVIDIA GPU from compute capability 8.0 on: all of them run `mma.sync`.
// `sm_90a` has those same kernels, and the `wgmma` one too.
enum class Target { gfx942, gfx950, sm_80, sm_90a };

}  // namespace fmha
