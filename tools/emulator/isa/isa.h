// Stands in for hip/isa/isa.h. The build defines EMULATED_TARGET, and the FMHA_ISA_ macros of that target.
#pragma once

#if defined(FMHA_ISA_AMD)
#include "isa/amd.h"
#include "isa/amd_fp8.h"
#else
#include "isa/hopper.h"
#include "isa/nvidia.h"
#include "isa/nvidia_fp8.h"
#endif
