#include "overlaps.h"

#include <algorithm>
#include <cstdlib>
#include <tuple>
#include <vector>

#include "core/append_kv.h"
#include "error.h"
#include "footprint.h"

namespace fmha {
namespace {

// An argument that may be absent.
struct Named {
  const char* name;
  const Tensor* tensor;

  Named(const char* name, const Tensor& tensor) : name(name), tensor(&tensor) {}
  Named(const char* name, const OptionalTensor& tensor) : name(name), tensor(tensor ? &*tensor : nullptr) {}
};

Footprint footprint_of(const Tensor& tensor) {
  const int64_t element_bytes = tensor.element_size();
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  Footprint footprint(tensor.data_ptr(), element_bytes);
  for (size_t dim = 0; dim < sizes.size(); ++dim) footprint.repeat(sizes[dim], strides[dim] * element_bytes);
  return footprint;
}

class Written {
 public:
  Written(const char* name, const Tensor& tensor) : name_(name), footprint_(footprint_of(tensor)) {
    FMHA_REQUIRE(!footprint_.overlaps_itself(), name,
                 " is written, so its elements must not share memory, got ",
                 Argument(name, tensor).placement(), " for shape ", Argument(name, tensor).shape());
  }

  bool overlaps(Named other) const {
    return other.tensor && footprint_.overlaps(footprint_of(*other.tensor));
  }

  void require_apart_from(std::initializer_list<Named> others) const {
    for (const Named& other : others) {
      FMHA_REQUIRE(!overlaps(other), name_, " is written, so it must not share memory with ", other.name);
    }
  }

 private:
  const char* name_;
  Footprint footprint_;
};

void require_apart_from_all_but_q(const Written& result, const PrefillArguments& arguments) {
  arguments.for_each_tensor([&](const char* name, const Tensor& tensor) {
    if (&tensor != &arguments.q) result.require_apart_from({{name, tensor}});
  });
}

int64_t row_bytes(const RowsView& view) { return view.channels * element_size(view.type); }
auto placement(const RowsView& view) { return std::tie(view.data, view.row_stride, view.head_stride); }

// Kernels read the q of a row and head before they write its result, but others' at any time.
bool covers_only_its_own_q(const PrefillParams& params) {
  const RowsView &q = params.q, &out = params.out;
  const char *q_row = static_cast<const char*>(q.data), *out_row = static_cast<const char*>(out.data);
  const char *first = smaller(q_row, out_row), *end = larger(q_row + row_bytes(q), out_row + row_bytes(out));
  return q.row_stride == out.row_stride && q.head_stride == out.head_stride &&
         !Footprint(first, end - first)
              .repeat(params.heads, q.head_stride)
              .repeat(params.batch.rows, q.row_stride)
              .overlaps_itself();
}

// Where both caches view one pool in the same way, by how many pages V's view lies after K's.
std::optional<int64_t> pages_between_views(const PagedCache& cache) {
  const CacheView &k = cache.k, &v = cache.v;
  const auto strides = [](const CacheView& view) {
    return std::tie(view.page_stride, view.token_stride, view.head_stride);
  };
  if (!k.is_linear() || strides(k) != strides(v)) return std::nullopt;
  const int64_t distance = static_cast<char*>(v.data) - static_cast<char*>(k.data);
  const int64_t pages = k.page_stride > 0 ? distance / k.page_stride : 0;
  Footprint pool(k.data, larger(k.row_bytes(), v.row_bytes()));
  pool.repeat(cache.heads, k.head_stride).repeat(cache.page_size.value(), k.token_stride);
  pool.repeat(cache.pages + std::abs(pages), k.page_stride);
  if (pages * k.page_stride != distance || pool.overlaps_itself()) return std::nullopt;
  return pages;
}

bool has_one_source(const WriteParams& params) {
  const auto form = [](const DescaleView& view) {
    return std::tie(view.data, view.page_stride, view.token_stride, view.head_stride);
  };
  return placement(params.k) == placement(params.v) &&
         form(params.cache.k_descale) == form(params.cache.v_descale) &&
         (params.cache.v_inside_k || !(params.cache.k_blocks.is_used() || params.cache.v_blocks.is_used()));
}

std::vector<int64_t> written_slots(const WriteParams& params) {
  std::vector<int64_t> slots;
  for (int row = 0; row < params.rows; ++row) {
    const int64_t slot = params.slots.at<HostAddress>(row);
    if (slot_in_pool(params.cache, slot)) slots.push_back(slot);
  }
  std::sort(slots.begin(), slots.end());
  return slots;
}

void require_outside_written_slots(Named source, const char* cache_name, const CacheView& view,
                                   const WriteParams& params) {
  const Footprint read = footprint_of(*source.tensor);
  const int64_t page_size = params.cache.page_size.value();
  for (const int64_t slot : written_slots(params)) {
    Footprint written(static_cast<char*>(view.data) + view.slot_offset(slot / page_size, slot % page_size, 0),
                      element_size(view.type) << view.channel_shift);
    written.repeat(view.row_bytes() / element_size(view.type) >> view.channel_shift, view.channel_stride);
    written.repeat(params.cache.heads, view.head_stride);
    FMHA_REQUIRE(!written.overlaps(read), "slot ", slot, " of ", cache_name,
                 " is written, so it must not share memory with ", source.name);
  }
}

void require_no_slots_apart_by(int64_t distance, const WriteParams& params) {
  const std::vector<int64_t> slots = written_slots(params);
  for (const int64_t slot : slots) {
    FMHA_REQUIRE(!std::binary_search(slots.begin(), slots.end(), slot + distance), "slot ", slot + distance,
                 " of k_cache is written, so it must not share memory with slot ", slot, " of v_cache");
  }
}

}  // namespace

void check_overlaps(const PrefillArguments& arguments, const Tensor& out_tensor,
                    const OptionalTensor& lse_tensor, const PrefillParams& params) {
  const Written out("out", out_tensor);
  require_apart_from_all_but_q(out, arguments);
  FMHA_REQUIRE(!out.overlaps({"q", arguments.q}) || covers_only_its_own_q(params),
               "out may share memory with q only row for row and head for head, got ",
               Argument("out", out_tensor).placement(), " for out, and ",
               Argument("q", arguments.q).placement(), " for q");
  if (!lse_tensor) return;
  const Written lse("lse", *lse_tensor);
  lse.require_apart_from({{"out", out_tensor}, {"q", arguments.q}});
  require_apart_from_all_but_q(lse, arguments);
}

void check_overlaps(const AppendArguments& arguments, const WriteParams& params, DeviceKind device) {
  const auto check_cache = [&](const char* name, const Tensor& tensor, const CacheView& view) {
    const Written cache(name, tensor);
    cache.require_apart_from(
        {{"slots", arguments.slots}, {"k_descale", arguments.k_descale}, {"v_descale", arguments.v_descale}});
    for (const Named source : {Named("k", arguments.k), Named("v", arguments.v)}) {
      if (device == DeviceKind::gpu) {
        cache.require_apart_from({source});  // the slots cannot be seen without a wait
      } else if (cache.overlaps(source)) {
        require_outside_written_slots(source, name, view, params);
      }
    }
    return cache;
  };
  const Written k_cache = check_cache("k_cache", arguments.k_cache, params.cache.k);
  if (!arguments.v_cache) return;
  check_cache("v_cache", *arguments.v_cache, params.cache.v);
  if (!k_cache.overlaps({"v_cache", arguments.v_cache})) return;

  const std::optional<int64_t> pages = pages_between_views(params.cache);
  FMHA_REQUIRE(pages && (*pages != 0 || has_one_source(params)),
               "k_cache is written, so it must not share memory with v_cache");
  if (*pages != 0 && device == DeviceKind::cpu) {
    require_no_slots_apart_by(*pages * params.cache.page_size.value(), params);
  }
}

void check_overlaps(const QuantizeArguments& arguments) {
  const Named results[] = {{"cache", arguments.cache},         {"descale", arguments.descale},
                           {"tail", arguments.tail},           {"v_cache", arguments.v_cache},
                           {"v_descale", arguments.v_descale}, {"v_tail", arguments.v_tail}};
  for (const Named& result : results) {
    if (!result.tensor) continue;
    const Written written(result.name, *result.tensor);
    written.require_apart_from({{"x", arguments.x},
                                {"v", arguments.v},
                                {"slots", arguments.slots},
                                {"global_descale", arguments.global_descale},
                                {"v_global_descale", arguments.v_global_descale}});
    for (const Named* earlier = results; earlier < &result; ++earlier) written.require_apart_from({*earlier});
  }
}

}  // namespace fmha
