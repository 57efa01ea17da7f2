// The instructions of the target being compiled, one per function and with no logic. The emulator
// replaces this folder, and nothing else.
#pragma once

#if defined(__HIP__)
#include "isa/amd.h"
#include "isa/amd_fp8.h"
#else
#include "isa/hopper.h"
#include "isa/nvidia.h"
#include "isa/nvidia_fp8.h"
#endif
