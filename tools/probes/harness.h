// Runs a small test kernel through `isa/`, so that one source serves the emulator and a real GPU.
#pragma once

#include <string>

#include "host/runtime.h"

namespace fmha {

struct HarnessArguments {
  int which;
  const void* input;
  void* output;
};

struct HarnessKernel {
  using Arguments = HarnessArguments;
  static constexpr int kThreads = 128, kBlocksPerSm = 1, kSmemBytes = 32 << 10;
};

// Returns null, or the error's text.
template <class Kernel>
const char* run_in_harness(HarnessArguments arguments, uint32_t blocks) {
  static std::string message;
  try {
    runtime::launch<Kernel>({0, blocks, Kernel::kThreads, Kernel::kSmemBytes}, arguments, nullptr);
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace fmha

#define FMHA_EXPORT_HARNESS(Kernel)                                                                         \
  extern "C" __attribute__((visibility("default"))) const char* run_kernel(int which, const void* input,    \
                                                                           void* output, uint32_t blocks) { \
    return fmha::run_in_harness<Kernel>({which, input, output}, blocks);                                    \
  }
