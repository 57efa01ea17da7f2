// Rows of any element format, to and from fp32.
#pragma once

template <DType kType>
FMHA_ALWAYS_INLINE Floats read_as_floats(const char* source) {
  if constexpr (kType == DType::f32) {
    return read(source);
  } else if constexpr (kType == DType::f16) {
    return from_f16(read<Halves>(source));
  } else if constexpr (kType == DType::bf16) {
    return Floats(zero_extend(read<Halves>(source)) << 16);
  } else {
    // In fp16's places the fields give the value exactly, but for the difference in bias.
    const Halves bytes = read_signed_bytes(source);
    const auto is_nan = kType == DType::e4m3fn ? (bytes & 0x7F) == 0x7F : bytes == 0xFF80;
    return from_f16((bytes << 7 & 0xBFFF) | Halves(is_nan)) * float(1 << (15 - narrow_format(kType).bias));
  }
}

// Head sizes are multiples of 8, so only vectors of 16 can be left half full.
constexpr int kTailLanes = kLanes > 8 ? 8 : 0;

// Fills the last vector up with zeros.
template <DType kType>
FMHA_ALWAYS_INLINE void widen_row(const char* source, int64_t channels, float factor, float* destination) {
  constexpr int kSize = element_size(kType), kBlock = 4 * kLanes;
  int64_t i = 0;
  for (; i + kBlock <= channels; i += kBlock) {
    FMHA_UNROLLED
    for (int j = 0; j < kBlock; j += kLanes) {
      write(destination + i + j, read_as_floats<kType>(source + (i + j) * kSize) * factor);
    }
  }
  for (; i + kLanes <= channels; i += kLanes)
    write(destination + i, read_as_floats<kType>(source + i * kSize) * factor);
  if (kTailLanes > 0 && i < channels) {
    char tail[kLanes * kSize] = {};
    std::memcpy(tail, source + i * kSize, kTailLanes * kSize);
    write(destination + i, read_as_floats<kType>(tail) * factor);
  }
}

// Calls `Job::run<type>(arguments...)`.
template <class Job, class... Arguments>
FMHA_ALWAYS_INLINE void run_for_type(DType type, Arguments&&... arguments) {
  switch (type) {
    case DType::f32:
      return Job::template run<DType::f32>(arguments...);
    case DType::f16:
      return Job::template run<DType::f16>(arguments...);
    case DType::bf16:
      return Job::template run<DType::bf16>(arguments...);
    case DType::e4m3fn:
      return Job::template run<DType::e4m3fn>(arguments...);
    case DType::e4m3fnuz:
      return Job::template run<DType::e4m3fnuz>(arguments...);
  }
}

struct WidenRow {
  template <DType kType>
  static void run(const char* source, int channels, float factor, float* destination) {
    widen_row<kType>(source, channels, factor, destination);
  }
};

// Rounds to nearest even.
FMHA_ALWAYS_INLINE Halves to_bf16(Floats values) {
  const Uints bits = Uints(values);
  const Uints rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(values == values ? rounded : Uints{} + 0x7FC0, Halves);
}

template <int kCount>
FMHA_ALWAYS_INLINE void write_as(DType type, Floats values, char* destination) {
  if (type == DType::f32) {
    std::memcpy(destination, &values, kCount * sizeof(float));
  } else {
    const Halves bits = type == DType::f16 ? to_f16(values) : to_bf16(values);
    std::memcpy(destination, &bits, kCount * sizeof(uint16_t));
  }
}

inline void narrow_row(const float* source, int channels, float factor, DType type, char* destination) {
  const int64_t whole = channels / kLanes * kLanes, size = element_size(type);
  for (int64_t i = 0; i < whole; i += kLanes)
    write_as<kLanes>(type, read(source + i) * factor, destination + i * size);
  if (whole < channels) write_as<kTailLanes>(type, read(source + whole) * factor, destination + whole * size);
}
