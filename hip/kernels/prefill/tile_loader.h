// How the threads of a block share out a tile, for both loaders of this family.
#pragma once

#include "attention/kv_loader.h"

namespace fmha {

// Threads take a tile's keys in order, kAtomVecs threads to a key, in one or more passes.
template <class Traits>
struct ThreadsByKey {
  static constexpr int kPassKeys = Traits::kLoaderThreads / Traits::kAtomVecs;
  static constexpr int kPasses = Traits::kBlockN / kPassKeys, kKeys = kPasses;
  static_assert(kPassKeys % 16 == 0, "all passes must share one swizzle");

  static FMHA_DEVICE uint32_t key(uint32_t first_key, int pass) { return first_key + key_in_tile(pass); }
  static FMHA_DEVICE uint32_t key_in_tile(int pass) {
    return pass * kPassKeys + thread() / Traits::kAtomVecs;
  }

  // The vector of its key that belongs at this thread's address in an atom.
  static FMHA_DEVICE int vec(int atom) {
    const int unswizzled = thread() % Traits::kAtomVecs;
    return atom * Traits::kAtomVecs + (unswizzled ^ Traits::swizzle(key_in_tile(0)));
  }

  static FMHA_DEVICE SharedAddress destination(SharedAddress tile, int pass, int atom) {
    return tile + thread() * kVecBytes +
           (atom * Traits::kAtomBytes + pass * kPassKeys * Traits::kAtomRowBytes);
  }

 private:
  // Kernels with 16 rows a warp have no registers to keep what follows from this, and the others have no
  // instructions to spare.
  static FMHA_DEVICE uint32_t thread() {
    const uint32_t index = Traits::kWarpM == 16 ? isa::opaque(isa::thread_index()) : isa::thread_index();
    return index % Traits::kLoaderThreads;
  }
};

template <class Traits>
class TileLoader : public KvLoader<ThreadsByKey<Traits>> {
  static_assert(!Traits::kTakesKeyLists);

 public:
  using KvLoader<ThreadsByKey<Traits>>::KvLoader;

  static FMHA_DEVICE auto look_up(const KvSource& kv, uint32_t first_key) {
    // At D = 256, ROCm 7.0 has no scalar registers left for the page table's fields.
    constexpr bool kReloads = Traits::Arch::kResultsInAgprs && Traits::kHeadDimV > 128;
    return kv.look_up<ThreadsByKey<Traits>>(kReloads ? isa::reloaded(kv.params) : kv.params, first_key);
  }
};

}  // namespace fmha
