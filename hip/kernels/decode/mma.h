// The two GEMMs of a warp whose operands of K and V are register-resident: each lane loads its own, in the
// format and layout that the cache has.
//
// An MMA may take its depth in any order, and its keys or channels under any numbering. So each of a row's
// four lanes is given 16 bytes of adjacent keys, and all that a lane needs of a key or a channel is adjacent
// in memory. Nothing crosses between lanes.
#pragma once

#include "arch/arch.h"
#include "arch/query_operands.h"
#include "arch/rounding.h"
#include "attention/kv_format.h"

namespace fmha {

template <class Traits>
struct RegisterMma : Mma16Rows<Traits::kType> {
  using Atom = Mma16Rows<Traits::kType>;
  using Format = typename Traits::CacheFormat;
  using Atom::kBlockColumns, Atom::kRows, Atom::lane_group, Atom::lane_in_row, Atom::lane_of;

  static constexpr int kLanesPerRow = 4, kLaneGroups = Traits::kWarpSize / kLanesPerRow;
  static constexpr int kElemBytes = Format::kElemBytes, kElemsPerVec = Format::kElemsPerVec;
  static_assert(Traits::kStepN == kLanesPerRow * kElemsPerVec &&
                Format::kIsQuantized == Format::kMayBeQuantized);

  // K: for each block of kLaneGroups keys, a lane loads every fourth vector of its group's key.
  static constexpr int kKeyBlocks = Traits::kStepN / kLaneGroups;
  static constexpr int kLoadsK = Traits::kWarpHeadDim / (kLanesPerRow * kElemsPerVec);
  static constexpr int kQueryVecs = Traits::kWarpHeadDim / (kLanesPerRow * kVecElems);
  static constexpr int kAdjacentQueryVecs = kElemsPerVec / kVecElems;  // those that meet one vector of K

  // V: for each group of channels, a lane loads its lane group's kGroupChannels, for its own keys. A
  // vectorized cache has those keys of one channel in a single load.
  static constexpr int kChannelBlocks = Traits::kWarpHeadDimV / kLaneGroups;
  static constexpr int kGroupChannels =
      Traits::kTakesVectorizedCache ? 1 : smaller(kElemsPerVec, kChannelBlocks);
  static constexpr int kChannelGroups = kChannelBlocks / kGroupChannels;
  static constexpr int kLoadsV = Traits::kTakesVectorizedCache ? 1 : kElemsPerVec;
  static constexpr int kWordsV = kElemsPerVec * kGroupChannels * kElemBytes / 4 / kLoadsV;

  using Queries = QueryOperands<Traits, kQueryVecs * kRows>;
  using Scores = typename Atom::template Accumulators<kKeyBlocks>;

  // Its columns are renumbered, so that adjacent ones are adjacent channels.
  struct Output : Atom::template Accumulators<kChannelBlocks> {
    using Blocks = typename Atom::template Accumulators<kChannelBlocks>;

    FMHA_DEVICE float get(int row, int column) const { return Blocks::get(row, register_of(column)); }
    FMHA_DEVICE void set(int row, int column, float value) { Blocks::set(row, register_of(column), value); }

    static FMHA_DEVICE int register_of(int column) {
      const int block = column / kOwnChannels * kGroupChannels + column % kGroupChannels;
      return block * kBlockColumns + column / kGroupChannels % kBlockColumns;
    }
  };

  static constexpr int kOwnChannels = kGroupChannels * kBlockColumns;  // of the output, in each group
  static constexpr int kAdjacentChannels = smaller(kOwnChannels, 4);

  static FMHA_DEVICE int row_of(uint32_t lane, int row) { return row * kLaneGroups + lane_group(lane); }
  static FMHA_DEVICE int key_of(uint32_t lane, int column) {
    return lane_in_row(lane) * kElemsPerVec + column;
  }
  static FMHA_DEVICE int channel_of(uint32_t lane, int column) {
    return (column / kOwnChannels * kLanesPerRow + lane_in_row(lane)) * kOwnChannels + column % kOwnChannels;
  }

  static FMHA_DEVICE void set_queries(Queries& queries, int index, const Words<4> (&rows)[kRows]) {
    FMHA_UNROLL
    for (int i = 0; i < kRows; ++i) queries.set(index * kRows + i, Atom::operand_of(rows, i));
  }

  // `k.get(block, load)` gives 16 bytes.
  template <class LoadsK>
  static FMHA_DEVICE Scores gemm_qk(const Queries& queries, const LoadsK& k) {
    Scores scores;
    const auto multiply_channels = [&](int index) {
      Words<4> q[kEights][kRows];
      FMHA_UNROLL
      for (int i = 0; i < kEights * kRows; ++i) q[i / kRows][i % kRows] = queries.get(index * kRows + i);
      FMHA_UNROLL
      for (int block = 0; block < kKeyBlocks; ++block)
        multiply_vec(scores, block, q, k.get(block, index / kEights));
    };
    // Unrolled beside 256 channels of output, Blackwell's code spills. Its Q and K both lie in shared memory.
    if constexpr (!Traits::Arch::kHasLargeRegisterFile && Traits::kQInSmem) {
      FMHA_NO_UNROLL
      for (int index = 0; index < kQueryVecs; index += kEights) multiply_channels(index);
    } else {
      FMHA_UNROLL
      for (int index = 0; index < kQueryVecs; index += kEights) multiply_channels(index);
    }
    return scores;
  }

  // `v.get(group, load)` gives kWordsV.
  template <class LoadsV>
  static FMHA_DEVICE void gemm_pv(Output& output, const Scores& p, const LoadsV& v) {
    Words<4> probabilities[kEights][kRows];
    FMHA_UNROLL
    for (int eight = 0; eight < kEights; ++eight) round_eight(p, eight, probabilities[eight]);
    FMHA_UNROLL
    for (int group = 0; group < kChannelGroups; ++group) {
      if constexpr (Traits::kTakesVectorizedCache) {
        multiply_vec(output, group, probabilities, v.get(group, 0));
      } else {
        FMHA_UNROLL
        for (int eight = 0; eight < kEights; ++eight) {
          Words<kWordsV> keys[8];
          FMHA_UNROLL
          for (int key = 0; key < 8; ++key) keys[key] = v.get(group, eight * 8 + key);
          multiply_transposed(output, group * kGroupChannels, probabilities[eight], keys);
        }
      }
    }
  }

  template <class Combine>
  static FMHA_DEVICE float across_row(float value, uint32_t lane, Combine combine) {
    value = combine(value, isa::shuffle(value, lane ^ lane_of(1, 0)));
    return combine(value, isa::shuffle(value, lane ^ lane_of(2, 0)));
  }

  static FMHA_DEVICE uint32_t pack(float low, float high) { return round_results<Traits::kType>(low, high); }

 private:
  static constexpr int kEights = kElemsPerVec / 8;  // the MMAs that one vector feeds

  static FMHA_DEVICE void round_eight(const Scores& p, int eight, Words<4> (&operands)[kRows]) {
    Words<4> rows[kRows];
    FMHA_UNROLL
    for (int i = 0; i < 4 * kRows; ++i) {
      const int row = i / 4, column = eight * 8 + i % 4 * 2;
      rows[row].word[i % 4] = round_probabilities<Traits::kType>(p.get(row, column), p.get(row, column + 1));
    }
    FMHA_UNROLL
    for (int i = 0; i < kRows; ++i) operands[i] = Atom::operand_of(rows, i);
  }

  // `vec` is 16 bytes along the GEMM's depth.
  template <class Sums>
  static FMHA_DEVICE void multiply_vec(Sums& sums, int block, const Words<4> (&operands)[kEights][kRows],
                                       Words<4> vec) {
    if constexpr (Format::kIsQuantized) {
      FMHA_UNROLL
      for (int eight = 0; eight < kEights; ++eight) {
        const Words<2> stored{vec.word[2 * eight], vec.word[2 * eight + 1]};
        Atom::multiply_add(sums, block, operands[eight], Format::template dequantize<Traits::kType>(stored));
      }
    } else {
      Atom::multiply_add(sums, block, operands[0], vec);
    }
  }

  // Takes eight keys of a few channels, two channels at a time.
  static FMHA_DEVICE void multiply_transposed(Output& output, int first_block,
                                              const Words<4> (&probabilities)[kRows],
                                              const Words<kWordsV> (&keys)[8]) {
    FMHA_UNROLL
    for (int channel = 0; channel < kGroupChannels; channel += 2) {
      Words<4> even, odd;
      FMHA_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int word = channel * kElemBytes / 4;
        const uint32_t first = keys[2 * i].word[word], second = keys[2 * i + 1].word[word];
        Words<2> pairs{pair_halfwords(first, second, false), pair_halfwords(first, second, true)};
        if constexpr (Format::kIsQuantized)
          pairs = Format::template dequantize<Traits::kType>(
              Words<1>{interleave_bytes(first, second, channel % 4)});
        even.word[i] = pairs.word[0];
        odd.word[i] = pairs.word[1];
      }
      Atom::multiply_add(output, first_block + channel, probabilities, even);
      Atom::multiply_add(output, first_block + channel + 1, probabilities, odd);
    }
  }
};

// Makes RegisterMma take its operands as reads of a tile in shared memory give them.
template <class Traits>
struct TileOperands : Traits {
  using CacheFormat = Kv16Bit;  // the loader has dequantized it
  // A transposing read gives a lane eight keys of a channel, as that layout does.
  static constexpr bool kTakesVectorizedCache = Traits::Arch::kHasTransposingRead;
};

}  // namespace fmha
