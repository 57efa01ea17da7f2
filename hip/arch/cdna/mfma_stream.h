// A step's two GEMMs as single MFMAs, for a main loop that puts other work between them. A slot is the time
// of one MFMA: first those of S = Q K^T, then those of O += P V.
#pragma once

#include "arch/arch.h"
#include "arch/bytes.h"
#include "arch/rounding.h"

namespace fmha {

template <class Traits>
class MfmaStream {
  using Mma = MmaOf<Traits>;
  static_assert(Traits::kStepN == 32);
  static constexpr int kDepth = Traits::Arch::kMfmaDepth;
  using Operand = Words<kDepth / 4>;
  static constexpr int kVecSlots = 16 / kDepth;  // those that one vector of K serves
  // gfx942 has no transposing read, so it reads a few channels of four keys, and permutes them.
  static constexpr bool kPermutesValues = !Traits::Arch::kHasTransposingRead && !Traits::kTransposedV;
  // The scores of a lane that the slots of one group take as P. Each group goes over all channels.
  static constexpr int kGroupColumns = kPermutesValues ? 4 : 8;

 public:
  static constexpr int kSlotsQk = Traits::kWarpHeadDim / kDepth;
  static constexpr int kSlots = kSlotsQk + Traits::kWarpHeadDimV / kDepth;
  static constexpr int kGroupSlots = (kSlots - kSlotsQk) * kGroupColumns / Mma::Scores::kColumns;
  // All of P is needed from this slot on.
  static constexpr int kLastGroupSlot = kSlots - kGroupSlots;

  FMHA_DEVICE MfmaStream(SharedAddress stage, uint32_t lane, int d_split = 0) {
    static_assert(Mma::kKeyOffsets == 4 && Traits::kInterleavesChannels);
    FMHA_UNROLL
    for (int i = 0; i < 4; ++i) {
      keys_[i] = stage + Mma::key_offset(lane, Traits::channel_group(i % kKeyOffsets, 0, d_split));
      values_[i] =
          stage + (Traits::kSmemOffsetV + d_split * Traits::kAtomsV / Traits::kWarpsD * Traits::kAtomBytes +
                   value_offset(lane, i));
    }
  }

  // Call this before the loop, or the compiler would wait for Q in it, and so for the prefetches too.
  static FMHA_DEVICE void wait_for_queries(typename Mma::Queries& queries) {
    FMHA_UNROLL
    for (int i = 0; i < Mma::kQueryVecs; ++i) {
      auto vec = bit_cast<isa::F32x4>(queries.get(i));
      // An MFMA can read them there. Left to itself, the compiler would copy them out for each.
      if constexpr (Traits::kWarpHeadDimV > 128)
        vec = isa::in_accumulator(vec);
      else
        isa::compute_by_here(vec);
      queries.set(i, bit_cast<Words<4>>(vec));
    }
  }

  // Later reads count their steps from `steps` further on, and `bytes` more.
  FMHA_DEVICE void move(int bytes, int steps) {
    FMHA_UNROLL
    for (int i = 0; i < 4; ++i) {
      keys_[i] = keys_[i] + (bytes + steps * kKeyStepBytes);
      values_[i] = values_[i] + (bytes + steps * kValueStepBytes);
    }
  }

  // Starts the reads of LDS that `kSlot` is the first to need.
  template <int kSlot>
  FMHA_DEVICE void read(int step) {
    constexpr int kIndex = kSlot - kSlotsQk, kGroup = kIndex / kGroupSlots, kBlock = block_of(kSlot);
    const auto values = [&](int which, int distance) {
      return values_[which] + (step * kValueStepBytes + distance);
    };
    if constexpr (kSlot < kSlotsQk) {
      constexpr int kVec = kSlot / kVecSlots;
      const SharedAddress keys =
          keys_[kVec % kKeyOffsets] + (step * kKeyStepBytes + kVec / kKeyOffsets * Traits::kAtomBytes);
      if (kSlot % kVecSlots == 0) set_vec(kSlot, load<Words<4>>(keys));
    } else if constexpr (Traits::kTransposedV) {
      const SharedAddress address = values(0, Traits::transposed_offset(kGroup * 16, kBlock * 32));
      if (kIndex % kVecSlots == 0) set_vec(kSlot, load<Words<4>>(address));
    } else if constexpr (!kPermutesValues) {
      constexpr int kDistance = kGroup * 16 * Traits::kAtomRowBytes + kBlock / 2 * Traits::kAtomBytes;
      const Words<2> low = Mma::load_transposed(values(kBlock % 2, kDistance)),
                     high = Mma::load_transposed(values(2 + kBlock % 2, kDistance));
      operands_[kSlot] = {low.word[0], low.word[1], high.word[0], high.word[1]};
    } else if constexpr (kIndex % Mma::kAdjacentChannels == 0) {
      FMHA_UNROLL
      for (int key = 0; key < 4; ++key) {
        const SharedAddress address =
            values(key, Mma::value_distance(kGroup * 4, kBlock / Mma::kAdjacentChannels));
        unpermuted_[kIndex / Mma::kAdjacentChannels][key] = load<Channels>(address);
      }
    }
  }

  // Between `read` and the slot's MFMA.
  template <int kSlot>
  FMHA_DEVICE void arrange() {
    if constexpr (kPermutesValues && kSlot >= kSlotsQk && kSlot < kSlots) {
      constexpr int kChannel = (kSlot - kSlotsQk) % Mma::kAdjacentChannels;
      const auto& by_key = unpermuted_[(kSlot - kSlotsQk) / Mma::kAdjacentChannels];
      FMHA_UNROLL
      for (int i = 0; i < 2; ++i) {
        operands_[kSlot].word[i] = pair_halfwords(by_key[2 * i].word[kChannel / 2],
                                                  by_key[2 * i + 1].word[kChannel / 2], kChannel % 2);
      }
    }
  }

  // Rounds the probabilities of two adjacent columns.
  FMHA_DEVICE void set_probabilities(int pair, float low, float high) {
    probabilities_[pair / (kDepth / 4)].word[pair % (kDepth / 4)] =
        round_probabilities<Traits::kType>(low, high);
  }

  template <int kSlot>
  FMHA_DEVICE void gemm_qk(const typename Mma::Queries& queries) {
    const Operand query = operand_in(queries.get(kSlot / kVecSlots), kSlot % kVecSlots);
    scores_ = Mma::mfma(operands_[kSlot], query, kSlot == 0 ? isa::F32x16{} : scores_);
    finish_here(scores_);
  }

  template <int kSlot>
  FMHA_DEVICE void gemm_pv(typename Mma::Output& output) {
    constexpr int kIndex = kSlot - kSlotsQk, kGroup = kIndex / kGroupSlots;
    constexpr int kOperand = kPermutesValues ? kGroup : kGroup * kVecSlots + kIndex % kVecSlots;
    isa::F32x16& block = output.block[block_of(kSlot)];
    block = Mma::mfma(operands_[kSlot], probabilities_[kOperand], block);
    finish_here(block);
  }

  // Of the latest Q K^T, once its slots are over.
  FMHA_DEVICE float score(int column) const { return scores_[column]; }

 private:
  using Channels = Words<Mma::kAdjacentChannels / 2>;
  static constexpr int kKeyOffsets = Mma::kKeyOffsets / Traits::kWarpsD;  // of a warp in an atom
  static constexpr int kKeyStepBytes = Traits::kStepN * Traits::kAtomRowBytes;
  static constexpr int kValueStepBytes =
      Traits::kTransposedV ? Traits::kStepN * Traits::kHeadDimV * 2 : kKeyStepBytes;

  static FMHA_DEVICE int value_offset(uint32_t lane, int which) {
    if constexpr (Traits::kTransposedV) {
      return Traits::transposed_offset(lane / 32 * 4, lane % 32);
    } else if constexpr (kPermutesValues) {
      return Mma::value_offset(lane, which);
    } else {
      return Mma::value_offset(lane, which / 2 * 8, which % 2);
    }
  }

  // Or the compiler would put it off until it is used.
  template <class Vector>
  static FMHA_DEVICE void finish_here(Vector& result) {
    Traits::kHeadDimV > 128 && isa::kMfmaResultsInAgprs ? isa::keep_in_accumulators(result)
                                                        : isa::compute_by_here(result);
  }

  // Of the output.
  static constexpr int block_of(int slot) {
    return (slot - kSlotsQk) % kGroupSlots / (kPermutesValues ? 1 : kVecSlots);
  }

  static FMHA_DEVICE Operand operand_in(const Words<4>& vec, int index) {
    Operand operand;
    FMHA_UNROLL
    for (int i = 0; i < kDepth / 4; ++i) operand.word[i] = vec.word[index * kDepth / 4 + i];
    return operand;
  }

  FMHA_DEVICE void set_vec(int first_slot, const Words<4>& vec) {
    FMHA_UNROLL
    for (int index = 0; index < kVecSlots; ++index) operands_[first_slot + index] = operand_in(vec, index);
  }

  SharedAddress keys_[4], values_[4];  // the lane's addresses under the swizzle
  isa::F32x16 scores_;
  // Each lives only from its read to its MFMA, so few hold registers at a time.
  Operand operands_[kSlots], probabilities_[Traits::kStepN / kDepth];
  Channels unpermuted_[(kSlots - kSlotsQk) / Mma::kAdjacentChannels][4];
};

}  // namespace fmha
