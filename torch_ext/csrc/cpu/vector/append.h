// append_kv's conversion of a row to FP8.
#pragma once

#include "cpu/vector/formats.h"
#include "cpu/vector/functions.h"

// core's `from_float`, lane by lane.
template <DType kType>
FMHA_ALWAYS_INLINE Ints to_fp8(Floats values) {
  constexpr FloatFormat kFormat = float_format(kType);
  constexpr int kDropped = 23 - kFormat.mantissa_bits, kRebias = (127 - kFormat.bias) << 23;
  const Floats aligner = splat(power_of_two(1 - kFormat.bias + kDropped));
  const Ints bits = Ints(magnitude(values));
  const Ints subnormal = Ints(magnitude(values) + aligner) - Ints(aligner);
  const Ints normal = (bits - (kRebias - (1 << (kDropped - 1)) + 1) + (bits >> kDropped & 1)) >> kDropped;
  const Ints rounded = bits < kRebias + (1 << 23) ? subnormal : normal;
  const Ints code = rounded < int(kFormat.largest_code) ? rounded : int(kFormat.largest_code);
  Ints with_sign = code | (Ints(values) >> 24 & 0x80);
  if constexpr (kType == DType::e4m3fnuz) with_sign = code == 0 ? 0 : with_sign;
  return values == values ? with_sign : int(kFormat.nan_code);
}

template <DType kType>
void narrow_to_fp8(const float* source, int channels, char* destination) {
  static_assert(16 % kLanes == 0, "an FP8 cache's head size is a multiple of 16");
  for (int64_t i = 0; i < channels; i += kLanes)
    write_low_bytes(destination + i, to_fp8<kType>(read(source + i)));
}

void quantize_row(const char* source, DType source_type, int channels, float descale, DType type,
                  char* destination) {
  alignas(64) Fp32Row row;
  run_for_type<ConvertRow>(source_type, source, channels, 1.0f, row);
  for (int64_t i = 0; descale != 1.0f && i < channels; i += kLanes) {
    const Floats values = read(row + i);
    write(row + i, descale == 0.0f ? (values == 0.0f ? 0.0f : values / descale) : values / descale);
  }
  if (type == DType::e4m3fn) return narrow_to_fp8<DType::e4m3fn>(row, channels, destination);
  type == DType::e5m2 ? narrow_to_fp8<DType::e5m2>(row, channels, destination)
                      : narrow_to_fp8<DType::e4m3fnuz>(row, channels, destination);
}
