// append_kv for some adjacent channels of one row and head; every back end spreads these over its threads.
#pragma once

#include "core/element_vector.h"
#include "core/paged_kv.h"

namespace fmha {

struct Slot {
  int64_t page;
  uint32_t token;

  // `index` has passed `slot_in_pool`.
  FMHA_INLINE static Slot at(const PagedCache& cache, int64_t index) {
    return {index / cache.page_size.value(), uint32_t(index % cache.page_size.value())};
  }
};

// A descale taken from the largest magnitude of a row of zeros is 0 too.
FMHA_INLINE float scaled(float value, float descale) {
  return value == 0.0f && descale == 0.0f ? 0.0f : value / descale;
}

template <class Address>
FMHA_DEVICE ElementVector load_channels(const RowsView& source, int row, int head, int channel) {
  return ElementVector::load_from(source.at<Address>(row, head, channel), source.type, source.is_aligned());
}

template <class Address>
FMHA_DEVICE void store_channels(const ElementVector& elements, const CacheView& cache, Slot slot, int head,
                                int channel) {
  const int64_t offset = cache.type == DType::e2m1 ? channel / 2 : cache.channel_offset(channel);
  const Address first = Address(cache.data) + (cache.slot_offset(slot.page, slot.token, head) + offset);
  if (cache.token_shift > 0) {  // a vectorized V
    elements.store_apart(first, cache.type, cache.channel_stride);
  } else {
    elements.store_whole(first, cache.type, cache.channel_offset(4), cache.is_aligned());
  }
}

namespace detail {

template <class Address>
FMHA_DEVICE void append_channels(const RowsView& source, const CacheView& cache, const DescaleView& descale,
                                 const BlockScaling& blocks, int row, int head, Slot slot, int begin,
                                 int end) {
  const bool converts = descale.data || blocks.descale.data || source.type != cache.type;
  for (int channel = begin; channel < smaller(end, cache.channels); channel += ElementVector::kCount) {
    ElementVector elements = load_channels<Address>(source, row, head, channel);
    if (converts) {
      const float divisor = descale.data
                                ? descale.of_slot<Address>(slot.page, slot.token, head)
                                : blocks.descale_of<Address>(slot.page, slot.token, head, 0, channel);
      elements.convert(source.type, cache.type, [&](float value) { return scaled(value, divisor); });
    }
    store_channels<Address>(elements, cache, slot, head, channel);
  }
}

}  // namespace detail

// Writes channels [begin, end) of K and of V, as far as each has them; both are multiples of 8.
// Skips a slot outside the pool.
template <class Address>
FMHA_DEVICE void append_kv_channels(const WriteParams& params, int row, int head, int begin, int end) {
  const PagedCache& cache = params.cache;
  const int64_t index = params.slots.at<Address>(row);
  if (!slot_in_pool(cache, index)) return;
  const Slot slot = Slot::at(cache, index);
  detail::append_channels<Address>(params.k, cache.k, cache.k_descale, cache.k_blocks, row, head, slot, begin,
                                   end);
  detail::append_channels<Address>(params.v, cache.v, cache.v_descale, cache.v_blocks, row, head, slot, begin,
                                   end);
}

}  // namespace fmha
