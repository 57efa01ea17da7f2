#include "cache_checks.h"

#include <tuple>
#include <utility>

#include "core/limits.h"
#include "error.h"

namespace fmha {
namespace {

constexpr DTypes kQuantizedTypes = {DType::e4m3fn, DType::e4m3fnuz, DType::e5m2, DType::i8, DType::e2m1};
constexpr int kGroupMultiple = 16;

int run_length(DType type) { return 16 / element_size(type); }

int32_t check_head_size(const Argument& tensor, int64_t size, int64_t limit, DType type) {
  const int multiple = is_quantized(type) ? kGroupMultiple : 8;
  FMHA_REQUIRE(size > 0 && size <= limit && size % multiple == 0, "the head size of ", tensor.name(),
               " must be a multiple of ", multiple, " up to ", limit, " in ", name_of(type), ", got ", size,
               " (shape ", tensor.shape(), ")");
  return int32_t(size);
}

enum class Role { k, v };

CacheView check_view(const Argument& tensor, Role role, DType type, const Argument& activations,
                     DeviceKind device) {
  const int last = tensor.rank() - 1;
  const bool vectorized = tensor.rank() == 5;
  const int64_t channels = !vectorized       ? tensor.size(last) * (type == DType::e2m1 ? 2 : 1)
                           : role == Role::k ? tensor.size(2) * tensor.size(4)
                                             : tensor.size(3);
  CacheView view{};
  view.channels = check_head_size(tensor, channels, role == Role::k ? kMaxHeadSize : kMaxValueHeadSize, type);
  tensor.require_device_of(activations);
  tensor.require_adjacent_last_dimension();
  const int alignment = is_quantized(type) && !vectorized ? kQuantizedGpuAlignment : kGpuAlignment;
  FMHA_REQUIRE(device == DeviceKind::cpu || tensor.is_aligned(alignment), tensor.name(),
               " must be aligned on a GPU: its base and outer strides must be multiples of ", alignment,
               " bytes, got ", tensor.placement());

  view.data = tensor.data();
  view.type = type;
  view.page_stride = tensor.stride(0);
  if (vectorized) {
    view.head_stride = tensor.stride(1);
    view.channel_stride = tensor.stride(role == Role::k ? 2 : 3);
    view.token_stride = tensor.stride(role == Role::k ? 3 : 2);
    (role == Role::k ? view.channel_shift : view.token_shift) = __builtin_ctz(run_length(type));
  } else {
    view.token_stride = tensor.rank() == 4 ? tensor.stride(1) : 0;
    view.head_stride = tensor.stride(last - 1);
    view.channel_stride = element_size(type);
  }
  return view;
}

void require_shape_of_v(const Argument& v, const Argument& k, const PagedCache& cache, DType type) {
  const int64_t page_size = cache.page_size.value(), run = run_length(type);
  if (k.rank() == 3) {
    v.require_shape({cache.pages, cache.heads, kAnySize}, "[P, Hk, Dv]");
  } else if (k.rank() == 4) {
    v.require_shape({cache.pages, page_size, cache.heads, kAnySize}, "[P, S, Hk, Dv]");
  } else {
    v.require_shape({cache.pages, cache.heads, page_size / run, kAnySize, run}, "[P, Hk, S/x, Dv, x]");
  }
}

bool lies_inside(const CacheView& v, const CacheView& k) {
  return v.data == k.data && k.is_linear() && v.channels <= k.channels && v.page_stride == k.page_stride &&
         v.token_stride == k.token_stride && v.head_stride == k.head_stride;
}

// Whether V, which lies inside K, also has K's descales for its channels, and no tail or the start of K's.
bool has_scaling_of_k(const PagedCache& cache) {
  const BlockScaling &k = cache.k_blocks, &v = cache.v_blocks;
  const auto placement = [](const BlockScaling& blocks) {
    const DescaleView& view = blocks.descale;
    return std::tie(view.data, view.request_stride, view.page_stride, view.token_stride, view.head_stride,
                    blocks.descale_type);
  };
  const bool is_one_group =
      cache.v.channels <= int(smaller(k.group_channels.value(), v.group_channels.value()));
  const bool has_same_groups = is_one_group || (k.group_channels.value() == v.group_channels.value() &&
                                                k.group_stride == v.group_stride);
  const bool has_same_tail =
      v.tail.channels == 0 ||
      (cache.v.channels == cache.k.channels && v.tail.type == k.tail.type && lies_inside(v.tail, k.tail));
  return placement(k) == placement(v) && has_same_groups && has_same_tail;
}

DType require_cache_dtype(const Argument& cache, DType activation_type) {
  if (is_fp8(activation_type)) return cache.require_dtype(kQuantizedTypes);
  if (activation_type != DType::f32) return cache.require_dtype({activation_type}, kQuantizedTypes);
  return cache.require_dtype({DType::f32, DType::f16, DType::bf16}, kQuantizedTypes);
}

void require_linear(const Argument& argument, const char* because, const CacheView& view) {
  FMHA_REQUIRE(view.is_linear(), argument.name(), because, " needs a linear cache, got a vectorized one");
}

CacheView check_tail(const Argument& tail, const CacheView& view, Role role, const Argument& activations,
                     const PagedCache& cache, DeviceKind device) {
  require_linear(tail, "", view);
  const DType type = tail.require_dtype({DType::f16, DType::bf16});
  const int64_t page_size = cache.page_size.value();
  if (page_size != 1 || !tail.has_shape({cache.pages, cache.heads, kAnySize}))
    tail.require_shape({cache.pages, page_size, cache.heads, kAnySize}, "[P, S, Hk, Dt]");
  const CacheView tail_view = check_view(tail, role, type, activations, device);
  const int64_t limit = role == Role::k ? kMaxHeadSize : kMaxValueHeadSize;
  FMHA_REQUIRE(view.channels + tail_view.channels <= limit, "the head size, with ", tail.name(),
               ", must be at most ", limit, ", got ", view.channels, " + ", tail_view.channels);
  return tail_view;
}

void check_group_descale(const Argument& descale, const CacheView& view, const Argument& activations,
                         const PagedCache& cache, BlockScaling& blocks) {
  require_linear(descale, " of shape [P, S, Hk, G]", view);
  blocks.descale_type = descale.require_dtype({DType::f32, DType::e4m3fn, DType::e8m0});
  descale.require_device_of(activations);
  descale.require_shape({cache.pages, cache.page_size.value(), cache.heads, kAnySize}, "[P, S, Hk, G]");
  const int64_t groups = descale.size(3);
  FMHA_REQUIRE(groups > 0 && view.channels % groups == 0 && view.channels / groups % kGroupMultiple == 0,
               "the group size of ", descale.name(), " must be a multiple of ", kGroupMultiple,
               " channels, got G = ", groups, " groups for a cache of ", view.channels, " channels");
  blocks.descale = {descale.data(), 0, descale.stride(0), descale.stride(1), descale.stride(2), true};
  blocks.group_stride = descale.stride(3);
  blocks.group_channels = Divisor(view.channels / groups);
}

// The descale and the tail of K, or of V.
void check_scaling_of(Role role, const ScalingArguments& given, const Argument& activations,
                      DescaleForms forms, DeviceKind device, PagedCache& cache) {
  const bool is_k = role == Role::k;
  const CacheView& view = is_k ? cache.k : cache.v;
  DescaleView& descale = is_k ? cache.k_descale : cache.v_descale;
  BlockScaling& blocks = is_k ? cache.k_blocks : cache.v_blocks;
  const char* name = is_k ? "k_descale" : "v_descale";

  if (given.tail) {
    blocks.tail =
        check_tail(Argument(is_k ? "k_tail" : "v_tail", *given.tail), view, role, activations, cache, device);
    blocks.group_channels = Divisor(view.channels);
  }
  if (!given.descale || given.descale->dim() != 4) {
    // A tail has no descale, so beside one even a single value belongs to a group of channels.
    (given.tail ? blocks.descale : descale) = check_descale(name, given.descale, activations, cache, forms);
    return;
  }
  check_group_descale(Argument(name, *given.descale), view, activations, cache, blocks);
  const bool is_one_group = int(blocks.group_channels.value()) == view.channels;
  if (is_one_group && blocks.descale_type == DType::f32 && !given.tail)
    descale = std::exchange(blocks, {}).descale;  // the same as [P, S, Hk], which more kernels take
}

}  // namespace

DType require_activation_dtype(const Argument& activations, DeviceKind device) {
  if (device == DeviceKind::gpu) {
    return activations.require_dtype({DType::f16, DType::bf16, DType::e4m3fn, DType::e4m3fnuz, DType::e5m2});
  }
  return activations.require_dtype(
      {DType::f32, DType::f16, DType::bf16, DType::e4m3fn, DType::e4m3fnuz, DType::e5m2});
}

void require_rows_within_limits(const Argument& argument, int64_t rows, int64_t heads) {
  FMHA_REQUIRE(heads >= 1 && heads <= kMaxHeads, argument.name(), " must have 1 to ", kMaxHeads,
               " heads, got ", heads);
  FMHA_REQUIRE(rows <= kMaxRowsTimesHeads / heads, argument.name(), " has ", rows, " rows (tokens) of ",
               heads, " heads; the limit is ", kMaxRowsTimesHeads, " rows x heads");
}

PagedCache check_cache(const Argument& k, const Argument* v, const Argument& activations,
                       DType activation_type, DeviceKind device) {
  const DType type = require_cache_dtype(k, activation_type);
  FMHA_REQUIRE(k.rank() >= 3 && k.rank() <= 5, k.name(),
               " must have shape [P, Hk, D], [P, S, Hk, D] or [P, Hk, D/x, S, x], got ", k.shape());
  FMHA_REQUIRE(k.rank() < 5 || (type != DType::i8 && type != DType::e2m1), k.name(), " of dtype ",
               name_of(type), " must be linear, [P, Hk, D] or [P, S, Hk, D], got ", k.shape());
  if (v) v->require_dtype({type});

  int64_t page_size = 1, heads = k.size(1);
  if (k.rank() == 4) {
    page_size = k.size(1), heads = k.size(2);
  } else if (k.rank() == 5) {
    const int run = run_length(type);
    k.require_shape({kAnySize, kAnySize, kAnySize, kAnySize, run}, "[P, Hk, D/x, S, x]");
    page_size = k.size(3);
    FMHA_REQUIRE(page_size % run == 0,
                 "the page size of a vectorized k_cache must be a multiple of x = ", run, ", got ",
                 page_size);
  }
  FMHA_REQUIRE(page_size >= 1 && page_size <= kMaxPageSize, "the page size of ", k.name(), " must be 1 to ",
               kMaxPageSize, ", got ", page_size);
  require_rows_within_limits(k, 0, heads);

  PagedCache cache{};
  cache.pages = k.size(0);
  cache.page_size = Divisor(uint32_t(page_size));
  cache.heads = int32_t(heads);
  if (v) require_shape_of_v(*v, k, cache, type);
  cache.k = check_view(k, Role::k, type, activations, device);
  cache.v.type = type;
  if (v) {
    cache.v = check_view(*v, Role::v, type, activations, device);
    cache.v_inside_k = lies_inside(cache.v, cache.k);
  }
  return cache;
}

DescaleView check_descale(const char* name, const OptionalTensor& tensor, const Argument& activations,
                          const PagedCache& cache, DescaleForms forms) {
  if (!tensor) return {};
  const Argument descale(name, *tensor);
  FMHA_REQUIRE(descale.scalar_type() == ScalarType::Float, name, " must have dtype float32",
               forms.per_slot ? ", unless its shape is [P, S, Hk, G]" : "", ", got ",
               name_of(descale.scalar_type()));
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
       forms.per_slot ? " or [P, 1, Hk] or [P, S, Hk] or [P, S, Hk, G]" : "", ", got ", descale.shape(),
       " with ", forms.requests ? "B = " + std::to_string(*forms.requests) + ", " : "", "P = ", cache.pages,
       ", S = ", page_size, ", Hk = ", cache.heads);
}

void check_scaling(const ScalingArguments& k, const ScalingArguments& v, const Argument& activations,
                   std::optional<int64_t> requests, DeviceKind device, PagedCache& cache) {
  check_scaling_of(Role::k, k, activations, {requests, true}, device, cache);
  check_scaling_of(Role::v, v, activations, {requests, true}, device, cache);
  if (cache.v_inside_k && cache.k_blocks.is_used() && !cache.v_blocks.is_used()) {
    // V's one descale takes the form of K's, so that the two can be seen to be the same.
    cache.v_blocks.descale = std::exchange(cache.v_descale, {});
    cache.v_blocks.group_channels = Divisor(cache.v.channels);
  }
  if (cache.k_blocks.is_used() || cache.v_blocks.is_used()) cache.v_inside_k &= has_scaling_of_k(cache);
}

PagedCache check_cache_to_quantize(const QuantizeArguments& arguments, const Argument& x, DType type,
                                   DeviceKind device) {
  const Argument k_cache("cache", arguments.cache);
  k_cache.require_dtype(kQuantizedTypes);
  std::optional<Argument> v_cache;
  if (arguments.v_cache) v_cache.emplace("v_cache", *arguments.v_cache);
  PagedCache cache = check_cache(k_cache, v_cache ? &*v_cache : nullptr, x, type, device);
  const DescaleForms global{std::nullopt, false};

  check_group_descale(Argument("descale", arguments.descale), cache.k, x, cache, cache.k_blocks);
  if (arguments.tail)
    cache.k_blocks.tail = check_tail(Argument("tail", *arguments.tail), cache.k, Role::k, x, cache, device);
  cache.k_descale = check_descale("global_descale", arguments.global_descale, x, cache, global);
  if (!v_cache) return cache;

  check_group_descale(Argument("v_descale", *arguments.v_descale), cache.v, x, cache, cache.v_blocks);
  if (arguments.v_tail)
    cache.v_blocks.tail =
        check_tail(Argument("v_tail", *arguments.v_tail), cache.v, Role::v, x, cache, device);
  cache.v_descale = check_descale("v_global_descale", arguments.v_global_descale, x, cache, global);
  return cache;
}

}  // namespace fmha
