// merge_states for a run of channels of one row and head; every back end spreads these over its threads.
#pragma once

#include "core/compensated_sum.h"
#include "core/params.h"

namespace fmha {

// Joins channels [begin, begin + kChannels), as far as there are any. The run at 0 also writes lse.
template <class Address, int kChannels>
FMHA_DEVICE void merge_state_channels(const MergeParams& params, int row, int head, int begin) {
  const Address lses = params.lses.at<Address>(row, head);
  const DType type = params.out.type;
  const int count = smaller(kChannels, params.out.channels - begin);

  // flash-attn marks an empty part with +inf.
  const auto lse_of = [&](int64_t part) {
    const float lse = load<float>(lses + part * params.lses_part_stride);
    return lse == kInfinity ? -kInfinity : lse;
  };

  float max = -kInfinity;
  for (int64_t part = 0; part < params.parts; ++part) max = larger(max, lse_of(part));

  CompensatedSum weights, weighted[kChannels];
  for (int64_t part = 0; part < params.parts; ++part) {
    const float lse = lse_of(part);
    if (lse == -kInfinity) continue;  // an empty part's `out` may hold anything
    const float weight = FMHA_MATH(expf)(lse - max);
    const Address values = params.outs.at<Address>(row, head, begin) + part * params.outs_part_stride;
    weights.add(weight);
    FMHA_UNROLL
    for (int i = 0; i < kChannels; ++i) {
      if (i < count) weighted[i].add(weight * widen(load_bits(values + i * element_size(type), type), type));
    }
  }

  const float sum = weights.value();
  FMHA_UNROLL
  for (int i = 0; i < kChannels; ++i) {
    const float value = sum == 0.0f ? 0.0f : weighted[i].value() / sum;
    if (i < count) store_bits(params.out.at<Address>(row, head, begin + i), type, narrow(value, type));
  }
  if (begin == 0) store(params.lse.at<Address>(row, head), max + FMHA_MATH(logf)(sum));
}

}  // namespace fmha
