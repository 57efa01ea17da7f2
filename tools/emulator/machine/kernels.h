// The kernels that a library holds, and running a grid of one.
#pragma once

#include <typeinfo>

#include "host/device.h"

namespace emulator {

struct Kernel {
  std::string name;
  int threads, warp_lanes, argument_bytes;
  void (*run)(const void* arguments, uint32_t block);
};

const Kernel& list_kernel(const std::type_info& type, int threads, int warp_lanes, int argument_bytes,
                          void (*run)(const void* arguments, uint32_t block));

// Throws std::runtime_error with the first finding.
void run_grid(const Kernel& kernel, fmha::Grid grid, const void* arguments);

}  // namespace emulator

// For a stand-in GPU runtime, which gets a kernel's name and its arguments as bytes.
#pragma GCC visibility push(default)
extern "C" {

// Null if the library has no kernel of that class.
const emulator::Kernel* find_kernel(const char* class_name);

// Returns null, or the first finding.
const char* run_found_kernel(const emulator::Kernel* kernel, fmha::Grid grid, const void* arguments);
}
#pragma GCC visibility pop
