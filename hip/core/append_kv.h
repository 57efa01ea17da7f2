// append_kv for some adjacent channels of one row and head; every back end spreads these over its threads.
#pragma once

#include "core/element_vector.h"
#include "core/paged_kv.h"

namespace fmha {

namespace detail {

struct Slot {
  int64_t page;
  uint32_t token;
};

// A descale taken from the largest magnitude of a row of zeros is 0 too.
FMHA_INLINE float scaled(float value, float descale) {
  return value == 0.0f && descale == 0.0f ? 0.0f : value / descale;
}

template <class Address>
FMHA_DEVICE void append_channels(const RowsView& source, const CacheView& cache, const DescaleView& descale,
                                 int row, int head, Slot slot, int begin, int end) {
  const Address destination = Address(cache.data) + cache.slot_offset(slot.page, slot.token, head);
  const bool converts = descale.data || source.type != cache.type;
  const float divisor = descale.data ? descale.of_slot<Address>(slot.page, slot.token, head) : 1.0f;
  for (int channel = begin; channel < smaller(end, cache.channels); channel += ElementVector::kCount) {
    auto elements =
        ElementVector::load_from(source.at<Address>(row, head, channel), source.type, source.is_aligned());
    if (converts) {
      FMHA_UNROLL
      for (uint32_t& bits : elements.bits)
        bits = from_float(scaled(to_float(bits, source.type), divisor), cache.type, Overflow::saturate);
    }
    const Address first = destination + cache.channel_offset(channel);
    if (cache.token_shift > 0) {  // a vectorized V
      elements.store_apart(first, cache.type, cache.channel_stride);
    } else {
      elements.store_whole(first, cache.type, cache.channel_offset(4));
    }
  }
}

}  // namespace detail

// Writes channels [begin, end) of K and of V, as far as each has them; both are multiples of 8.
// Skips a slot outside the pool.
template <class Address>
FMHA_DEVICE void append_kv_channels(const AppendParams& params, int row, int head, int begin, int end) {
  const PagedCache& cache = params.cache;
  const int64_t index = params.slots.at<Address>(row);
  if (!slot_in_pool(cache, index)) return;
  const detail::Slot slot{index / cache.page_size.value(), uint32_t(index % cache.page_size.value())};
  detail::append_channels<Address>(params.k, cache.k, cache.k_descale, row, head, slot, begin, end);
  detail::append_channels<Address>(params.v, cache.v, cache.v_descale, row, head, slot, begin, end);
}

}  // namespace fmha
