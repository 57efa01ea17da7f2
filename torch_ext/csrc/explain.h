// fmha.explain: the names of a call's GPU kernels, from the code that plans its launches.
#pragma once

#include <string>

#include "core/params.h"
#include "host/device.h"

namespace fmha {

// Joined by spaces.
std::string kernel_names(const PrefillParams& params, const Device& device);

// A typical GPU of `target`, which this machine and this build need not have.
Device device_of_target(const std::string& target);

}  // namespace fmha
