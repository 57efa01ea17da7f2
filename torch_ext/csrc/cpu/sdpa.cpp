// Stands in for torch's CPU kernel of scaled_dot_product_attention while "FMHA" is its flash attention. That
// kernel takes 10 microseconds for a small call, so this one cannot be Python.
#include <algorithm>
#include <cmath>
#include <utility>

#include "core/limits.h"
#include "cpu/instruction_sets.h"
#include "cpu/kernels.h"
#include "error.h"
#include "floating_point_mode.h"
#include "interrupts.h"
#include "schema.h"
#include "tensors.h"

namespace fmha {
namespace {

// Of aten's _scaled_dot_product_flash_attention_for_cpu. q, k and v are [B, heads, tokens, size].
struct SdpaArguments {
  Tensor q, k, v;
  double dropout;
  bool causal;
  OptionalTensor mask;
  std::optional<double> scale;
};

// A tensor's strides in bytes, which are 0 along a size of 1.
struct Strided {
  char* data;
  int64_t request, head, token, last;

  // As if it had four dimensions.
  explicit Strided(const Argument& tensor) : data(static_cast<char*>(tensor.data())) {
    int dim = tensor.rank() - 4;
    for (int64_t* stride : {&request, &head, &token, &last})
      *stride = dim < 0 ? 0 : tensor.stride(dim), ++dim;
  }
};

// Whether `outer` steps just past `inner_count` steps of `inner`, so that two dimensions can become one.
bool merges(int64_t outer, int64_t inner, int64_t inner_count) {
  return inner_count == 1 || outer == inner * inner_count;
}

class DenseCall {
 public:
  explicit DenseCall(const SdpaArguments& arguments)
      : arguments_(arguments), q_("query", arguments.q), k_("key", arguments.k), v_("value", arguments.v) {
    if (arguments.mask) mask_.emplace("attn_mask", *arguments.mask);
  }

  // Any other call is left to torch, and so is raising for a bad one.
  bool is_supported() {
    if (q_.rank() != 4 || q_.numel() == 0 || k_.numel() == 0 || arguments_.dropout != 0) return false;
    requests_ = q_.size(0), heads_ = q_.size(1), rows_ = q_.size(2), size_ = q_.size(3);
    if (!k_.has_shape({requests_, kAnySize, kAnySize, size_})) return false;
    kv_heads_ = k_.size(1), keys_ = k_.size(2);
    const std::optional<DType> type = wide_type_of(q_);
    type_ = type.value_or(DType::f32);
    const auto has_channels = [&](const Argument& x) {
      return wide_type_of(x) == type && x.stride(3) == element_size(type_);
    };
    return type && v_.has_shape({requests_, kv_heads_, keys_, size_}) && has_channels(q_) &&
           has_channels(k_) && has_channels(v_) && heads_ % kv_heads_ == 0 && size_ % 8 == 0 &&
           size_ <= kMaxValueHeadSize && requests_ <= kMaxRequests && heads_ <= kMaxHeads &&
           rows_ <= kMaxRowsTimesHeads / (requests_ * heads_) && keys_ <= kMaxKeysPerRequest &&
           std::fabs(arguments_.scale.value_or(1)) < 1e30 && (!mask_ || takes(*mask_));
  }

  // docs/sdpa.md has the measurements behind these rules.
  bool is_faster() const {
    // Loading a key costs about as much as 16 rows' products. The way to torch's kernel leads through Python,
    // and would cost a small call more than it can lose here.
    if (double(requests_ * heads_) * (rows_ + 16) * keys_ * size_ < 0x1p22) return true;
    const cpu::Kernel* const kernel = cpu::instruction_set().kernel;
    if (kernel == &cpu::kPortableKernel) return false;
    const bool is_decode = rows_ < 16;
    if (arguments_.causal || (is_decode && (heads_ > kv_heads_ || type_ != DType::f32))) return true;
    if (type_ == DType::bf16) return kernel != &cpu::kAmxKernel;
    return !mask_ && rows_ >= 96 && size_ <= (type_ == DType::f16 ? 128 : 80);
  }

  // `out` has the strides of `empty_like(q)`, and `lse` those of [B, tokens, heads], as compiled graphs
  // expect.
  std::pair<Tensor, Tensor> run() const {
    const Tensor out = empty_like(arguments_.q);
    const Tensor lse =
        empty_on_host({requests_, heads_, rows_}, {rows_ * heads_, 1, heads_}, ScalarType::Float);
    run_interruptibly([&] { attend(Strided(Argument("out", out)), static_cast<float*>(lse.data_ptr())); });
    return {out, lse};
  }

 private:
  static std::optional<DType> wide_type_of(const Argument& tensor) {
    for (DType type : {DType::f32, DType::bf16, DType::f16}) {
      if (tensor.scalar_type() == scalar_type_of(type)) return type;
    }
    return std::nullopt;
  }

  bool takes(const Argument& mask) const {
    const std::optional<DType> type = wide_type_of(mask);
    const int64_t full[] = {requests_, heads_, rows_, keys_};
    bool fits = (mask.rank() == 2 || mask.rank() == 4) && (type == DType::f32 || type == type_);
    for (int dim = 0; fits && dim < mask.rank(); ++dim)
      fits = mask.size(dim) == 1 || mask.size(dim) == full[dim + 4 - mask.rank()];
    return fits;
  }

  // The kernel steps through all requests' rows with one stride. Where they do not lie so, as in a contiguous
  // tensor, the requests become further heads if they can, and otherwise calls of their own.
  void attend(Strided out, float* lse) const {
    const Strided q(q_), k(k_), v(v_), mask(mask_ ? *mask_ : q_);
    const auto have_one_row_stride = [&](const Strided& x) { return merges(x.request, x.token, rows_); };
    const auto fold = [&](const Strided& x, int64_t heads) { return merges(x.request, x.head, heads); };
    if (requests_ == 1 || (have_one_row_stride(q) && have_one_row_stride(out))) {
      attend_rows(0, requests_, 1, out, {lse, heads_ * 4, 4});
    } else if (requests_ * heads_ <= kMaxHeads && fold(q, heads_) && fold(out, heads_) &&
               fold(k, kv_heads_) && fold(v, kv_heads_) && fold(mask, heads_)) {
      std::vector<float> by_head(requests_ * heads_ * rows_);
      attend_rows(0, 1, requests_, out, {by_head.data(), 4, rows_ * 4});
      for (int64_t head = 0; head < requests_ * heads_; ++head) {
        float* const first = lse + head / heads_ * rows_ * heads_ + head % heads_;
        for (int64_t row = 0; row < rows_; ++row) first[row * heads_] = by_head[head * rows_ + row];
      }
    } else {
      for (int64_t request = 0; request < requests_; ++request)
        attend_rows(request, 1, 1, out, {lse + request * rows_ * heads_, heads_ * 4, 4});
    }
    // torch's backward pass needs 0 for a row that sees no key.
    if (mask_) std::replace(lse, lse + requests_ * rows_ * heads_, -kInfinity, 0.0f);
  }

  // `requests` from `first` on, or `folded` of them as the heads of one. Each one's keys are a page.
  void attend_rows(int64_t first, int64_t requests, int64_t folded, Strided out, HeadsView lse) const {
    const auto head_stride = [&](const Strided& x, int64_t heads) { return heads > 1 ? x.head : x.request; };
    const auto rows_of = [&](const Strided& x) {
      return RowsView{x.data + first * x.request, rows_ > 1 ? x.token : x.request, head_stride(x, heads_),
                      int32_t(size_), type_};
    };
    const auto cache_of = [&](const Strided& x) {
      return CacheView{x.data + first * x.request,
                       x.request,
                       x.token,
                       head_stride(x, kv_heads_),
                       x.last,
                       0,
                       0,
                       int32_t(size_),
                       type_};
    };
    std::vector<int32_t> numbers(2 * (requests + 1));
    int32_t *const pages = numbers.data(), *const starts = pages + requests + 1;
    for (int32_t i = 0; i <= requests; ++i) pages[i] = i, starts[i] = int32_t(i * rows_);
    const int32_t keys = int32_t(keys_), first_position = 0;  // torch aligns a causal mask top left

    PrefillParams params{};
    params.q = rows_of(Strided(q_)), params.out = rows_of(out), params.lse = lse;
    params.cache.k = cache_of(Strided(k_)), params.cache.v = cache_of(Strided(v_));
    params.cache.pages = requests, params.cache.page_size = Divisor(keys);
    params.cache.heads = int32_t(folded * kv_heads_), params.heads = int32_t(folded * heads_);
    params.group = Divisor(heads_ / kv_heads_);
    BatchLayout& batch = params.batch;
    batch.requests = int32_t(requests), batch.rows = starts[requests];
    batch.cu_seqlens_q = {starts, 4, 0, true}, batch.seqlens_k = {&keys, 0, 0, true};
    batch.q_offsets = {&first_position, 0, 0, true}, batch.page_table = {pages, 0, 0, true};
    batch.table_row_stride = 4, batch.table_entries = 1;
    params.window = {kNoWindow, arguments_.causal ? 0 : kNoWindow, 0, {}};
    params.softmax_scale = float(arguments_.scale.value_or(1 / std::sqrt(double(size_))));
    if (mask_) {
      const Strided mask(*mask_);
      params.attn_mask = {mask.data + first * mask.request,
                          mask.request,
                          head_stride(mask, heads_),
                          mask.token,
                          mask.last,
                          UINT32_MAX,
                          UINT32_MAX,
                          *wide_type_of(*mask_),
                          true,
                          true};
    }
    cpu::prefill(params);
  }

  const SdpaArguments& arguments_;
  const Argument q_, k_, v_;
  std::optional<Argument> mask_;
  int64_t requests_, heads_, kv_heads_, rows_, keys_, size_;
  DType type_;
};

void sdpa(StableIValue* stack, uint64_t, uint64_t) {
  using torch::stable::detail::from;
  const SdpaArguments a{take<Tensor>(stack[0]),
                        take<Tensor>(stack[1]),
                        take<Tensor>(stack[2]),
                        take<double>(stack[3]),
                        take<bool>(stack[4]),
                        take<OptionalTensor>(stack[5]),
                        take<std::optional<double>>(stack[6])};
  DenseCall call(a);
  if (call.is_supported() && call.is_faster()) {
    const DefaultFloatingPointMode mode;
    const auto [out, lse] = call.run();
    stack[0] = from(out), stack[1] = from(lse);
    return;
  }
  StableIValue own[] = {from(a.q),      from(a.k),    from(a.v),    from(a.dropout),
                        from(a.causal), from(a.mask), from(a.scale)};
  call_op("fmha::_torch_sdpa", own);
  stack[0] = own[0], stack[1] = own[1];
}

void override_sdpa(bool is_on) {
  static Library* registration = nullptr;  // never freed at exit, when the dispatcher may be gone
  delete std::exchange(registration, nullptr);
  if (!is_on) return;
  registration = new Library(Library::Kind::IMPL, "aten", "CPU", __FILE__, __LINE__);
  registration->impl("_scaled_dot_product_flash_attention_for_cpu", sdpa);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fmha, library) { library.def("_override_cpu_sdpa(bool is_on) -> ()"); }

STABLE_TORCH_LIBRARY_IMPL(fmha, CompositeExplicitAutograd, library) {
  library.impl("_override_cpu_sdpa", TORCH_BOX(&override_sdpa));
}

}  // namespace fmha
