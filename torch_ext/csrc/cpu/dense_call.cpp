#include "cpu/dense_call.h"

#include <cmath>
#include <vector>

#include "core/limits.h"
#include "cpu/kernels.h"
#include "floating_point_mode.h"
#include "interrupts.h"

namespace fmha::cpu {
namespace {

std::optional<DType> wide_type_of(const Argument& tensor) {
  for (DType type : {DType::f32, DType::bf16, DType::f16}) {
    if (tensor.scalar_type() == scalar_type_of(type)) return type;
  }
  return std::nullopt;
}

// Whether `outer` steps just past `inner_count` steps of `inner`, so that two dimensions can become one.
bool merges(int64_t outer, int64_t inner, int64_t inner_count) {
  return inner_count == 1 || outer == inner * inner_count;
}

}  // namespace

Strided strides_of(const Argument& tensor) {
  const auto stride = [&](int dim) {
    return dim + tensor.rank() < 4 ? 0 : tensor.stride(dim + tensor.rank() - 4);
  };
  return {static_cast<char*>(tensor.data()), stride(0), stride(1), stride(2), stride(3)};
}

DenseCall::DenseCall(const DenseArguments& arguments)
    : arguments_(arguments), q_("query", arguments.q), k_("key", arguments.k), v_("value", arguments.v) {
  if (arguments.mask) mask_.emplace("attn_mask", *arguments.mask);
  is_supported = arguments.q.is_cpu() && arguments.k.is_cpu() && arguments.v.is_cpu() && read_sizes() &&
                 std::fabs(arguments.scale.value_or(1)) < 1e30 &&
                 (!mask_ || (arguments.mask->is_cpu() && takes(*mask_)));
}

bool DenseCall::read_sizes() {
  if (q_.rank() != 4 || q_.numel() == 0 || k_.numel() == 0 || !wide_type_of(q_)) return false;
  requests = q_.size(0), heads = q_.size(1), rows = q_.size(2), size = q_.size(3), type = *wide_type_of(q_);
  if (!k_.has_shape({requests, kAnySize, kAnySize, size})) return false;
  kv_heads = k_.size(1), keys = k_.size(2);
  const auto has_channels = [&](const Argument& x) {
    return wide_type_of(x) == type && x.stride(3) == element_size(type);
  };
  return v_.has_shape({requests, kv_heads, keys, size}) && has_channels(q_) && has_channels(k_) &&
         has_channels(v_) && heads % kv_heads == 0 && size % 8 == 0 && size <= kMaxValueHeadSize &&
         requests <= kMaxRequests && heads <= kMaxHeads && rows <= kMaxRowsTimesHeads / (requests * heads) &&
         keys <= kMaxKeysPerRequest;
}

bool DenseCall::takes(const Argument& mask) const {
  const std::optional<DType> own = wide_type_of(mask);
  const int64_t full[] = {requests, heads, rows, keys};
  bool fits = (mask.rank() == 2 || mask.rank() == 4) &&
              (own == DType::f32 || own == type || mask.scalar_type() == ScalarType::Bool);
  for (int dim = 0; fits && dim < mask.rank(); ++dim)
    fits = mask.size(dim) == 1 || mask.size(dim) == full[dim + 4 - mask.rank()];
  return fits;
}

// The kernel steps through all requests' rows with one stride. Where they do not lie so, as in a contiguous
// tensor, the requests become further heads if they can, and otherwise calls of their own.
void DenseCall::run(Strided out, float* lse) const {
  const DefaultFloatingPointMode mode;
  const auto has_one_row_stride = [&](const Strided& x) { return merges(x.request, x.token, rows); };
  const auto folds = [&](const Strided& x, int64_t own_heads) {
    return merges(x.request, x.head, own_heads);
  };
  run_interruptibly([&] {
    if (requests == 1 || (has_one_row_stride(strides_of(q_)) && has_one_row_stride(out))) {
      attend(0, requests, 1, out, {lse, heads * 4, 4});
    } else if (requests * heads <= kMaxHeads && folds(strides_of(q_), heads) && folds(out, heads) &&
               folds(strides_of(k_), kv_heads) && folds(strides_of(v_), kv_heads) &&
               (!mask_ || folds(strides_of(*mask_), heads))) {
      std::vector<float> by_head(requests * heads * rows);
      attend(0, 1, requests, out, {by_head.data(), 4, rows * 4});
      for (int64_t head = 0; lse && head < requests * heads; ++head) {
        float* const first = lse + head / heads * rows * heads + head % heads;
        for (int64_t row = 0; row < rows; ++row) first[row * heads] = by_head[head * rows + row];
      }
    } else {
      for (int64_t request = 0; request < requests; ++request)
        attend(request, 1, 1, out, {lse ? lse + request * rows * heads : nullptr, heads * 4, 4});
    }
  });
}

// `count` requests from `first` on, or `folded` of them as the heads of one. Each one's keys are a page.
void DenseCall::attend(int64_t first, int64_t count, int64_t folded, Strided out, HeadsView lse) const {
  const auto head_stride = [&](const Strided& x, int64_t own_heads) {
    return own_heads > 1 ? x.head : x.request;
  };
  const auto rows_of = [&](const Strided& x) {
    return RowsView{x.data + first * x.request, rows > 1 ? x.token : x.request, head_stride(x, heads),
                    int32_t(size), type};
  };
  const auto cache_of = [&](const Strided& x) {
    return CacheView{x.data + first * x.request,
                     x.request,
                     x.token,
                     head_stride(x, kv_heads),
                     x.last,
                     0,
                     0,
                     int32_t(size),
                     type};
  };
  std::vector<int32_t> numbers(2 * (count + 1));
  int32_t *const pages = numbers.data(), *const starts = pages + count + 1;
  for (int32_t i = 0; i <= count; ++i) pages[i] = i, starts[i] = int32_t(i * rows);
  const int32_t length = int32_t(keys), first_position = 0;

  PrefillParams params{};
  params.q = rows_of(strides_of(q_)), params.out = rows_of(out), params.lse = lse;
  params.cache.k = cache_of(strides_of(k_)), params.cache.v = cache_of(strides_of(v_));
  params.cache.pages = count, params.cache.page_size = Divisor(length);
  params.cache.heads = int32_t(folded * kv_heads), params.heads = int32_t(folded * heads);
  params.group = Divisor(heads / kv_heads);
  BatchLayout& batch = params.batch;
  batch.requests = int32_t(count), batch.rows = starts[count];
  batch.cu_seqlens_q = {starts, 4, 0, true}, batch.seqlens_k = {&length, 0, 0, true};
  batch.q_offsets = {&first_position, 0, 0, true}, batch.page_table = {pages, 0, 0, true};
  batch.table_row_stride = 4, batch.table_entries = 1;
  params.window = {kNoWindow, arguments_.causal ? 0 : kNoWindow, 0, {}};
  params.softmax_scale = float(arguments_.scale.value_or(1 / std::sqrt(double(size))));
  if (mask_) {
    const Strided mask = strides_of(*mask_);
    const std::optional<DType> own = wide_type_of(*mask_);
    params.attn_mask = {mask.data + first * mask.request,
                        mask.request,
                        head_stride(mask, heads),
                        mask.token,
                        mask.last,
                        UINT32_MAX,
                        UINT32_MAX,
                        own.value_or(type),
                        true,
                        own.has_value()};
  }
  prefill(params);
}

}  // namespace fmha::cpu
