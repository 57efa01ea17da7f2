// MI350: MFMA 32x32x16, and transposing reads of V.
#pragma once

#include "arch/cdna/mfma_layout.h"

namespace fmha {

template <class Traits>
struct TiledMma : MfmaLayout<Traits> {
  using Layout = MfmaLayout<Traits>;
  using Output = MfmaAccumulators<Layout::kChannelBlocks>;

  static constexpr int kAdjacentChannels = 4;
  static FMHA_DEVICE int channel_of(uint32_t lane, int column) { return Layout::result_row(lane, column); }

  template <class Combine>
  static FMHA_DEVICE float across_row(float value, uint32_t, Combine combine) {
    const Words<2> halves = isa::swap_halves(bit_cast<uint32_t>(value), bit_cast<uint32_t>(value));
    return combine(bit_cast<float>(halves.word[0]), bit_cast<float>(halves.word[1]));
  }

  static FMHA_DEVICE uint32_t pack(float low, float high) { return isa::pack<Traits::kType>(low, high); }

  static FMHA_DEVICE isa::F32x16 mfma(Words<4> a, Words<4> b, const isa::F32x16& c) {
    return isa::mfma_32x32x16<Traits::kType>(a, b, c);
  }

  static FMHA_DEVICE Words<2> load_transposed(SharedAddress address) { return isa::load_transposed(address); }

  // To get one channel of four keys, a lane addresses four channels of one key. These are from key
  // `first_key`, 0 or 8, and for the first or second 32 channels of an atom.
  static FMHA_DEVICE int value_offset(uint32_t lane, int first_key, int block) {
    const uint32_t key = first_key + lane / 32 * 4 + lane % 16 / 4;
    const uint32_t channel = block * 32 + (lane & 16) + lane % 4 * 4;
    return Traits::offset(key, channel / kVecElems) + channel % kVecElems * 2;
  }
};

}  // namespace fmha
