// Launching by run-time values. Each instance file compiles `launch_attention` for one type and bucket.
#pragma once

#include "arch/tile_table.h"
#include "isa/runtime.h"
#include "pipeline/arguments.h"

namespace fmha {

// HIP counts a launch's threads in 32 bits, so a huge grid goes in slices.
template <class Kernel>
void launch_blocks(uint32_t blocks, int threads, int shared_bytes,
                   const typename Kernel::Arguments& arguments, Stream stream) {
  constexpr uint64_t kSlice = 1 << 22;
  for (uint64_t first = 0; first < blocks; first += kSlice) {
    isa::launch<Kernel>({uint32_t(first), uint32_t(smaller(kSlice, blocks - first)), threads, shared_bytes},
                        arguments, stream);
  }
}

struct AttentionLaunch {
  Target target;
  TileKind kind;
  uint32_t blocks;
  AttentionArguments arguments;
  Stream stream;
};

template <DType kType, int kBucket>
void launch_attention(const AttentionLaunch& launch);

}  // namespace fmha
