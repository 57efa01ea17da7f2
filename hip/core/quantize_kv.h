// quantize_kv: the choice of a group's descale, and the writing of eight adjacent channels.
#pragma once

#include "core/append_kv.h"

namespace fmha {

// The bits of a group's descale. `magnitude` is the largest of its values' fp32 bits without their signs,
// which ranks infinity and NaN above all numbers.
FMHA_INLINE uint32_t descale_bits(uint32_t magnitude, DType cache_type, DType descale_type) {
  if (magnitude >= 0x7F800000)
    return descale_type == DType::e8m0 ? 255 : from_float(quiet_nan(), descale_type);
  const float largest = bit_cast<float>(magnitude), limit = largest_value(cache_type);
  const float nearest = largest / limit;
  // Rounding up keeps the largest value in range. The fused product is exact enough to tell the direction.
  const uint32_t bits = bit_cast<uint32_t>(nearest) + (FMHA_MATH(fmaf)(nearest, limit, -largest) < 0);
  if (descale_type == DType::f32) return bits;
  if (descale_type == DType::e8m0) return bits <= 1u << 22 ? 0 : (bits + 0x7FFFFF) >> 23;
  const float wanted = bit_cast<float>(bits);
  const uint32_t code = from_float(wanted, descale_type);
  return smaller(code + (to_float(code, descale_type) < wanted), float_format(descale_type).largest_code);
}

namespace detail {

// Of K, or of V. It reads the whole group, so that threads need not talk to each other.
template <class Address>
FMHA_DEVICE void quantize_channels(const RowsView& source, const CacheView& cache,
                                   const DescaleView& global_descale, const BlockScaling& blocks, int row,
                                   int head, Slot slot, int channel) {
  if (channel >= source.channels) return;
  const DType type = source.type;
  ElementVector elements = load_channels<Address>(source, row, head, channel);
  if (channel >= cache.channels) {
    if (type != blocks.tail.type) elements.convert(type, blocks.tail.type, [](float value) { return value; });
    return store_channels<Address>(elements, blocks.tail, slot, head, channel - cache.channels);
  }

  const int group_channels = blocks.group_channels.value();
  const int first = blocks.group_channels.divide(channel) * group_channels;
  uint32_t largest = 0;
  for (int other = first; other < first + group_channels; other += ElementVector::kCount) {
    const ElementVector others = load_channels<Address>(source, row, head, other);
    FMHA_UNROLL
    for (uint32_t bits : others.bits)
      largest = larger(largest, bits & (type == DType::f32 ? 0x7FFFFFFF : 0x7FFF));
  }
  // Division keeps the order of magnitudes, so only the largest needs it.
  const float global = global_descale.of_request<Address>(0, head);
  const uint32_t magnitude = bit_cast<uint32_t>(scaled(to_float(largest, type), global)) & 0x7FFFFFFF;
  const uint32_t bits = descale_bits(magnitude, cache.type, blocks.descale_type);
  const Address descales = blocks.descale.slot_address<Address>(slot.page, slot.token, head);
  if (channel == first) store_bits(blocks.descale_address(descales, channel), blocks.descale_type, bits);

  const float descale = to_float(bits, blocks.descale_type);
  elements.convert(type, cache.type, [&](float value) { return scaled(scaled(value, global), descale); });
  store_channels<Address>(elements, cache, slot, head, channel);
}

}  // namespace detail

// Writes channels [channel, channel + 8) of K and of V, as far as each has them, and with a group's first
// channels its descale. Skips a slot outside the pool.
template <class Address>
FMHA_DEVICE void quantize_kv_channels(const WriteParams& params, int row, int head, int channel) {
  const PagedCache& cache = params.cache;
  const int64_t index = params.slots.at<Address>(row);
  if (!slot_in_pool(cache, index)) return;
  const Slot slot = Slot::at(cache, index);
  detail::quantize_channels<Address>(params.k, cache.k, cache.k_descale, cache.k_blocks, row, head, slot,
                                     channel);
  detail::quantize_channels<Address>(params.v, cache.v, cache.v_descale, cache.v_blocks, row, head, slot,
                                     channel);
}

}  // namespace fmha
