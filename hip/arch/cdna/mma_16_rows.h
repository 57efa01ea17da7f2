// The smallest MMA, in the form that both vendors give it: 16 rows of Q or P, times K or V to a depth of 32.
//
// Four lanes share a row, and `lane_in_row` numbers them. The lanes with the same `lane_group` share a key or
// a channel. A lane gives eight elements of the depth: of its kRows rows, and of its group's key or channel.
// For those rows it gets the results of kBlockColumns groups, from `lane_in_row` * kBlockColumns on.
//
// The functions that mention a tile are for K and V that lie in shared memory as rows of `kPitch` bytes.
#pragma once

#include "arch/kernel_traits.h"

namespace fmha {

template <int kBlocks>
struct Mfma16Accumulators {
  static constexpr int kRows = 1, kColumns = 4 * kBlocks;
  isa::F32x4 block[kBlocks] = {};  // 16 x 16 each

  FMHA_DEVICE float get(int, int column) const { return block[column / 4][column % 4]; }
  FMHA_DEVICE void set(int, int column, float value) { block[column / 4][column % 4] = value; }

  // These three are as in MfmaAccumulators.
  template <class Traits>
  FMHA_DEVICE void scale_row(int, float factor) {
    FMHA_UNROLL
    for (isa::F32x4& each : block) each *= factor;
  }
  FMHA_DEVICE void pin() {
    if constexpr (kBlocks > 8) {
      FMHA_UNROLL
      for (isa::F32x4& each : block) isa::keep_in_accumulators(each);
    }
  }
  static FMHA_DEVICE float parked(float value) {
    return kBlocks > 8 && isa::kMfmaResultsInAgprs ? isa::in_accumulator(value) : value;
  }
};

template <DType kType>
struct Mma16Rows {
  static constexpr int kRows = 1, kBlockColumns = 4;

  template <int kBlocks>
  using Accumulators = Mfma16Accumulators<kBlocks>;

  static FMHA_DEVICE int lane_in_row(uint32_t lane) { return lane / 16; }
  static FMHA_DEVICE int lane_group(uint32_t lane) { return lane % 16; }
  static FMHA_DEVICE int lane_of(int in_row, int group) { return in_row * 16 + group; }
  static FMHA_DEVICE Words<4> operand_of(const Words<4> (&rows)[kRows], int) { return rows[0]; }

  template <int kBlocks>
  static FMHA_DEVICE void multiply_add(Accumulators<kBlocks>& sums, int block,
                                       const Words<4> (&operands)[kRows], Words<4> cache) {
#if defined(FMHA_ISA_GFX950)
    sums.block[block] = isa::mfma_16x16x32<kType>(cache, operands[0], sums.block[block]);
#else
    FMHA_UNROLL
    for (int i = 0; i < 4; i += 2) {
      sums.block[block] =
          isa::mfma_16x16x16<kType>({cache.word[i], cache.word[i + 1]},
                                    {operands[0].word[i], operands[0].word[i + 1]}, sums.block[block]);
    }
#endif
  }

  // The key of a tile that a group reads, and the key that a lane's score then belongs to.
  static FMHA_DEVICE int tile_key_of_group(uint32_t group) { return group; }
  static FMHA_DEVICE int tile_key_of(uint32_t lane, int column) {
    return column / 4 * 16 + lane_in_row(lane) * 4 + column % 4;
  }

#if defined(FMHA_ISA_GFX950)
  template <int kPitch>
  static FMHA_DEVICE int tile_v_offset(uint32_t lane) {
    return lane / 4 * kPitch + lane % 4 * 8;
  }

  // Eight keys of one channel.
  template <int kPitch>
  static FMHA_DEVICE Words<4> read_tile_v(SharedAddress first, int) {
    const Words<2> low = isa::load_transposed(first), high = isa::load_transposed(first + 16 * kPitch);
    return {low.word[0], low.word[1], high.word[0], high.word[1]};
  }

  // The same for a tile in swizzle atoms, and for the `group`-th of the lane's reads along the channels.
  template <class Traits>
  static FMHA_DEVICE Words<4> read_swizzled_v(SharedAddress tile, uint32_t lane, int group, int column) {
    const int in_atom = Traits::offset(lane / 4, group % 4 * 2 + lane % 4 / 2) + lane % 2 * 8;
    return read_tile_v<Traits::kAtomRowBytes>(tile + in_atom + group / 4 * Traits::kAtomBytes, column);
  }
#else
  template <int kPitch>
  static FMHA_DEVICE int tile_v_offset(uint32_t lane) {
    return tile_key_of(lane, 0) * kPitch + lane_group(lane) * kVecBytes;
  }

  // Eight channels of one key.
  template <int kPitch>
  static FMHA_DEVICE Words<4> read_tile_v(SharedAddress first, int column) {
    return load<Words<4> >(first + tile_key_of(0, column) * kPitch);
  }

  // The same for a tile in swizzle atoms, and for the `group`-th of the lane's reads along the channels.
  template <class Traits>
  static FMHA_DEVICE Words<4> read_swizzled_v(SharedAddress tile, uint32_t lane, int group, int column) {
    return load<Words<4> >(tile + Traits::offset(tile_key_of(lane, column % 4), lane_group(lane)) +
                           (column / 4 * 16 * Traits::kAtomRowBytes + group * 2 * Traits::kAtomBytes));
  }
#endif
};

}  // namespace fmha
