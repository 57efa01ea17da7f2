// The GPU that a library emulates. Each library defines this, so the rest of the machine serves all.
#pragma once

#include "isa/target.h"

namespace emulator {

fmha::Target emulated_target();

}  // namespace emulator
