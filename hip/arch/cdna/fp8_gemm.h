// The FP8 MMAs, as one GEMM: a warp's rows of 64 bytes in registers, times half of each of 64 rows of 128
// bytes in shared memory. Q K^T and P V are two of these each, since the loader transposes V.
//
//   kLanesPerRow, lane_in_row,       as for 16-bit operands
//   row_of, across_row
//   kAdjacentBytes                   the lanes of a row take this many bytes of it at a time
//   kAdjacentResults                 and get the results of this many adjacent rows of the tile at a time
//   vec_of(half, index)              which four of a row's eight vectors make a half
//   publish_stores()                 what the MMAs need after the stores that fill a tile
#pragma once

#include "arch/cdna/mfma_layout.h"

namespace fmha {

// A lane's eight words take its rows in turn, and each holds four bytes of one.
struct Fp8Operand {
  Words<4> by_32_deep[2];
};

template <class Traits>
struct Fp8Gemm {
  static constexpr int kLanesPerRow = 2, kAdjacentBytes = 16, kAdjacentResults = 4;
  template <int kTileRows>
  using Results = MfmaAccumulators<kTileRows / 32>;

  static FMHA_DEVICE int row_of(uint32_t lane, int) { return lane % 32; }
  static FMHA_DEVICE int lane_in_row(uint32_t lane) { return lane / 32; }
  static FMHA_DEVICE int vec_of(int half, int index) { return 4 * half + index; }
  static FMHA_DEVICE void publish_stores() {}

  template <class Combine>
  static FMHA_DEVICE float across_row(float value, uint32_t lane, Combine combine) {
    return combine(value, isa::shuffle(value, lane ^ 32));
  }

  static FMHA_DEVICE uint32_t to_fp8(float a, float b, float c, float d) {
    return isa::floats_to_fp8<true>(c, d, isa::floats_to_fp8<false>(a, b, bit_cast<uint32_t>(a)));
  }

  static FMHA_DEVICE void multiply_add(Results<64>& sums, Fp8Operand operand, SharedAddress tile, int half,
                                       uint32_t lane) {
    const auto own = bit_cast<Words<8>>(operand);
    FMHA_UNROLL
    for (int block = 0; block < 2; ++block) {
      Words<8> theirs;
      FMHA_UNROLL
      for (int i = 0; i < 8; i += 4) {
        const int in_block = Traits::offset(lane % 32, vec_of(half, i / 2 + lane_in_row(lane)));
        const auto vec = load<Words<4>>(tile + in_block + block * 32 * Traits::kAtomRowBytes);
        FMHA_UNROLL
        for (int j = 0; j < 4; ++j) theirs.word[i + j] = vec.word[j];
      }
#if defined(FMHA_ISA_GFX950)
      sums.block[block] = isa::mfma_32x32x64_fp8(theirs, own, sums.block[block]);
#else
      FMHA_UNROLL
      for (int i = 0; i < 8; i += 2) {
        sums.block[block] = isa::mfma_32x32x16_fp8({theirs.word[i], theirs.word[i + 1]},
                                                   {own.word[i], own.word[i + 1]}, sums.block[block]);
      }
#endif
    }
  }
};

}  // namespace fmha
