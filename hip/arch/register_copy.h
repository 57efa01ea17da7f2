// Moves 16 bytes towards shared memory by way of registers. It has the interface of NVIDIA's AsyncCopy.
#pragma once

#include "arch/kernel_traits.h"

namespace fmha {

class RegisterCopy {
 public:
  static FMHA_DEVICE GlobalAddress as_base(GlobalAddress row) { return row; }

  FMHA_DEVICE void start(SharedAddress, GlobalAddress source, bool wanted, GlobalAddress zeros) {
    data_ = load<Words<4>>(wanted ? source : zeros);
  }
  FMHA_DEVICE Words<4> get(SharedAddress) const { return data_; }

 private:
  Words<4> data_;
};

}  // namespace fmha
