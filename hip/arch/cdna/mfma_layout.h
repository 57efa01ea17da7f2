// What gfx942 and gfx950 share. Both MMAs are transposed (S^T = K Q^T and O^T = V^T P^T), so
// two lanes own a query row, and P feeds the second MMA from the registers that held S.
#pragma once

#include "arch/query_operands.h"

namespace fmha {

template <int kBlocks>
struct MfmaAccumulators {
  static constexpr int kRows = 1, kColumns = 16 * kBlocks;
  isa::F32x16 block[kBlocks] = {};  // 32 x 32 each

  FMHA_DEVICE float get(int, int column) const { return block[column / 16][column % 16]; }
  FMHA_DEVICE void set(int, int column, float value) { block[column / 16][column % 16] = value; }

  // Opens and closes a rare branch that changes them all. At D = 256, some compilers would otherwise copy
  // them every time.
  FMHA_DEVICE void pin() {
    if constexpr (kBlocks > 4) {
      FMHA_UNROLL
      for (isa::F32x16& each : block) isa::keep_in_accumulators(each);
    }
  }

  // The same between two groups of `kCount` blocks, if a group ends or starts at `column`. Then only one
  // group at a time leaves the AGPRs.
  template <int kCount = 1>
  FMHA_DEVICE void pin_at(int column) {
    if (column % (16 * kCount) != 0) return;
    FMHA_UNROLL
    for (int i = larger(column / 16 - kCount, 0); i < smaller(column / 16 + kCount, kBlocks); ++i)
      isa::keep_in_accumulators(block[i]);
  }

  // Whole blocks, or the compiler may not pair the multiplications. Where they are in AGPRs, a loop that
  // interleaves its MFMAs has ordinary registers for only one block at a time.
  template <class Traits>
  FMHA_DEVICE void scale_row(int, float factor) {
    constexpr bool kOneAtATime = kBlocks > 4;
    FMHA_UNROLL
    for (isa::F32x16& each : block) {
      if constexpr (kOneAtATime) isa::keep_in_accumulators(each);
      each *= factor;
      if constexpr (kOneAtATime) isa::keep_in_accumulators(each);
    }
  }

  // For a value that waits out the main loop. At D = 256 they leave it no ordinary register.
  static FMHA_DEVICE float parked(float value) { return kBlocks > 4 ? isa::in_accumulator(value) : value; }
};

// The scores of one MFMA, each in any register. To change those of a block, the compiler copies all of it.
struct LooseScores {
  static constexpr int kRows = 1, kColumns = 16;
  float value[kColumns];

  FMHA_DEVICE float get(int, int column) const { return value[column]; }
  // Opaque, or the compiler would work on all the columns at once, with a few registers for each.
  FMHA_DEVICE void set(int, int column, float score) {
    value[column] = bit_cast<float>(isa::opaque(bit_cast<int>(score)));
  }
};

template <class Traits>
struct MfmaLayout {
  static constexpr int kLanesPerRow = 2, kAdjacentQueryVecs = 1;
  static constexpr int kQueryVecs = Traits::kWarpHeadDim / kVecElems / kLanesPerRow;
  static constexpr int kChannelBlocks = Traits::kWarpHeadDimV / 32;

  using Scores = LooseScores;
  using Queries = QueryOperands<Traits, kQueryVecs>;

  static FMHA_DEVICE int row_of(uint32_t lane, int) { return lane % 32; }
  static FMHA_DEVICE int lane_in_row(uint32_t lane) { return lane / 32; }

  // The instruction's own map from an accumulator register to a row of its result.
  static FMHA_DEVICE int result_row(uint32_t lane, int column) {
    return column / 4 * 8 + lane / 32 * 4 + column % 4;
  }
  static FMHA_DEVICE int key_of(uint32_t lane, int column) { return result_row(lane, column); }

  static FMHA_DEVICE void set_queries(Queries& queries, int index, const Words<4> (&rows)[1]) {
    queries.set(index, rows[0]);
  }

  // The swizzle gives a lane this many addresses in an atom. Its other reads lie at fixed distances from
  // them.
  static constexpr int kKeyOffsets = Traits::kAtomVecs / kLanesPerRow;
  static FMHA_DEVICE int key_offset(uint32_t lane, int which) {
    return Traits::offset(lane % 32, which * kLanesPerRow + lane_in_row(lane));
  }
};

}  // namespace fmha
