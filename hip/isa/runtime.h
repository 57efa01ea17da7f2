// The vendor's runtime: which GPU this is, and launching a kernel on it.
//
// A kernel is a class with `Arguments`, `kThreads`, `kBlocksPerUnit`, `kSharedBytes` and a device
// function `run(arguments, block, shared)`. Those constants belong to the target being compiled, so
// the host, which serves several targets, passes its own in a `Grid`.
#pragma once

#if defined(__HIP__)
#include "isa/amd_runtime.h"
#else
#include "isa/nvidia_runtime.h"
#endif
