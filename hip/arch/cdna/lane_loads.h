// A lane's own loads of K or V, from their start until their use. On AMD they go straight to registers.
#pragma once

#include "arch/kernel_traits.h"

namespace fmha {

// Without this, the compiler would delay the loads before it to save registers, or wait for them all at once.
FMHA_DEVICE void keep_load_order() { isa::keep_order(); }

template <class Traits, int kOuter, int kInner, int kWords>
class LaneLoads {
 public:
  FMHA_DEVICE explicit LaneLoads(SharedAddress) {}

  FMHA_DEVICE void start(int outer, int inner, GlobalAddress source, bool wanted, GlobalAddress zeros) {
    loaded_[outer][inner] = load<Words<kWords>>(wanted ? source : zeros);
  }
  FMHA_DEVICE void commit() const { keep_load_order(); }

  // The compiler waits for each register where it is used.
  FMHA_DEVICE void wait() const {}
  static FMHA_DEVICE void wait_for_all() {}

  FMHA_DEVICE Words<kWords> get(int outer, int inner) const { return loaded_[outer][inner]; }
  FMHA_DEVICE void set(int outer, int inner, Words<kWords> words) { loaded_[outer][inner] = words; }

 private:
  Words<kWords> loaded_[kOuter][kInner];
};

// Only a target with kHasAsyncCopy defines it.
template <class Traits>
struct AsyncCopy;

#if defined(FMHA_ISA_GFX950)
template <class Traits>
struct AsyncCopy {
  // A vector for each lane, in their order from the warp's one `destination` on.
  static FMHA_DEVICE void start_for_warp(SharedAddress destination, GlobalAddress source) {
    isa::copy_warp_to_shared(destination, source);
  }
  static FMHA_DEVICE void wait_for_all() { isa::wait_for_copies(); }
};
#endif

}  // namespace fmha
