// Which kernel of the registry each request gets. Plain C++, so that a CPU-only build can answer too.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "configs/registry.h"
#include "core/params.h"
#include "host/device.h"

namespace fmha {

// The kernel for the requests of `min_rows` to `max_rows` packed rows.
struct Choice {
  const KernelInfo* kernel;
  uint32_t min_rows, max_rows;
};

namespace detail {

inline unsigned features_of(const PrefillParams& params) {
  const PagedCache& cache = params.cache;
  const auto flag = [](bool wanted, Feature feature) { return wanted ? feature : 0u; };
  return flag(is_fp8(cache.k.type), kFp8) | flag(!cache.k.is_linear(), kVectorizedCache) |
         flag(cache.k_descale.per_slot || cache.v_descale.per_slot, kSlotDescales) |
         flag(params.soft_cap > 0, kSoftCap) | flag(params.alibi_slopes.data, kAlibi) |
         flag(params.batch.mask_indptr.present, kCustomMask);
}

// The rows aside.
inline bool covers(const KernelInfo& kernel, const PrefillParams& params, const Device& device) {
  const PagedCache& cache = params.cache;
  return runs_on(kernel.architecture, *device.target) && kernel.output_type == params.out.type &&
         kernel.head_size >= cache.k.channels && kernel.value_head_size >= cache.v.channels &&
         (device.uses_wgmma || !kernel.uses_wgmma) && (features_of(params) & ~kernel.features) == 0;
}

[[noreturn]] inline void raise_uncovered(const PrefillParams& params, const Device& device, uint32_t rows) {
  std::string call = "head sizes " + std::to_string(params.cache.k.channels) + " and " +
                     std::to_string(params.cache.v.channels) +
                     (params.out.type == DType::f16 ? " in float16" : " in bfloat16");
  for (unsigned bit = 0; features_of(params) >> bit; ++bit) {
    if (features_of(params) >> bit & 1) call += std::string(", ") + kFeatureNames[bit];
  }
  throw std::runtime_error("fmha: no kernel of " + std::string(kTargetNames[int(*device.target)]) +
                           " covers " + call + ", for a request of " + std::to_string(rows) + " packed rows");
}

}  // namespace detail

// For every length that a request of the call could have, the first kernel that covers it; the longest come
// first. A request's kernel follows from its own rows alone, so its bits do not depend on the batch.
inline std::vector<Choice> choose_kernels(const PrefillParams& params, const Device& device) {
  std::vector<Choice> choices;
  const int64_t most_rows = int64_t{params.batch.rows} * params.group.value();
  for (uint32_t rows = 1; rows <= most_rows; rows = choices.front().max_rows + 1) {
    Choice choice{nullptr, rows, INT32_MAX};
    for (const KernelInfo& kernel : kRegistry) {
      if (kernel.max_rows < rows || !detail::covers(kernel, params, device)) continue;
      const bool starts_later = kernel.min_rows > rows;
      choice.max_rows = smaller(choice.max_rows, starts_later ? kernel.min_rows - 1 : kernel.max_rows);
      if (starts_later) continue;
      choice.kernel = &kernel;
      break;
    }
    if (!choice.kernel) detail::raise_uncovered(params, device, rows);
    choices.insert(choices.begin(), choice);
  }
  return choices;
}

}  // namespace fmha
