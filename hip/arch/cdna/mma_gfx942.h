// MI300: MFMA 32x32x8, loading through registers, and V transposed by byte permutes.
#pragma once

#include "arch/cdna/mfma_layout.h"
#include "arch/rounding.h"

namespace fmha {

template <class Traits>
struct TiledMma : MfmaLayout<Traits> {
  using Layout = MfmaLayout<Traits>;
  using typename Layout::Queries;
  using typename Layout::Scores;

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
  };

  static FMHA_DEVICE int channel_of(uint32_t lane, int column) {
    return Layout::result_row(lane, column / kInterleave) * kInterleave + column % kInterleave;
  }

  static FMHA_DEVICE Scores gemm_qk(const Queries& queries, SharedAddress keys, uint32_t lane) {
    static_assert(Layout::kKeyBlocks == 1);
    Scores scores;
    FMHA_UNROLL
    for (int index = 0; index < Layout::kQueryVecs; ++index) {
      const Words<4> k = Layout::load_keys(keys, lane, 0, index), q = queries.get(index);
      FMHA_UNROLL
      for (int i = 0; i < 4; i += 2) {
        scores.block[0] = isa::mfma_32x32x8<Traits::kType>({k.word[i], k.word[i + 1]},
                                                           {q.word[i], q.word[i + 1]}, scores.block[0]);
      }
    }
    return scores;
  }

  static FMHA_DEVICE void gemm_pv(Output& output, const Scores& p, SharedAddress values, uint32_t lane) {
    FMHA_UNROLL
    for (int column = 0; column < Scores::kColumns; column += 4) {
      const Words<2> probabilities{
          round_probabilities<Traits::kType>(p.get(0, column), p.get(0, column + 1)),
          round_probabilities<Traits::kType>(p.get(0, column + 2), p.get(0, column + 3))};
      FMHA_UNROLL
      for (int group = 0; group < kChannelGroups; ++group) {
        Words<kAdjacentChannels / 2> by_key[4];
        FMHA_UNROLL
        for (int key = 0; key < 4; ++key) by_key[key] = load_values(values, lane, column + key, group);
        FMHA_UNROLL
        for (int channel = 0; channel < kAdjacentChannels; ++channel) {
          const auto two_keys = [&](int key) {
            return isa::permute_bytes(by_key[key + 1].word[channel / 2], by_key[key].word[channel / 2],
                                      channel % 2 ? kHighHalves : kLowHalves);
          };
          isa::F32x16& block = output.block[group * kAdjacentChannels + channel];
          block = isa::mfma_32x32x8<Traits::kType>({two_keys(0), two_keys(2)}, probabilities, block);
        }
      }
    }
  }

  template <class Combine>
  static FMHA_DEVICE float across_row(float value, uint32_t lane, Combine combine) {
    return combine(value, isa::shuffle(value, lane ^ 32));
  }

  static FMHA_DEVICE uint32_t pack(float low, float high) { return round_results<Traits::kType>(low, high); }

  class VecCopy {
   public:
    FMHA_DEVICE void start(SharedAddress, GlobalAddress source, bool wanted, GlobalAddress zeros) {
      data_ = load<Words<4>>(wanted ? source : zeros);
    }
    FMHA_DEVICE void finish(SharedAddress destination) const { store(destination, data_); }
    static FMHA_DEVICE GlobalAddress as_base(GlobalAddress row) { return row; }
    static FMHA_DEVICE void wait_for_all() {}

   private:
    Words<4> data_;
  };

  // The lane's adjacent channels, of the key that its score `column` belongs to. That is below four.
  static FMHA_DEVICE int value_offset(uint32_t lane, int column) {
    const uint32_t channel = lane % 32 * kAdjacentChannels;
    return Traits::offset(Layout::key_of(lane, column), channel / kVecElems) + channel % 8 * 2;
  }

  // From there to the same channels of any `column`, in any group of channels.
  static constexpr int value_distance(int column, int group) {
    return column / 4 * 8 * Traits::kAtomRowBytes +
           group * Traits::kAtomsV * Traits::kAtomBytes / kChannelGroups;
  }

  static FMHA_DEVICE isa::F32x16 mfma(Words<2> a, Words<2> b, const isa::F32x16& c) {
    return isa::mfma_32x32x8<Traits::kType>(a, b, c);
  }

 private:
  static constexpr uint32_t kLowHalves = 0x05040100, kHighHalves = 0x07060302;

  static FMHA_DEVICE int block_of(int column) {
    return column / (16 * kInterleave) * kInterleave + column % kInterleave;
  }
  static FMHA_DEVICE int register_of(int column) { return column / kInterleave % 16; }

  static FMHA_DEVICE Words<kAdjacentChannels / 2> load_values(SharedAddress values, uint32_t lane, int column,
                                                              int group) {
    return load<Words<kAdjacentChannels / 2>>(values + value_offset(lane, column % 4) +
                                              value_distance(column, group));
  }
};

}  // namespace fmha
