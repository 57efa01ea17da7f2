// The smallest MMA, as two of mma.sync 16x8x16. arch/cdna/mma_16_rows.h describes the interface.
#pragma once

#include "arch/nvidia/mma_layout.h"

namespace fmha {

template <DType kType>
struct Mma16Rows {
  static constexpr int kRows = 2, kBlockColumns = 2;

  template <int kBlocks>
  using Accumulators = MmaAccumulators<1, kBlocks>;

  static FMHA_DEVICE int lane_in_row(uint32_t lane) { return lane % 4; }
  static FMHA_DEVICE int lane_group(uint32_t lane) { return lane / 4; }
  static FMHA_DEVICE int lane_of(int in_row, int group) { return group * 4 + in_row; }

  // The `index`-th of kRows operands, which have the registers in the instruction's order.
  static FMHA_DEVICE Words<4> operand_of(const Words<4> (&rows)[kRows], int index) {
    const uint32_t *upper = rows[0].word + 2 * index, *lower = rows[1].word + 2 * index;
    return {upper[0], lower[0], upper[1], lower[1]};
  }

  template <int kBlocks>
  static FMHA_DEVICE void multiply_add(Accumulators<kBlocks>& sums, int block,
                                       const Words<4> (&operands)[kRows], Words<4> cache) {
    isa::mma_16x8x16<kType>(operands[0], {cache.word[0], cache.word[1]}, sums.block[0][block]);
    isa::mma_16x8x16<kType>(operands[1], {cache.word[2], cache.word[3]}, sums.block[0][block]);
  }

  // Two groups read K together, and keys that lie four apart have different banks.
  static FMHA_DEVICE int tile_key_of_group(uint32_t group) { return group % 2 * 4 + group / 2; }
  static FMHA_DEVICE int tile_key_of(uint32_t lane, int column) { return column * 4 + lane_in_row(lane); }

  template <int kPitch>
  static FMHA_DEVICE int tile_v_offset(uint32_t lane) {
    return (lane / 8 * 8 + tile_key_of_group(lane % 8)) * kPitch;
  }

  // Eight keys of one channel.
  template <int kPitch>
  static FMHA_DEVICE Words<4> read_tile_v(SharedAddress first, int) {
    return isa::load_matrices_transposed(first);
  }
};

}  // namespace fmha
