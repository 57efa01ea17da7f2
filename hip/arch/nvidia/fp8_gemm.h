// The FP8 MMAs, as one GEMM. arch/cdna/fp8_gemm.h describes the interface.
#pragma once

#include "arch/nvidia/mma_layout.h"
#include "arch/nvidia/wgmma_descriptor.h"

namespace fmha {

struct Fp8Operand {
  Words<4> by_32_deep[2];
};

#if defined(FMHA_ISA_FP8_MMA_SYNC) || defined(FMHA_ISA_SM90A)

template <class Traits>
struct Fp8Gemm {
  static constexpr int kLanesPerRow = 4, kAdjacentResults = 2;
  template <int kTileRows>
  using Results = MmaAccumulators<1, kTileRows / 8>;

  static FMHA_DEVICE int row_of(uint32_t lane, int row) { return row * 8 + lane / 4; }
  static FMHA_DEVICE int lane_in_row(uint32_t lane) { return lane % 4; }

  template <class Combine>
  static FMHA_DEVICE float across_row(float value, uint32_t lane, Combine combine) {
    value = combine(value, isa::shuffle(value, lane ^ 2));
    return combine(value, isa::shuffle(value, lane ^ 1));
  }

  static FMHA_DEVICE uint32_t to_fp8(float a, float b, float c, float d) {
    return isa::floats_to_fp8(a, b) | uint32_t{isa::floats_to_fp8(c, d)} << 16;
  }

#if defined(FMHA_ISA_FP8_MMA_SYNC)
  // Lanes read whole vectors. Every other one puts the eight lanes that read two rows on different banks.
  static constexpr int kAdjacentBytes = 16;
  static FMHA_DEVICE int vec_of(int half, int index) { return 2 * index + half; }
  static FMHA_DEVICE void publish_stores() {}

  static FMHA_DEVICE void multiply_add(Results<64>& sums, Fp8Operand operand, SharedAddress tile, int half,
                                       uint32_t lane) {
    const SharedAddress own = tile + Traits::offset(lane / 4, vec_of(half, lane_in_row(lane)));
    FMHA_UNROLL
    for (int block = 0; block < 8; ++block) {
      const auto vec = load<Words<4>>(own + block * 8 * Traits::kAtomRowBytes);
      isa::mma_16x8x32_fp8(operand.by_32_deep[0], {vec.word[0], vec.word[1]}, sums.block[0][block]);
      isa::mma_16x8x32_fp8(operand.by_32_deep[1], {vec.word[2], vec.word[3]}, sums.block[0][block]);
    }
  }
#else
  // wgmma reads the tile itself, in the manual's order.
  static constexpr int kAdjacentBytes = 4;
  static FMHA_DEVICE int vec_of(int half, int index) { return 4 * half + index; }
  static FMHA_DEVICE void publish_stores() { isa::fence_async_proxy(); }

  static FMHA_DEVICE void multiply_add(Results<64>& sums, Fp8Operand operand, SharedAddress tile, int half,
                                       uint32_t) {
    const auto pin_sums = [&] {
      FMHA_UNROLL
      for (int i = 0; i < 32; ++i) isa::pin(sums.block[0][i / 4][i % 4]);
    };
    FMHA_UNROLL
    for (int i = 0; i < 8; ++i) isa::pin(operand.by_32_deep[i / 4].word[i % 4]);
    pin_sums();
    isa::wgmma_fence();
    FMHA_UNROLL
    for (int i = 0; i < 2; ++i) {
      isa::wgmma_fp8(operand.by_32_deep[i], advanced(wgmma_descriptor(tile.offset), 64 * half + 32 * i),
                     sums.block[0]);
    }
    isa::wgmma_commit();
    isa::wgmma_wait<0>();
    pin_sums();
  }
#endif
};

#else

template <class Traits>
struct Fp8Gemm;

#endif

}  // namespace fmha
