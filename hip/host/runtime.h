// The vendor's runtime: which GPU this is, and launching a kernel on it.
//
// A kernel is a class with `Arguments`, `kThreads`, `kBlocksPerSm`, `kSmemBytes` and a device function
// `run(arguments, block, shared)`. It is named in lower case, as a profiler and fmha.explain show it.
#pragma once

#if defined(__HIP__)
#include "host/amd_runtime.h"
#else
#include "host/nvidia_runtime.h"
#endif
