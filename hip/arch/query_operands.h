// A lane's fragments of Q, kept for the whole main loop.
#pragma once

#include "arch/kernel_traits.h"

namespace fmha {

// Where registers are short, they wait in shared memory. Only their own lane touches them there.
template <class Traits, int kCount>
class QueryOperands {
 public:
  FMHA_DEVICE explicit QueryOperands(SharedAddress smem)
      : own_(smem + (Traits::kSmemOffsetQ + isa::thread_index() * kVecBytes)) {}

  FMHA_DEVICE void set(int index, Words<4> operand) {
    if constexpr (Traits::kQInSmem) {
      store(own_ + index * kPitch, operand);
    } else {
      operands_[index] = operand;
    }
  }

  FMHA_DEVICE Words<4> get(int index) const {
    if constexpr (Traits::kQInSmem) {
      return load<Words<4>>(own_ + index * kPitch);
    } else {
      return operands_[index];
    }
  }

 private:
  static constexpr int kPitch = Traits::kThreads * kVecBytes;
  SharedAddress own_;
  Words<4> operands_[Traits::kQInSmem ? 1 : kCount];
};

}  // namespace fmha
