#include "cache_checks.h"

#include "core/limits.h"
#include "error.h"

namespace fmha {
namespace {

void view_linear(const Argument& tensor, CacheView& view) {
  const int last = tensor.rank() - 1;
  view.token_stride = tensor.rank() == 4 ? tensor.stride(1) : 0;
  view.head_stride = tensor.stride(last - 1);
  view.channel_stride = element_size(view.type);
}

void view_vectorized(const Argument& k, const Argument& v, int run, PagedCache& cache) {
  cache.k.head_stride = k.stride(1);
  cache.k.channel_stride = k.stride(2);
  cache.k.token_stride = k.stride(3);
  cache.v.head_stride = v.stride(1);
  cache.v.token_stride = v.stride(2);
  cache.v.channel_stride = v.stride(3);
  cache.k.channel_shift = cache.v.token_shift = __builtin_ctz(run);
}

int32_t check_head_size(const Argument& tensor, int64_t size, DType type) {
  const int multiple = is_fp8(type) ? 16 : 8;
  FMHA_REQUIRE(size > 0 && size <= kMaxHeadSize && size % multiple == 0, "the head size of ", tensor.name(),
               " must be a multiple of ", multiple, " up to ", kMaxHeadSize, " in ", name_of(type), ", got ",
               size, " (shape ", tensor.shape(), ")");
  return int32_t(size);
}

}  // namespace

DType require_activation_dtype(const Argument& activations, DeviceKind device) {
  if (device == DeviceKind::gpu) {
    return activations.require_dtype({DType::f16, DType::bf16, DType::e4m3fn, DType::e4m3fnuz});
  }
  return activations.require_dtype({DType::f32, DType::f16, DType::bf16, DType::e4m3fn, DType::e4m3fnuz});
}

void require_rows_within_limits(const Argument& argument, int64_t rows, int64_t heads) {
  FMHA_REQUIRE(heads >= 1 && heads <= kMaxHeads, argument.name(), " must have 1 to ", kMaxHeads,
               " heads, got ", heads);
  FMHA_REQUIRE(rows <= kMaxRowsTimesHeads / heads, argument.name(), " has ", rows, " rows (tokens) of ",
               heads, " heads; the limit is ", kMaxRowsTimesHeads, " rows x heads");
}

PagedCache check_cache(const Argument& k, const Argument& v, const Argument& activations,
                       DType activation_type, DeviceKind device) {
  const DType type = is_fp8(activation_type)
                         ? k.require_dtype({DType::e4m3fn, DType::e4m3fnuz})
                         : k.require_dtype({activation_type, DType::e4m3fn, DType::e4m3fnuz});
  FMHA_REQUIRE(k.rank() >= 3 && k.rank() <= 5,
               "k_cache must have shape [P, Hk, D], [P, S, Hk, D] or [P, Hk, D/x, S, x], got ", k.shape());
  v.require_dtype({type});

  const int64_t pages = k.size(0);
  const int run = 16 / element_size(type);
  int64_t page_size = 1, heads = k.size(1), head_size = k.size(k.rank() - 1);
  if (k.rank() == 3) {
    v.require_shape({pages, heads, kAnySize}, "[P, Hk, Dv]");
  } else if (k.rank() == 4) {
    page_size = k.size(1), heads = k.size(2);
    v.require_shape({pages, page_size, heads, kAnySize}, "[P, S, Hk, Dv]");
  } else {
    k.require_shape({kAnySize, kAnySize, kAnySize, kAnySize, run}, "[P, Hk, D/x, S, x]");
    page_size = k.size(3), head_size = k.size(2) * run;
    FMHA_REQUIRE(page_size % run == 0,
                 "the page size of a vectorized k_cache must be a multiple of x = ", run, ", got ",
                 page_size);
    v.require_shape({pages, heads, page_size / run, kAnySize, run}, "[P, Hk, S/x, Dv, x]");
  }
  FMHA_REQUIRE(page_size >= 1 && page_size <= kMaxPageSize, "the page size of k_cache must be 1 to ",
               kMaxPageSize, ", got ", page_size);
  require_rows_within_limits(k, 0, heads);

  PagedCache cache{};
  cache.pages = pages;
  cache.page_size = Divisor(uint32_t(page_size));
  cache.heads = int32_t(heads);
  cache.k.channels = check_head_size(k, head_size, type);
  cache.v.channels = check_head_size(v, v.size(v.rank() == 3 ? 2 : 3), type);
  for (auto [tensor, view] : {std::pair{&k, &cache.k}, std::pair{&v, &cache.v}}) {
    tensor->require_device_of(activations);
    tensor->require_adjacent_last_dimension();
    FMHA_REQUIRE(device == DeviceKind::cpu || tensor->is_aligned(kGpuAlignment), tensor->name(),
                 " must be aligned on a GPU: its base and outer strides must be multiples of ", kGpuAlignment,
                 " bytes, got ", tensor->placement());
    view->data = tensor->data();
    view->type = type;
    view->page_stride = tensor->stride(0);
    if (tensor->rank() < 5) view_linear(*tensor, *view);
  }
  if (k.rank() == 5) view_vectorized(k, v, run, cache);
  return cache;
}

DescaleView check_descale(const char* name, const OptionalTensor& tensor, const Argument& activations,
                          const PagedCache& cache, DescaleForms forms) {
  if (!tensor) return {};
  const Argument descale(name, *tensor);
  descale.require_type(ScalarType::Float);
  descale.require_device_of(activations);
  const int64_t page_size = cache.page_size.value();

  if (descale.has_shape({}) || descale.has_shape({1})) return {descale.data(), 0, 0, 0, 0, false};
  if (descale.has_shape({cache.heads})) return {descale.data(), 0, 0, 0, descale.stride(0), false};
  if (forms.requests && descale.has_shape({*forms.requests, cache.heads})) {
    return {descale.data(), descale.stride(0), 0, 0, descale.stride(1), false};
  }
  if (forms.per_slot && (descale.has_shape({cache.pages, 1, cache.heads}) ||
                         descale.has_shape({cache.pages, page_size, cache.heads}))) {
    return {descale.data(), 0, descale.stride(0), descale.stride(1), descale.stride(2), true};
  }
  fail(name, " must be one value or have shape [Hk]", forms.requests ? " or [B, Hk]" : "",
       forms.per_slot ? " or [P, 1, Hk] or [P, S, Hk]" : "", ", got ", descale.shape(), " with ",
       forms.requests ? "B = " + std::to_string(*forms.requests) + ", " : "", "P = ", cache.pages,
       ", S = ", page_size, ", Hk = ", cache.heads);
}

}  // namespace fmha
