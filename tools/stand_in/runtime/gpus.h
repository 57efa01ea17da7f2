// The GPUs that the stand-in offers, as FMHA_STAND_IN_GPUS lists them.
#pragma once

#include <string>
#include <vector>

namespace stand_in {

struct Gpu {
  std::string name;
  int major, minor, multiprocessors;
  int shared_bytes;                    // the most that a block can have
  std::vector<std::string> emulators;  // libraries of the kernels as this GPU computes them
};

const std::vector<Gpu>& gpus();

// Fails if there is no such device.
const Gpu& gpu(int device);

inline thread_local int current_device = 0;

}  // namespace stand_in
