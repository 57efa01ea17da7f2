// MI300: MFMA 32x32x8, and V transposed by byte permutes.
#pragma once

#include "arch/cdna/mfma_layout.h"
#include "arch/rounding.h"

namespace fmha {

template <class Traits>
struct TiledMma : MfmaLayout<Traits> {
  using Layout = MfmaLayout<Traits>;

  // A lane reads kAdjacentChannels adjacent channels of a key at once, and each goes to its own
  // accumulator block. That costs nothing: it only renumbers the output's channels.
  static constexpr int kAdjacentChannels = smaller(Layout::kChannelBlocks, 4);
  static constexpr int kChannelGroups = Layout::kChannelBlocks / kAdjacentChannels;
  // A transposed V is read as it lies, and a block's own registers then hold four adjacent channels.
  static constexpr int kInterleave = Traits::kTransposedV ? 1 : kAdjacentChannels;

  struct Output : MfmaAccumulators<Layout::kChannelBlocks> {
    FMHA_DEVICE float get(int, int column) const {
      return this->block[block_of(column)][register_of(column)];
    }
    FMHA_DEVICE void set(int, int column, float value) {
      this->block[block_of(column)][register_of(column)] = value;
    }
    FMHA_DEVICE void pin_at(int column) {
      MfmaAccumulators<Layout::kChannelBlocks>::template pin_at<kInterleave>(column);
    }
  };

  static FMHA_DEVICE int channel_of(uint32_t lane, int column) {
    return Layout::result_row(lane, column / kInterleave) * kInterleave + column % kInterleave;
  }

  template <class Combine>
  static FMHA_DEVICE float across_row(float value, uint32_t lane, Combine combine) {
    return combine(value, isa::shuffle(value, lane ^ 32));
  }

  static FMHA_DEVICE uint32_t pack(float low, float high) { return round_results<Traits::kType>(low, high); }

  // The lane's adjacent channels, of the key that its score `column` belongs to. That is below four.
  static FMHA_DEVICE int value_offset(uint32_t lane, int column) {
    const uint32_t channel = lane % 32 * kAdjacentChannels;
    return Traits::offset(Layout::key_of(lane, column), channel / kVecElems) + channel % 8 * 2;
  }

  // From there to the same channels of any `column`, in any group of channels.
  static constexpr int value_distance(int column, int group) {
    return column / 4 * 8 * Traits::kAtomRowBytes +
           group * Traits::kWarpHeadDimV / Traits::kAtomChannels * Traits::kAtomBytes / kChannelGroups;
  }

  static FMHA_DEVICE isa::F32x16 mfma(Words<2> a, Words<2> b, const isa::F32x16& c) {
    return isa::mfma_32x32x8<Traits::kType>(a, b, c);
  }

 private:
  static FMHA_DEVICE int block_of(int column) {
    return column / (16 * kInterleave) * kInterleave + column % kInterleave;
  }
  static FMHA_DEVICE int register_of(int column) { return column / kInterleave % 16; }
};

}  // namespace fmha
