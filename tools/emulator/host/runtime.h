// Stands in for hip/host/runtime.h.
#pragma once

#include <typeinfo>

#include "host/device.h"
#include "isa/isa.h"
#include "machine/kernels.h"
#include "machine/settings.h"

namespace fmha::runtime {

using namespace isa;

template <class Kernel>
void run_kernel(const void* arguments, uint32_t block) {
  Kernel::run(*static_cast<const typename Kernel::Arguments*>(arguments), block, SharedAddress{0});
}

// Listed when the library loads, as a vendor's runtime lists each kernel that the host can launch.
template <class Kernel>
const emulator::Kernel& listed_kernel = emulator::list_kernel(
    typeid(Kernel), Kernel::kThreads, kWarpLanes, sizeof(typename Kernel::Arguments), run_kernel<Kernel>);

template <class Kernel>
void launch(Grid grid, typename Kernel::Arguments arguments, Stream) {
  emulator::run_grid(listed_kernel<Kernel>, grid, &arguments);
}

// The emulator numbers its devices by their compute units, since the product caches this by index.
template <class>
Device query_device(int index) {
  return {"the emulator", FMHA_BUILT_TARGETS, kTarget, index, info_of(kTarget).smem_bytes_per_sm};
}

inline bool is_capturing(Stream) { return false; }

constexpr const char* kTargetsVariable = "";

}  // namespace fmha::runtime
