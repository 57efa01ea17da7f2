// A lane's own loads of K or V, from their start until their use. NVIDIA's warps lack the registers, so the
// data waits in shared memory. Only its own lane touches it, and so no barrier is needed.
#pragma once

#include "arch/kernel_traits.h"

namespace fmha {

// ptxas needs no such hint.
FMHA_DEVICE void keep_load_order() {}

// cp.async, 16 bytes at a time.
template <class Traits>
struct AsyncCopy {
  // Copies at fixed distances from this then get an offset in their instruction, and not a 64-bit sum each.
  static FMHA_DEVICE GlobalAddress as_base(GlobalAddress row) { return isa::opaque(row); }

  // It writes zeros unless the source is `wanted`.
  static FMHA_DEVICE void start(SharedAddress destination, GlobalAddress source, bool wanted,
                                GlobalAddress = {}) {
    isa::copy_to_shared(destination, source, wanted);
  }
  static FMHA_DEVICE Words<4> get(SharedAddress destination) { return load<Words<4>>(destination); }
  static FMHA_DEVICE void keep_order() { isa::sync_warp(); }  // ptxas moves no access to memory across this
  static FMHA_DEVICE void commit() { isa::commit_copies(); }

  // The group that was committed last may go on.
  static FMHA_DEVICE void wait_for_previous_group() { isa::wait_for_copy_groups<1>(); }
  static FMHA_DEVICE void wait_for_all() { isa::wait_for_copies(); }
};

template <class Traits, int kOuter, int kInner, int kWords>
class LaneLoads {
  using Copy = AsyncCopy<Traits>;
  static_assert(kWords * 4 == kVecBytes, "cp.async bypasses L1 only at this size");

 public:
  FMHA_DEVICE explicit LaneLoads(SharedAddress smem) : own_(smem + isa::thread_index() * kVecBytes) {}

  FMHA_DEVICE void start(int outer, int inner, GlobalAddress source, bool wanted, GlobalAddress) {
    // Opaque, or each copy's address would hold a register, and not be an offset in its instruction.
    Copy::start(SharedAddress{} + isa::opaque(own_.offset) + offset_of(outer, inner), source, wanted);
  }
  FMHA_DEVICE void commit() const { Copy::commit(); }

  // K's and V's loads alternate, so the other's may go on.
  FMHA_DEVICE void wait() const { Copy::wait_for_previous_group(); }
  static FMHA_DEVICE void wait_for_all() { Copy::wait_for_all(); }

  FMHA_DEVICE Words<kWords> get(int outer, int inner) const {
    return load<Words<kWords>>(address_of(outer, inner));
  }
  FMHA_DEVICE void set(int outer, int inner, Words<kWords> words) { store(address_of(outer, inner), words); }

 private:
  FMHA_DEVICE SharedAddress address_of(int outer, int inner) const { return own_ + offset_of(outer, inner); }
  static FMHA_DEVICE int offset_of(int outer, int inner) {
    return (outer * kInner + inner) * Traits::kThreads * kVecBytes;
  }

  SharedAddress own_;
};

}  // namespace fmha
