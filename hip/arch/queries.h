// A lane's operands of Q, kept for the whole main loop.
#pragma once

#include "arch/tile.h"

namespace fmha {

// Where registers are short, they wait in shared memory. Only their own lane touches them there.
template <class Tile, int kCount>
class QueryOperands {
 public:
  FMHA_DEVICE explicit QueryOperands(SharedAddress shared)
      : home_(shared + (Tile::kQueriesOffset + isa::thread_index() * kPacketBytes)) {}

  FMHA_DEVICE void set(int index, Words<4> operand) {
    if constexpr (Tile::kQueriesInShared) {
      store(home_ + index * kPitch, operand);
    } else {
      operands_[index] = operand;
    }
  }

  FMHA_DEVICE Words<4> get(int index) const {
    if constexpr (Tile::kQueriesInShared) {
      return load<Words<4>>(home_ + index * kPitch);
    } else {
      return operands_[index];
    }
  }

 private:
  static constexpr int kPitch = Tile::kThreads * kPacketBytes;
  SharedAddress home_;
  Words<4> operands_[Tile::kQueriesInShared ? 1 : kCount];
};

}  // namespace fmha
