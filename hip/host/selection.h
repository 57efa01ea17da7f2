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

inline int64_t all_packed_rows(const PrefillParams& params) {
  return int64_t{params.batch.rows} * params.group.value();
}

namespace detail {

inline unsigned flag(bool wanted, Feature feature) { return wanted ? feature : 0u; }

// Of K, or of V.
inline unsigned scaling_features(const CacheView& view, const DescaleView& descale,
                                 const BlockScaling& blocks, DType operand_type) {
  const unsigned features =
      flag(blocks.descale.data, blocks.descale_type == DType::f32 ? kFloatDescales : kByteDescales) |
      flag(blocks.tail.channels > 0, kTail) | flag(!view.is_aligned(), kUnalignedCache);
  const bool is_block_scaled = features || view.type == DType::i8 || view.type == DType::e2m1;
  return features |
         flag(is_block_scaled && !is_usual_scaling(view, descale, blocks, operand_type), kUnusualScaling);
}

inline unsigned features_of(const PrefillParams& params) {
  const PagedCache& cache = params.cache;
  return scaling_features(cache.k, cache.k_descale, cache.k_blocks, params.out.type) |
         scaling_features(cache.v, cache.v_descale, cache.v_blocks, params.out.type) |
         flag(params.out_scale, kOutScale) | flag(!cache.k.is_linear(), kVectorizedCache) |
         flag(cache.k_descale.per_slot || cache.v_descale.per_slot, kSlotDescales) |
         flag(params.soft_cap > 0, kSoftCap) |
         flag(params.soft_cap > 0 &&
                  params.soft_cap != clamped(params.soft_cap, kLeastUsualSoftCap, kMostUsualSoftCap),
              kUnusualSoftCap) |
         flag(params.alibi_slopes.data, kAlibi) | flag(params.batch.mask_indptr.present, kCustomMask) |
         flag(params.batch_invariant, kBatchInvariant) | flag(params.window.chunks.size() > 0, kChunks) |
         flag(params.window.chunks.size() > 0 && params.window.right > 0, kChunkEnds) |
         flag(params.key_spans.firsts.present, kKeySpans) | flag(params.key_lists.blocks.present, kKeyLists) |
         flag(params.key_spans.firsts.present && params.window.sink_tokens > 0, kSpansWithSinks) |
         flag(cache.v_inside_k, kValuesInsideKeys) | flag(params.attn_mask.present, kAttnMask);
}

// Whether it takes the call, for requests of some length.
inline bool covers(const KernelInfo& kernel, const PrefillParams& params, unsigned features,
                   const Device& device) {
  const PagedCache& cache = params.cache;
  return runs_on(kernel.architecture, *device.target) && kernel.output_type == params.out.type &&
         kernel.head_dim >= params.q.channels && kernel.head_dim_v >= params.out.channels &&
         kernel.min_head_dim <= larger(params.q.channels, params.out.channels) &&
         (device.allows_wgmma || !kernel.uses_wgmma) && (features & ~(kernel.features | kPermissions)) == 0 &&
         (kernel.required_features & ~features) == 0 && kernel.query_dtypes & bit_of(params.q.type) &&
         kernel.cache_dtypes & bit_of(cache.k.type);
}

[[noreturn]] inline void raise_uncovered(const PrefillParams& params, const Device& device, uint32_t rows) {
  std::string call = "head sizes " + std::to_string(params.q.channels) + " and " +
                     std::to_string(params.out.channels) +
                     (params.out.type == DType::f16 ? " in float16" : " in bfloat16") +
                     (is_quantized(params.cache.k.type) ? ", a quantized cache" : "");
  for (unsigned bit = 0; features_of(params) >> bit; ++bit) {
    if (features_of(params) >> bit & 1) call += std::string(", ") + kFeatureNames[bit];
  }
  throw std::runtime_error("fmha: no kernel of " + std::string(info_of(*device.target).name) + " covers " +
                           call + ", for a request of " + std::to_string(rows) + " packed rows");
}

// For each length from one token up to `most_rows`, the first kernel that covers it.
inline std::vector<Choice> first_covering(const PrefillParams& params, const Device& device,
                                          int64_t most_rows) {
  const unsigned features = features_of(params);
  std::vector<Choice> choices;
  for (uint32_t rows = params.group.value(); rows <= most_rows; rows = choices.back().max_rows + 1) {
    Choice choice{nullptr, rows, INT32_MAX};
    for (const KernelInfo& kernel : kRegistry) {
      if (kernel.max_rows < rows || !covers(kernel, params, features, device)) continue;
      const bool starts_later = kernel.min_rows > rows;
      choice.max_rows = smaller(choice.max_rows, starts_later ? kernel.min_rows - 1 : kernel.max_rows);
      if (starts_later) continue;
      choice.kernel = &kernel;
      break;
    }
    if (!choice.kernel) raise_uncovered(params, device, rows);
    choices.push_back(choice);
  }
  return choices;
}

// Saves launches: the kernel for the longest requests takes those of middle length too.
inline std::vector<Choice> shortest_and_longest(std::vector<Choice> choices) {
  if (choices.size() <= 2) return choices;
  choices.back().min_rows = choices[1].min_rows;
  return {choices.front(), choices.back()};
}

}  // namespace detail

// The kernel for the shortest requests comes first. A kernel's bounds on rows are only a preference: each
// computes a request of any length.
inline std::vector<Choice> choose_kernels(const PrefillParams& params, const Device& device) {
  if (params.key_lists.blocks.present) {
    // Each token has keys of its own, so it is as a request of one token.
    return {{detail::first_covering(params, device, params.group.value()).front().kernel, 1, INT32_MAX}};
  }
  if (params.num_splits == 1) {
    // A request's kernel must follow from its own rows alone, so no hint can rule one out.
    return detail::shortest_and_longest(detail::first_covering(params, device, INT32_MAX));
  }
  const int64_t hinted_rows =
      smaller<int64_t>(params.max_seqlen_q_hint, params.batch.rows) * params.group.value();
  if (hinted_rows <= 0) return detail::first_covering(params, device, all_packed_rows(params));

  std::vector<Choice> choices = detail::first_covering(params, device, hinted_rows);
  if (hinted_rows < all_packed_rows(params)) choices.back().max_rows = INT32_MAX;  // the hint may be wrong
  // A step that verifies drafts is bound by memory, so the requests without any need no kernel of their own.
  const KernelInfo& longest = *choices.back().kernel;
  if (longest.most_planned_requests > 0 && hinted_rows <= longest.block_m)
    return {{&longest, 1, choices.back().max_rows}};
  return detail::shortest_and_longest(choices);
}

}  // namespace fmha
