// The instructions of the target being compiled, one per function and with no logic. The emulator
// replaces this folder, and nothing else.
#pragma once

#if defined(__HIP__)
#include "isa/amd.h"
#else
#include "isa/nvidia.h"
#endif

#if defined(FMHA_ISA_SM90A)
#include "isa/hopper.h"
#endif
