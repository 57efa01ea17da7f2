// Adds up the partial scores of the warps that share out the same rows' channels. They pass through shared
// memory, lane by lane as a warp holds them.
#pragma once

#include "attention/warp.h"

namespace fmha {

template <class Traits>
class PartialScores {
  using Scores = typename MmaOf<Traits>::Scores;
  static constexpr int kSplits = Traits::kWarpsD, kVecs = Scores::kRows * Scores::kColumns / 4;
  static constexpr int kRowVecs = Scores::kColumns / 4;

 public:
  static constexpr int kBytes = Traits::kBlockM * kSplits * Traits::kStepN * 4;

  FMHA_DEVICE PartialScores(const Warp<Traits>& warp, SharedAddress scratch)
      : own_(scratch + (warp.first_row * kSplits * Traits::kStepN * 4 + warp.lane * kVecBytes)) {}

  FMHA_DEVICE void publish(const Scores& partial) const {
    if constexpr (kSplits > 1) {
      FMHA_UNROLL
      for (int vec = 0; vec < kVecs; ++vec) {
        Words<4> words;
        FMHA_UNROLL
        for (int i = 0; i < 4; ++i)
          words.word[i] = bit_cast<uint32_t>(partial.get(vec / kRowVecs, vec % kRowVecs * 4 + i));
        store(address_of(Warp<Traits>::d_split(), vec), words);
      }
    }
  }

  // After a barrier. Every warp adds in the same order, and so gets the same bits. `meanwhile()` comes
  // between the first reads and their use.
  template <class Meanwhile>
  FMHA_DEVICE void reduce(Scores& scores, Meanwhile meanwhile) const {
    // A sum of two is the same in either order, so a warp then reads only the other's.
    constexpr int kReads = kSplits > 2 ? kSplits : kSplits - 1;
    FMHA_UNROLL
    for (int read = 0; read < kReads; ++read) {
      Words<4> words[kVecs];
      FMHA_UNROLL
      for (int vec = 0; vec < kVecs; ++vec)
        words[vec] = load<Words<4>>(address_of(kSplits == 2 ? 1 - Warp<Traits>::d_split() : read, vec));
      if (read == 0) meanwhile();
      FMHA_UNROLL
      for (int i = 0; i < 4 * kVecs; ++i) {
        const int row = i / Scores::kColumns, column = i % Scores::kColumns;
        const float before = kSplits == 2 || read > 0 ? scores.get(row, column) : -0.0f;
        scores.set(row, column, before + bit_cast<float>(words[i / 4].word[i % 4]));
      }
    }
  }

  FMHA_DEVICE void reduce(Scores& scores) const {
    reduce(scores, [] {});
  }

 private:
  FMHA_DEVICE SharedAddress address_of(int split, int vec) const {
    return own_ + (split * kVecs + vec) * Traits::kWarpSize * kVecBytes;
  }

  SharedAddress own_;
};

}  // namespace fmha
