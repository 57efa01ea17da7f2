// Compiles one kernel of the registry. The build writes a source file for each; see kernel_registry.py.
#pragma once

#include "configs/registry.h"
#include "host/dispatch.h"
#include "kernels/attention.h"

namespace fmha {

template <class Config>
struct Instance {
  static void launch(uint32_t blocks, const AttentionArguments& arguments, Stream stream) {
    launch_blocks<attention<Config>>(blocks, arguments, stream, TileShape<Config>::kSharedBytes);
  }

  static inline const bool kAdded = add_launcher(Config::kName, launch);
};

}  // namespace fmha
