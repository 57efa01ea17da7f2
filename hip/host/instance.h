// Compiles one kernel of the registry. The build writes a source file for each; see configs/registry.py.
#pragma once

#include "host/dispatch.h"
#include "kernels/attention.h"

namespace fmha {

template <class Config>
struct Instance {
  static void launch(uint32_t blocks, const AttentionArguments& arguments, Stream stream) {
    launch_blocks<attention<Config>>(blocks, arguments, stream, KernelShape<Config>::kSmemBytes);
  }

  static inline const bool kAdded = add_launcher(Config::kName, launch);
};

}  // namespace fmha
