// Which key each column of a lane's scores belongs to. ScoreMod and Mask take either kind.
#pragma once

#include "attention/warp.h"

namespace fmha {

// The keys from `first_key` on.
template <class Traits>
class ConsecutiveKeys {
  using Mma = MmaOf<Traits>;

 public:
  FMHA_DEVICE ConsecutiveKeys(uint32_t first_key, uint32_t lane) : first_key_(first_key), lane_(lane) {}

  // A lane's other keys lie at fixed distances from its first.
  FMHA_DEVICE uint32_t first() const { return first_key_ + Mma::key_of(lane_, 0); }
  FMHA_DEVICE uint32_t operator[](int column) const { return first() + Mma::key_of(0, column); }

  // Returns a function of the column.
  FMHA_DEVICE auto distances_from(int64_t position) const {
    // Pinned, or pairs of the columns' constants would wait in scalar registers.
    return [ahead = float(position - first())](int column) {
      return pinned(ahead - float(Mma::key_of(0, column)));
    };
  }

 private:
  uint32_t first_key_, lane_;
};

// Any keys in any order. Each comes from the lane that looked it up, at each use, since there are no
// registers to keep them in. So all lanes must ask together.
template <class Traits>
class GatheredKeys {
  using Mma = MmaOf<Traits>;

 public:
  // Lane l passes key l % kBlockN of the tile.
  FMHA_DEVICE GatheredKeys(uint32_t own_key, int step, uint32_t lane)
      : own_key_(own_key), first_lane_(step * Traits::kStepN + Mma::key_of(isa::opaque(lane), 0)) {}

  FMHA_DEVICE uint32_t operator[](int column) const {
    return shuffle_word(own_key_, isa::opaque(first_lane_) + Mma::key_of(0, column));
  }

  FMHA_DEVICE auto distances_from(int64_t position) const {
    return [this, position](int column) { return pinned(float(position - (*this)[column])); };
  }

 private:
  uint32_t own_key_;
  int first_lane_;
};

}  // namespace fmha
