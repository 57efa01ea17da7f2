// The kernel that joins the partial results of split-KV. A tile's splits share its rows out.
#pragma once

#include "attention/arguments.h"
#include "attention/epilogue.h"
#include "core/compensated_sum.h"

namespace fmha {

class combine_splits {
 public:
  using Arguments = CallArguments;
  static constexpr int kThreads = 256, kBlocksPerSm = 1, kSharedBytes = 0;

  static FMHA_DEVICE void run(const Arguments& arguments, uint32_t block, SharedAddress) {
    const PrefillParams& params = arguments.params;
    // The schedules' blocks follow one another.
    uint32_t index_of_schedule = 0;
    for (uint32_t own;
         block >= (own = arguments.schedules[index_of_schedule].partial_tiles * params.cache.heads);) {
      block -= own;
      ++index_of_schedule;
    }
    const Schedule& schedule = arguments.schedules[index_of_schedule];
    WorkItem work;
    if (!find_work<GlobalAddress, Numbering::partial_tiles>(params, schedule, block, work)) return;
    const uint32_t runs = params.out.channels / kRun;
    for (uint32_t index = isa::thread_index();; index += kThreads) {
      const uint32_t tile_row = work.split + index / runs * work.splits;
      if (tile_row >= work.rows) return;
      combine_run(params, schedule, work, tile_row, index % runs * kRun);
    }
  }

 private:
  static constexpr int kRun = 4;

  static FMHA_DEVICE void combine_run(const PrefillParams& params, const Schedule& schedule,
                                      const WorkItem& work, uint32_t tile_row, int channel) {
    const auto record = [&](uint32_t split) {
      return partial_record<GlobalAddress>(params, schedule, work, split, tile_row);
    };
    const auto state_of = [&](uint32_t split) {
      return bit_cast<SoftmaxState>(load<Words<2>>(record(split) + params.out.channels * 4));
    };

    SoftmaxState state{-kInfinity, 0.0f};
    for (uint32_t split = 0; split < work.splits; ++split)
      state.max = isa::max(state.max, state_of(split).max);
    CompensatedSum weights;  // lse shows an error that a 16-bit output hides
    float sums[kRun] = {};
    for (uint32_t split = 0; split < work.splits; ++split) {
      const SoftmaxState part = state_of(split);
      const auto values = load<Words<kRun>>(record(split) + channel * 4);
      const float weight = isa::exp2(part.max - exponent_origin(state.max));
      weights.add(weight * part.sum);
      FMHA_UNROLL
      for (int i = 0; i < kRun; ++i) sums[i] += weight * bit_cast<float>(values.word[i]);
    }
    state.sum = weights.value();

    const FinishedRow finished = finish_query(params, work, tile_row, state, channel == 0);
    const auto rounded = [&](int i) { return narrow(sums[i] * finished.factor, params.out.type); };
    store(finished.out + channel * 2, Words<2>{rounded(0) | rounded(1) << 16, rounded(2) | rounded(3) << 16});
  }
};

}  // namespace fmha
