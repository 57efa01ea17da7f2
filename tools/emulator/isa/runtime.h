// Stands in for hip/isa/runtime.h.
#pragma once

#include <cxxabi.h>

#include <memory>
#include <stdexcept>
#include <typeinfo>

#include "core/device.h"
#include "isa/isa.h"
#include "machine/settings.h"

namespace fmha::isa {

template <class Kernel>
void launch(Grid grid, typename Kernel::Arguments arguments, Stream) {
  static const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(typeid(Kernel).name(), nullptr, nullptr, nullptr), free);
  if (grid.blocks == 0 || grid.threads != Kernel::kThreads)
    throw std::runtime_error("fmha: an invalid launch");
  const emulator::Launch launch{name.get(), grid.threads, kWaveLanes, grid.shared_bytes,
                                [&](uint32_t block) { Kernel::run(arguments, block, SharedAddress{0}); }};
  emulator::start_global_launch();
  for (uint32_t block = 0; block < grid.blocks; ++block)
    emulator::run_block(launch, grid.first_block + block);
}

// The emulator numbers its devices by their compute units, since the product caches this by index.
template <class>
Device query_device(int index) {
  return {"the emulator", FMHA_BUILT_TARGETS, kTarget, index, kTarget == Target::sm_90a};
}

inline bool is_capturing(Stream) { return false; }

constexpr const char* kTargetsVariable = "";

}  // namespace fmha::isa
