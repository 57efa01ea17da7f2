// The conversion of a row for append_kv and quantize_kv. It gives the bits of core's scalar code.
#pragma once

#include "cpu/vector/formats.h"
#include "cpu/vector/functions.h"
#include "cpu/vector/shuffles.h"

// Keeps a NaN.
FMHA_ALWAYS_INLINE Floats saturated(Floats values, float limit) {
  return -max_or_second(splat(-limit), -max_or_second(splat(-limit), values));
}

// core's `from_float` for a quantized type, lane by lane.
template <DType kType>
FMHA_ALWAYS_INLINE Ints to_codes(Floats values) {
  if constexpr (kType == DType::i8) {
    constexpr float kAligner = 0x1.8p23f;  // its last place is 1
    return Ints(saturated(values, 127.0f) + kAligner) & (values == values) & 0xFF;
  } else {
    constexpr FloatFormat kFormat = float_format(kType);
    constexpr int kDropped = 23 - kFormat.mantissa_bits, kRebias = (127 - kFormat.bias) << 23;
    const Floats aligner = splat(power_of_two(1 - kFormat.bias + kDropped));
    const Ints bits = Ints(magnitude(values));
    const Ints subnormal = Ints(magnitude(values) + aligner) - Ints(aligner);
    const Ints normal = (bits - (kRebias - (1 << (kDropped - 1)) + 1) + (bits >> kDropped & 1)) >> kDropped;
    const Ints rounded = bits < kRebias + (1 << 23) ? subnormal : normal;
    const Ints code = rounded < int(kFormat.largest_code) ? rounded : int(kFormat.largest_code);
    Ints with_sign = code | (Ints(values) >> (31 - kFormat.sign_shift) & 1 << kFormat.sign_shift);
    if constexpr (kType == DType::e4m3fnuz) with_sign = code == 0 ? 0 : with_sign;
    return values == values ? with_sign : int(kFormat.nan_code);
  }
}

// Rounds to nearest even, and saturates.
struct RoundRow {
  template <DType kType>
  FMHA_NO_INLINE static void run(const float* row, int64_t channels, char* destination) {
    static_assert(16 % kLanes == 0, "a quantized cache's head size is a multiple of 16");
    if constexpr (kType == DType::e2m1) {
      char codes[kMaxHeadSize];
      for (int64_t i = 0; i < channels; i += kLanes)
        write_low_bytes(codes + i, to_codes<kType>(read(row + i)));
      for (int64_t i = 0; i < channels / 2; ++i) {
        const uint16_t both = read<uint16_t>(codes + 2 * i);
        destination[i] = char(both | both >> 4);
      }
    } else if constexpr (is_quantized(kType)) {
      for (int64_t i = 0; i < channels; i += kLanes)
        write_low_bytes(destination + i, to_codes<kType>(read(row + i)));
    } else {
      constexpr int kStep = smaller(kLanes, kHeadSizeStep);
      const float limit =
          kType == DType::f32 ? 0x1.fffffep127f : to_float(float_format(kType).largest_code, kType);
      for (int64_t i = 0; i < channels; i += kStep) {
        Floats values = saturated(read(row + i), limit);
        if (kType == DType::f16) values = values == values ? values : splat(quiet_nan());
        write_as<kStep>(kType, values, destination + i * element_size(kType));
      }
    }
  }
};

// core's `scaled`, in place.
FMHA_ALWAYS_INLINE void divide(float* row, int64_t channels, float descale) {
  if (descale == 1.0f) return;
  for (int64_t i = 0; i < channels; i += kLanes) {
    const Floats values = read(row + i);
    write(row + i, descale == 0.0f ? (values == 0.0f ? 0.0f : values / descale) : values / descale);
  }
}

void append_row(const char* source, DType source_type, int channels, const float* descales,
                int group_channels, DType type, char* destination) {
  alignas(64) Fp32Row row;
  run_for_type<ConvertRow>(source_type, source, channels, 1.0f, row);
  if (kTailLanes > 0) write(row + channels, Floats{});
  for (int first = 0; first < channels; first += group_channels)
    divide(row + first, group_channels, *descales++);
  run_for_cache_type<RoundRow>(type, row, channels, destination);
}

// Of two vectors of magnitudes. As integers, NaNs are the largest of all.
FMHA_ALWAYS_INLINE Floats larger_bits(Floats a, Floats b) {
  return Floats(Ints(a) > Ints(b) ? Ints(a) : Ints(b));
}

// The largest magnitude of each of up to `kLanes` groups.
FMHA_ALWAYS_INLINE Uints largest_of_groups(const float* row, int64_t groups, int64_t group_channels) {
  Floats largest[kLanes] = {};
  for (int64_t group = 0; group < groups; ++group, row += group_channels) {
    Floats own{};
    for (int64_t i = 0; i < group_channels; i += kLanes) own = larger_bits(own, magnitude(read(row + i)));
    largest[group] = own;
  }
  return Uints(reduce_each<larger_bits>(largest));
}

void quantize_row(const RowsView& x, const CacheView& view, const DescaleView& global_descale,
                  const BlockScaling& blocks, int x_row, int head, int64_t page, uint32_t token) {
  const auto slot_in = [&](const CacheView& part) {
    return static_cast<char*>(part.data) + part.slot_offset(page, token, head);
  };
  const int channels = view.channels, group_channels = blocks.group_channels.value();
  const int groups = blocks.group_channels.divide(channels);

  alignas(64) Fp32Row row;
  run_for_wide_type<ConvertRow>(x.type, x.at<HostAddress>(x_row, head).pointer, channels, 1.0f, row);
  divide(row, channels, global_descale.of_request<HostAddress>(0, head));
  const HostAddress entries = blocks.descale.slot_address<HostAddress>(page, token, head);
  for (int first = 0; first < groups; first += kLanes) {
    const int count = smaller(kLanes, groups - first);
    const Uints largest = largest_of_groups(row + first * group_channels, count, group_channels);
    for (int i = 0; i < count; ++i) {
      const uint32_t bits = descale_bits(largest[i], view.type, blocks.descale_type);
      store_bits(entries + (first + i) * blocks.group_stride, blocks.descale_type, bits);
      divide(row + (first + i) * group_channels, group_channels, to_float(bits, blocks.descale_type));
    }
  }
  run_for_cache_type<RoundRow>(view.type, row, channels, slot_in(view));

  const CacheView& tail = blocks.tail;
  if (tail.channels == 0) return;
  const char* const source = x.at<HostAddress>(x_row, head, channels).pointer;
  if (tail.type == x.type) return void(std::memcpy(slot_in(tail), source, tail.row_bytes()));
  const float no_descale = 1.0f;
  append_row(source, x.type, tail.channels, &no_descale, tail.channels, tail.type, slot_in(tail));
}
