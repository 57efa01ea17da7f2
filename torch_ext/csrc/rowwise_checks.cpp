// The checks of append_kv, quantize_kv and merge_states.
#include "cache_checks.h"
#include "core/limits.h"
#include "error.h"

namespace fmha {
namespace {

IndexView check_slots(const Tensor& tensor, const Argument& source) {
  const Argument slots("slots", tensor);
  slots.require_shape({source.size(0)}, "[T]");
  slots.require_device_of(source);
  require_rows_within_limits(source, source.size(0), source.size(1));
  return slots.as_indices();
}

// The rows of V that go with `k`, or none.
RowsView check_new_values(const OptionalTensor& tensor, const Argument& k, DType type,
                          const PagedCache& cache) {
  if (!tensor) return {nullptr, 0, 0, 0, type};
  const Argument v("v", *tensor);
  v.require_dtype({type});
  v.require_shape({k.size(0), cache.heads, cache.v_channels()}, "[T, Hk, Dv]");
  v.require_device_of(k);
  return v.as_rows(type);
}

}  // namespace

WriteParams check_append(const AppendArguments& arguments, DeviceKind device) {
  const Argument k("k", arguments.k), k_cache("k_cache", arguments.k_cache);
  FMHA_REQUIRE(arguments.v.has_value() == arguments.v_cache.has_value(),
               "v and v_cache go together, got only ", arguments.v ? "v" : "v_cache");
  FMHA_REQUIRE(arguments.v || !arguments.v_descale, "v_descale needs v and v_cache, got None for both");
  std::optional<Argument> v_cache;
  if (arguments.v_cache) v_cache.emplace("v_cache", *arguments.v_cache);
  const DType type = require_activation_dtype(k, device);

  WriteParams params{};
  PagedCache& cache = params.cache;
  cache = check_cache(k_cache, v_cache ? &*v_cache : nullptr, k, type, device);
  k.require_shape({kAnySize, cache.heads, cache.k.channels}, "[T, Hk, D]");
  params.v = check_new_values(arguments.v, k, type, cache);
  params.slots = check_slots(arguments.slots, k);

  const OptionalTensor no_tail;
  check_scaling({arguments.k_descale, no_tail}, {arguments.v_descale, no_tail}, k, std::nullopt, device,
                cache);
  params.k = k.as_rows(type);
  params.rows = int32_t(k.size(0));
  return params;
}

WriteParams check_quantize(const QuantizeArguments& arguments, DeviceKind device) {
  const Argument x("x", arguments.x);
  const DType type = x.require_dtype({DType::f32, DType::f16, DType::bf16});
  if (arguments.v || arguments.v_cache || arguments.v_descale || arguments.v_tail ||
      arguments.v_global_descale) {
    FMHA_REQUIRE(arguments.v && arguments.v_cache && arguments.v_descale,
                 "writing V needs v, v_cache and v_descale, got None for ",
                 !arguments.v         ? "v"
                 : !arguments.v_cache ? "v_cache"
                                      : "v_descale");
  }
  WriteParams params{};
  const PagedCache& cache = params.cache = check_cache_to_quantize(arguments, x, type, device);
  x.require_shape({kAnySize, cache.heads, cache.k_channels()}, "[T, Hk, D]");
  params.k = x.as_rows(type);
  params.v = check_new_values(arguments.v, x, type, cache);
  params.slots = check_slots(arguments.slots, x);
  params.rows = int32_t(x.size(0));
  return params;
}

MergeParams check_merge(const Tensor& outs_tensor, const Tensor& lses_tensor) {
  const Argument outs("outs", outs_tensor), lses("lses", lses_tensor);
  const DType type = outs.require_dtype({DType::f32, DType::f16, DType::bf16});
  outs.require_shape({kAnySize, kAnySize, kAnySize, kAnySize}, "[N, T, Hq, Dv]");
  FMHA_REQUIRE(outs.size(3) >= 1 && outs.size(3) <= kMaxValueHeadSize, "the head size of outs must be 1 to ",
               kMaxValueHeadSize, ", got ", outs.size(3));
  require_rows_within_limits(outs, outs.size(1), outs.size(2));
  lses.require_type(ScalarType::Float);
  lses.require_shape({outs.size(0), outs.size(2), outs.size(1)}, "[N, Hq, T]");
  lses.require_device_of(outs);

  MergeParams params{};
  params.outs = outs.as_rows(type);
  params.lses = lses.as_lse();
  params.outs_part_stride = outs.stride(0);
  params.lses_part_stride = lses.stride(0);
  params.parts = outs.size(0);
  params.rows = int32_t(outs.size(1));
  params.heads = int32_t(outs.size(2));
  return params;
}

}  // namespace fmha
