// Adds up the partial scores of the warps that share out the same rows' channels. They pass through shared
// memory, lane by lane as a warp holds them.
#pragma once

#include "attention/warp.h"

namespace fmha {

template <class Traits>
class PartialScores {
  using Scores = typename MmaOf<Traits>::Scores;
  static constexpr int kSplits = Traits::kWarpsD, kVecs = Scores::kRows * Scores::kColumns / 4;

 public:
  FMHA_DEVICE PartialScores(const Warp<Traits>& warp, SharedAddress smem)
      : own_(smem + (Traits::kScoresOffset + warp.first_row * kSplits * Traits::kStepN * 4 +
                     warp.lane * kVecBytes)) {}

  FMHA_DEVICE void publish(const Scores& partial) const {
    if constexpr (kSplits > 1) {
      FMHA_UNROLL
      for (int vec = 0; vec < kVecs; ++vec) {
        Words<4> words;
        FMHA_UNROLL
        for (int i = 0; i < 4; ++i) words.word[i] = bit_cast<uint32_t>(partial.get(vec / 2, vec % 2 * 4 + i));
        store(address_of(Warp<Traits>::d_split(), vec), words);
      }
    }
  }

  // After a barrier. Every warp adds in the same order, and so gets the same bits.
  FMHA_DEVICE void reduce(Scores& scores) const {
    if constexpr (kSplits > 1) {
      FMHA_UNROLL
      for (int index = 0; index < kSplits * kVecs; ++index) {
        const int split = index / kVecs, vec = index % kVecs;
        const auto words = load<Words<4>>(address_of(split, vec));
        FMHA_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int row = vec / 2, column = vec % 2 * 4 + i;
          scores.set(row, column,
                     (split > 0 ? scores.get(row, column) : -0.0f) + bit_cast<float>(words.word[i]));
        }
      }
    }
  }

 private:
  static_assert(Scores::kColumns == 8);

  FMHA_DEVICE SharedAddress address_of(int split, int vec) const {
    return own_ + (split * kVecs + vec) * Traits::kWarpSize * kVecBytes;
  }

  SharedAddress own_;
};

}  // namespace fmha
