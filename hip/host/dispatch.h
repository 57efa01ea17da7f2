// Launching a grid, and finding a registered kernel by its name.
#pragma once

#include "attention/arguments.h"
#include "host/runtime.h"

namespace fmha {

// HIP counts a launch's threads in 32 bits, so a huge grid goes in slices.
template <class Kernel>
void launch_blocks(uint32_t blocks, const typename Kernel::Arguments& arguments, Stream stream,
                   int shared_bytes = Kernel::kSmemBytes) {
  constexpr uint64_t kSlice = 1 << 22;
  for (uint64_t first = 0; first < blocks; first += kSlice) {
    const Grid grid{uint32_t(first), uint32_t(smaller(kSlice, blocks - first)), Kernel::kThreads,
                    shared_bytes};
    runtime::launch<Kernel>(grid, arguments, stream);
  }
}

using AttentionLauncher = void (*)(uint32_t blocks, const AttentionArguments& arguments, Stream stream);

// Each instance calls this as the library loads.
bool add_launcher(const char* kernel_name, AttentionLauncher launcher);

}  // namespace fmha
