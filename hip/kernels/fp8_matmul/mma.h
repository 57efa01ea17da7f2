// Both GEMMs in FP8, for steps of 64 keys and head sizes of 128.
//
// A GEMM's results come in another order than its operands go in. So the loader puts each key of K in
// the row whose score lands where P wants it, and V keeps its keys in their own order.
#pragma once

#include "arch/arch.h"
#include "arch/query_operands.h"
#include "arch/rounding.h"

namespace fmha {

template <class Traits>
struct Fp8Mma : Fp8Gemm<Traits> {
  using Gemm = Fp8Gemm<Traits>;
  using Gemm::kLanesPerRow, Gemm::kAdjacentResults, Gemm::kAdjacentBytes, Gemm::lane_in_row, Gemm::across_row;
  using Scores = typename Gemm::template Results<64>;
  using Sums = typename Gemm::template Results<128>;
  static_assert(Traits::kType == Traits::Arch::kNativeFp8 && Traits::kStepN == 64 &&
                Traits::kHeadDim == 128 && Traits::kHeadDimV == 128);

  static constexpr int kRows = Scores::kRows, kColumns = Scores::kColumns, kAdjacentChannels = 4;

  using Queries = QueryOperands<Traits, 4>;  // an operand for each half of the channels

  // Its columns are renumbered, so that adjacent ones are adjacent channels.
  struct Output : Sums {
    FMHA_DEVICE float get(int row, int column) const { return Sums::get(row, register_of(column)); }
    FMHA_DEVICE void set(int row, int column, float value) { Sums::set(row, register_of(column), value); }

    static FMHA_DEVICE int register_of(int column) { return column % 8 * (Sums::kColumns / 8) + column / 8; }
  };

  // Also which of an operand's 64 bytes the lane's `column`-th is.
  static FMHA_DEVICE int key_of(uint32_t lane, int column) {
    return interleaved<kAdjacentBytes>(lane_in_row(lane), column);
  }

  static FMHA_DEVICE int channel_of(uint32_t lane, int column) {
    return interleaved<kAdjacentResults>(lane_in_row(lane), column / 8) * 8 + column % 8;
  }

  static FMHA_DEVICE int query_channel_of(uint32_t lane, int half, int column) {
    const int byte = key_of(lane, column);
    return Gemm::vec_of(half, byte / kVecBytes) * kVecBytes + byte % kVecBytes;
  }

  // Where a vector of a key's channels lies in the tile of K.
  static FMHA_DEVICE int k_offset(uint32_t key, uint32_t vec) {
    const uint32_t column = key / (kAdjacentBytes * kLanesPerRow) * kAdjacentBytes + key % kAdjacentBytes;
    return Traits::offset(interleaved<kAdjacentResults>(key / kAdjacentBytes % kLanesPerRow, column), vec);
  }

  // Where a vector of a channel's keys lies in the tile of V. A row has a step's keys for two channels. Those
  // that a lane transposes together lie 16 rows apart, or all lanes would write to the same banks.
  static FMHA_DEVICE int v_offset(uint32_t channel, uint32_t vec) {
    return Traits::offset(vec / 4 * 64 + channel / 8, Gemm::vec_of(channel / 4 % 2, vec % 4)) +
           channel % 4 * 16 * Traits::kAtomRowBytes;
  }

  static FMHA_DEVICE Scores gemm_qk(const Queries& queries, SharedAddress keys, uint32_t lane) {
    Scores scores;
    FMHA_UNROLL
    for (int half = 0; half < 2; ++half) {
      Gemm::multiply_add(scores, {queries.get(2 * half), queries.get(2 * half + 1)}, keys, half, lane);
    }
    return scores;
  }

  // FP8 spans only 2^18, so each row of each step is scaled by itself. The step's sum is also made apart,
  // since NVIDIA's FP8 MMAs keep too few bits to carry a long one.
  static FMHA_DEVICE void gemm_pv(Output& output, const Scores& p, SharedAddress values, uint32_t lane) {
    Fp8Operand probabilities;
    float scales[kRows];
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const int shift = shift_to_fit(p, row, lane);
      const auto scaled = [&](int column) { return p.get(row, column) * power_of_two(shift); };
      scales[row] = power_of_two(-shift);
      FMHA_UNROLL
      for (int i = 0; i < kColumns; i += 4) {
        const int word = i / 4 * kRows + row;
        probabilities.by_32_deep[word / 4].word[word % 4] =
            Gemm::to_fp8(scaled(i), scaled(i + 1), scaled(i + 2), scaled(i + 3));
      }
    }
    Sums& sums = output;
    FMHA_UNROLL
    for (int half = 0; half < 2; ++half) {
      Scores step;
      Gemm::multiply_add(step, probabilities, values, half, lane);
      FMHA_UNROLL
      for (int i = 0; i < kRows * kColumns; ++i) {
        const int row = i / kColumns, column = half * kColumns + i % kColumns;
        sums.set(row, column, sums.get(row, column) + step.get(row, i % kColumns) * scales[row]);
      }
    }
  }

  static FMHA_DEVICE uint32_t pack(float low, float high) {
    return round_results<Traits::kOutputType>(low, high);
  }

 private:
  // The lanes of a row take `kAtATime` each, in turn. This is the `index`-th that `in_row` takes.
  template <int kAtATime>
  static FMHA_DEVICE int interleaved(uint32_t in_row, uint32_t index) {
    return (index / kAtATime * kLanesPerRow + in_row) * kAtATime + index % kAtATime;
  }

  // The power of two that puts the row's largest probability between 64 and 128, which both formats hold.
  static FMHA_DEVICE int shift_to_fit(const Scores& p, int row, uint32_t lane) {
    constexpr int kPeakExponent = 6;
    float peak = 0x1p-100f;  // no value makes up for a smaller probability
    FMHA_UNROLL
    for (int column = 0; column < kColumns; ++column) peak = isa::max(peak, p.get(row, column));
    peak = across_row(peak, lane, [](float a, float b) { return isa::max(a, b); });
    return kPeakExponent - (int(bit_cast<uint32_t>(peak) >> 23) - 127);
  }
};

}  // namespace fmha
