// What mma.sync and wgmma share: accumulators in blocks of 16 x 8, and four lanes to a query row.
#pragma once

#include "arch/nvidia/lane_loads.h"

namespace fmha {

template <int kRowBlocks, int kColumnBlocks>
struct MmaAccumulators {
  static constexpr int kRows = 2 * kRowBlocks, kColumns = 2 * kColumnBlocks;
  float block[kRowBlocks][kColumnBlocks][4] = {};  // 16 x 8 each

  FMHA_DEVICE float get(int row, int column) const {
    return block[row / 2][column / 2][row % 2 * 2 + column % 2];
  }
  FMHA_DEVICE void set(int row, int column, float value) {
    block[row / 2][column / 2][row % 2 * 2 + column % 2] = value;
  }

  template <class Traits>
  FMHA_DEVICE void scale_row(int row, float factor) {
    FMHA_UNROLL
    for (int column = 0; column < kColumns; ++column) set(row, column, get(row, column) * factor);
  }

  // NVIDIA has one kind of register, so these hints of MfmaAccumulators do nothing.
  FMHA_DEVICE void pin() {}
  static FMHA_DEVICE float parked(float value) { return value; }
};

template <class Traits>
struct MmaLayout {
  static constexpr int kLanesPerRow = 4, kAdjacentChannels = 2, kAdjacentQueryVecs = 1;
  static constexpr int kRowBlocks = Traits::kWarpM / 16;

  using Scores = MmaAccumulators<kRowBlocks, Traits::kStepN / 8>;
  using Output = MmaAccumulators<kRowBlocks, Traits::kWarpHeadDimV / 8>;

  static FMHA_DEVICE int row_of(uint32_t lane, int row) { return row * 8 + lane / 4; }
  static FMHA_DEVICE int lane_in_row(uint32_t lane) { return lane % 4; }
  static FMHA_DEVICE int key_of(uint32_t lane, int column) {
    return column / 2 * 8 + lane % 4 * 2 + column % 2;
  }
  static FMHA_DEVICE int channel_of(uint32_t lane, int column) { return key_of(lane, column); }

  // The operand that sixteen keys of P make, for one block of rows.
  static FMHA_DEVICE Words<4> pack_probabilities(const Scores& p, int row_block, int first_key) {
    Words<4> probabilities;
    FMHA_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = 2 * row_block + i % 2, column = first_key / 4 + (i & 2);
      probabilities.word[i] = pack(p.get(row, column), p.get(row, column + 1));
    }
    return probabilities;
  }

  template <class Combine>
  static FMHA_DEVICE float across_row(float value, uint32_t lane, Combine combine) {
    value = combine(value, isa::shuffle(value, lane ^ 1));
    return combine(value, isa::shuffle(value, lane ^ 2));
  }

  static FMHA_DEVICE uint32_t pack(float low, float high) { return isa::pack<Traits::kType>(low, high); }
};

}  // namespace fmha
