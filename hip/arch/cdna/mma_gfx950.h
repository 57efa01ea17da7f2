// MI350: MFMA 32x32x16, copies straight into shared memory, and transposing reads of V.
#pragma once

#include "arch/cdna/mfma_layout.h"

namespace fmha {

template <class Traits>
struct TiledMma : MfmaLayout<Traits> {
  using Layout = MfmaLayout<Traits>;
  using typename Layout::Queries;
  using typename Layout::Scores;
  using Output = MfmaAccumulators<Layout::kChannelBlocks>;

  static constexpr int kAdjacentChannels = 4;
  static FMHA_DEVICE int channel_of(uint32_t lane, int column) { return Layout::result_row(lane, column); }

  static FMHA_DEVICE Scores gemm_qk(const Queries& queries, SharedAddress keys, uint32_t lane) {
    Scores scores;
    FMHA_UNROLL
    for (int index = 0; index < Layout::kQueryVecs; ++index) {
      FMHA_UNROLL
      for (int block = 0; block < Layout::kKeyBlocks; ++block) {
        scores.block[block] = isa::mfma_32x32x16<Traits::kType>(Layout::load_keys(keys, lane, block, index),
                                                                queries.get(index), scores.block[block]);
      }
    }
    return scores;
  }

  // Eight of a lane's scores are two groups of four adjacent keys, 8 apart. V is read in that same order.
  static FMHA_DEVICE void gemm_pv(Output& output, const Scores& p, SharedAddress values, uint32_t lane) {
    FMHA_UNROLL
    for (int column = 0; column < Scores::kColumns; column += 8) {
      Words<4> probabilities;
      FMHA_UNROLL
      for (int i = 0; i < 4; ++i)
        probabilities.word[i] = pack(p.get(0, column + 2 * i), p.get(0, column + 2 * i + 1));
      const SharedAddress sixteen_keys = values + 2 * column * Traits::kAtomRowBytes;
      FMHA_UNROLL
      for (int block = 0; block < Layout::kChannelBlocks; ++block) {
        const Words<2> low = load_values(sixteen_keys, lane, 0, block),
                       high = load_values(sixteen_keys, lane, 8, block);
        output.block[block] = isa::mfma_32x32x16<Traits::kType>(
            {low.word[0], low.word[1], high.word[0], high.word[1]}, probabilities, output.block[block]);
      }
    }
  }

  template <class Combine>
  static FMHA_DEVICE float across_row(float value, uint32_t, Combine combine) {
    const Words<2> halves = isa::swap_halves(bit_cast<uint32_t>(value), bit_cast<uint32_t>(value));
    return combine(bit_cast<float>(halves.word[0]), bit_cast<float>(halves.word[1]));
  }

  static FMHA_DEVICE uint32_t pack(float low, float high) { return isa::pack<Traits::kType>(low, high); }

  static FMHA_DEVICE isa::F32x16 mfma(Words<4> a, Words<4> b, const isa::F32x16& c) {
    return isa::mfma_32x32x16<Traits::kType>(a, b, c);
  }

  // A vector for each lane, in their order from the warp's one `destination` on.
  static FMHA_DEVICE void start_copy(SharedAddress destination, GlobalAddress source) {
    isa::copy_warp_to_shared(destination, source);
  }

  struct VecCopy {
    FMHA_DEVICE void start(SharedAddress destination, GlobalAddress source, bool wanted,
                           GlobalAddress zeros) {
      isa::copy_to_shared(destination, wanted ? source : zeros);
    }
    FMHA_DEVICE void finish(SharedAddress) const {}
    static FMHA_DEVICE GlobalAddress as_base(GlobalAddress row) { return row; }
    static FMHA_DEVICE void wait_for_all() { isa::wait_for_copies(); }
  };

  static FMHA_DEVICE Words<2> load_transposed(SharedAddress address) { return isa::load_transposed(address); }

  // To get one channel of four keys, a lane addresses four channels of one key. These are from key
  // `first_key`, 0 or 8, and for the first or second 32 channels of an atom.
  static FMHA_DEVICE int value_offset(uint32_t lane, int first_key, int block) {
    const uint32_t key = first_key + lane / 32 * 4 + lane % 16 / 4;
    const uint32_t channel = block * 32 + (lane & 16) + lane % 4 * 4;
    return Traits::offset(key, channel / kVecElems) + channel % kVecElems * 2;
  }

 private:
  // Channel 32 `block` + lane % 32 of four keys.
  static FMHA_DEVICE Words<2> load_values(SharedAddress values, uint32_t lane, int first_key, int block) {
    return isa::load_transposed(values + value_offset(lane, first_key, block % 2) +
                                block / 2 * Traits::kAtomBytes);
  }
};

}  // namespace fmha
