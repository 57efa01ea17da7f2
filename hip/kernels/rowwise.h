// append_kv, quantize_kv and merge_states: a block for each few (row, head) pairs, a thread for each vector
// of channels.
#pragma once

#include "core/merge_states.h"
#include "core/quantize_kv.h"
#include "isa/isa.h"

namespace fmha {

struct RowwiseKernel {
  static constexpr int kThreads = 256, kBlocksPerSm = 1, kSmemBytes = 0;
  static constexpr int kChannels = ElementVector::kCount, kThreadsPerRow = 16,
                       kRowsPerBlock = kThreads / kThreadsPerRow;

  static constexpr uint32_t blocks(int64_t rows, int64_t heads) {
    return uint32_t(ceil_div<int64_t>(rows * heads, kRowsPerBlock));
  }

  // Calls `visit(row, head, first channel)` for this thread's vectors.
  template <class Visit>
  static FMHA_DEVICE void for_each_vector(uint32_t block, uint32_t rows, uint32_t heads, int channels,
                                          Visit visit) {
    const uint32_t index = block * kRowsPerBlock + isa::thread_index() / kThreadsPerRow;
    if (index >= rows * heads) return;
    for (int channel = isa::thread_index() % kThreadsPerRow * kChannels; channel < channels;
         channel += kThreadsPerRow * kChannels) {
      visit(index / heads, index % heads, channel);
    }
  }
};

struct append_kv : RowwiseKernel {
  using Arguments = WriteParams;

  static FMHA_DEVICE void run(const WriteParams& params, uint32_t block, isa::SharedAddress) {
    const int channels = larger(params.k.channels, params.v.channels);
    for_each_vector(block, params.rows, params.cache.heads, channels, [&](int row, int head, int channel) {
      append_kv_channels<isa::GlobalAddress>(params, row, head, channel, channel + kChannels);
    });
  }
};

struct quantize_kv : RowwiseKernel {
  using Arguments = WriteParams;

  static FMHA_DEVICE void run(const WriteParams& params, uint32_t block, isa::SharedAddress) {
    const int channels = larger(params.k.channels, params.v.channels);
    // ROCm 6.4 would make so long a function a call, which needs scratch.
    const auto write = [&](int row, int head, int channel) __attribute__((always_inline)) {
      quantize_kv_channels<isa::GlobalAddress>(params, row, head, channel);
    };
    for_each_vector(block, params.rows, params.cache.heads, channels, write);
  }
};

struct merge_states : RowwiseKernel {
  using Arguments = MergeParams;

  static FMHA_DEVICE void run(const MergeParams& params, uint32_t block, isa::SharedAddress) {
    for_each_vector(block, params.rows, params.heads, params.out.channels,
                    [&](int row, int head, int channel) {
                      merge_state_channels<isa::GlobalAddress, kChannels>(params, row, head, channel);
                    });
  }
};

}  // namespace fmha
