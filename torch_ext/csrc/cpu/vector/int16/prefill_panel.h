// The prefill panel with P.V in 16-bit integers, of which a lane multiplies two at once. Q.K stays in fp32:
// the error bound of `lse` leaves no room to round q or K.
#pragma once

#include "cpu/vector/fp32/prefill_panel.h"
#include "cpu/vector/int16/values.h"

// `Words` multiplies words of two int16 into int32 sums.
template <class Words>
class Int16PrefillPanel : public Fp32PrefillPanel {
 public:
  using Values = Int16Values;
  static constexpr bool kHasLessRange = true;

  FMHA_NO_INLINE void gemm_pv(Scores& p, BufferedRows v, int keys, Prefetcher& prefetcher) {
    if (lanes_ == kLanes) return gemm_pv<1>(p, v, keys, prefetcher);
    lanes_ == 2 * kLanes ? gemm_pv<2>(p, v, keys, prefetcher) : gemm_pv<3>(p, v, keys, prefetcher);
  }

 private:
  // In place: row i becomes the words of keys 2i and 2i + 1, each P times its key's descale. Each lane gets
  // the least power of two for a descale that keeps every integer below 2^15 and their sum below 2^16. V's
  // integers are below 2^15, so no sum of products overflows.
  //
  // The integers are the differences of the rounded running sum. Rounded one by one, many small ones would
  // all be lost.
  template <int kVectors>
  FMHA_ALWAYS_INLINE static void quantize(Scores& p, const float* key_descales, int keys,
                                          Floats (&descales)[kVectors]) {
    constexpr float kLeastBound = 0x1p-110f;  // so that a descale and its reciprocal are normal
    const Floats rounder = splat(0x1.8p23f);  // adding this leaves an integer in the low bits
    Floats sums[kVectors] = {}, maxima[kVectors] = {}, factors[kVectors];
    Uints before[kVectors];
    for (int64_t key = 0; key < keys; ++key) {
      FMHA_UNROLLED
      for (int j = 0; j < kVectors; ++j) {
        const Floats weight = read(&p.at(j * kLanes, key)) * key_descales[key];
        sums[j] += weight, maxima[j] = max_or_second(weight, maxima[j]);
        write(&p.at(j * kLanes, key), sums[j]);
      }
    }
    for (int j = 0; j < kVectors; ++j) {
      const Floats bound = max_or_second(2.0f * maxima[j] + kLeastBound, sums[j]);  // NaN if the sum is
      descales[j] = power_of_two_below(bound * kRoomToRound) * 0x1p-15f;
      factors[j] = 1.0f / descales[j];
      before[j] = Uints(rounder);
      write(&p.at(j * kLanes, keys), sums[j]);  // an odd key's partner
    }
    for (int64_t key = 0; key < keys; key += 2) {
      FMHA_UNROLLED
      for (int j = 0; j < kVectors; ++j) {
        const Uints even = Uints(multiply_add(read(&p.at(j * kLanes, key)), factors[j], rounder)),
                    odd = Uints(multiply_add(read(&p.at(j * kLanes, key + 1)), factors[j], rounder));
        write(&p.at(j * kLanes, key / 2), Floats((even - before[j]) | (odd - even) << 16));
        before[j] = odd;
      }
    }
  }

  template <int kVectors>
  FMHA_NO_INLINE void gemm_pv(Scores& p, BufferedRows v, int keys, Prefetcher& prefetcher) {
    constexpr int kChannels = scalars_for(kVectors);
    Floats descales[kVectors];
    quantize(p, v.descales, keys, descales);
    for (int64_t channel = 0; channel < rows.params->out.channels; channel += kChannels) {
      MicroKernel<Words, kChannels, kVectors> gemm;
      multiply<1, kRowStride>(gemm, &v.rows[0][channel], *p.by_key, ceil_div(keys, 2), prefetcher);
      FMHA_UNROLLED
      for (int j = 0; j < kVectors; ++j) {
        FMHA_UNROLLED
        for (int i = 0; i < kChannels; ++i)
          gemm.sums[i][j] = __builtin_convertvector(Ints(gemm.sums[i][j]), Floats) * descales[j];
      }
      add_to_output(gemm.sums, channel);
    }
  }
};
