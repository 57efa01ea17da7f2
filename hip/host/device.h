// What the host knows of a GPU and of a launch on it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "arch/targets.h"

namespace fmha {

struct Device {
  std::string name;
  std::string architecture;      // as a build names it; empty if fmha does not support it
  std::optional<Target> target;  // absent if this build has no kernels that run on it
  int compute_units;
  int shared_bytes_per_sm;
  bool allows_wgmma = true;  // FMHA_WGMMA=0 clears it

  bool uses_wgmma() const { return target == Target::sm_90a && allows_wgmma; }
};

inline std::string explain_uncovered(const Device& device, const std::string& built_targets,
                                     const std::string& targets_variable) {
  const std::string problem =
      "fmha: no kernel for " + device.name + "; this build holds " + built_targets + ". ";
  if (device.architecture.empty()) {
    return problem + "fmha needs gfx942, gfx950, or NVIDIA compute capability 8.0 or later.";
  }
  return problem + "In fmha's source folder, rebuild with: " + targets_variable + "=" + device.architecture +
         " pip install --no-build-isolation .";
}

struct Grid {
  uint32_t first_block, blocks;
  int threads, shared_bytes;
};

using Stream = void*;

}  // namespace fmha
