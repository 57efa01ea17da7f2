// Turns each op's arguments into its kernel parameters, or raises. Looks at no tensor's values.
#pragma once

#include "argument.h"
#include "core/params.h"

namespace fmha {

enum class DeviceKind { cpu, gpu };

// A GPU moves q, out and the caches in pieces of this many bytes.
constexpr int kGpuAlignment = 16;

// The arguments of batch_prefill, in the schema's order.
struct PrefillArguments {
  Tensor q, k_cache, v_cache, cu_seqlens_q, page_table;
  OptionalTensor seqlens_k, kv_indptr, kv_last_page_lens, q_offsets;
  int64_t max_seqlen_q, max_seqlen_k;
  std::optional<double> softmax_scale;
  bool causal;
  int64_t window_left, window_right, sink_tokens;
  OptionalTensor sink_logits;
  double logits_soft_cap;
  OptionalTensor alibi_slopes, custom_mask, mask_indptr, q_descale, k_descale, v_descale;
  int64_t num_splits;
};

struct AppendArguments {
  Tensor k, v, k_cache, v_cache, slots;
  OptionalTensor k_descale, v_descale;
};

// Fills in all but where the results go; `out.type` and `out.channels` are those of a fresh result.
PrefillParams check_prefill(const PrefillArguments& arguments, DeviceKind device);
void check_prefill_results(const PrefillArguments& arguments, const Tensor& out, const OptionalTensor& lse,
                           PrefillParams& params);

AppendParams check_append(const AppendArguments& arguments, DeviceKind device);

// Fills in all but `out` and `lse`.
MergeParams check_merge(const Tensor& outs, const Tensor& lses);

}  // namespace fmha
