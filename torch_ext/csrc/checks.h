// Turns each op's arguments into its kernel parameters, or raises. Looks at no tensor's values.
#pragma once

#include "argument.h"
#include "core/params.h"
#include "prefill_arguments.h"

namespace fmha {

enum class DeviceKind { cpu, gpu };

// A GPU moves q, out and the caches in pieces of this many bytes.
constexpr int kGpuAlignment = 16;
// Engines put a descale between the rows of a quantized cache, so those may be aligned to only this many.
constexpr int kQuantizedGpuAlignment = 4;

struct AppendArguments {
  Tensor k, k_cache, slots;
  OptionalTensor v, v_cache, k_descale, v_descale;
};

struct QuantizeArguments {
  Tensor x, cache, descale, slots;
  OptionalTensor tail, global_descale;
  OptionalTensor v, v_cache, v_descale, v_tail, v_global_descale;
};

struct SelectArguments {
  PrefillArguments attention;  // those that it shares with batch_prefill; `v_cache` is not one
  Tensor weights;
  int64_t top_k;
  OptionalTensor key_counts;
};

// Fills in all but where the results go; `out.type` and `out.channels` are those of a fresh result.
PrefillParams check_prefill(const PrefillArguments& arguments, DeviceKind device);
void check_prefill_results(const PrefillArguments& arguments, const Tensor& out, const OptionalTensor& lse,
                           PrefillParams& params);

WriteParams check_append(const AppendArguments& arguments, DeviceKind device);
WriteParams check_quantize(const QuantizeArguments& arguments, DeviceKind device);

// Fills in all but `out`.
SelectParams check_select(const SelectArguments& arguments, DeviceKind device);

// Fills in all but `out` and `lse`.
MergeParams check_merge(const Tensor& outs, const Tensor& lses);

}  // namespace fmha
