// Copies a tile of a 16-bit linear cache into shared memory, asynchronously where the target can.
#pragma once

#include "kernels/prefill/tile_loader.h"

namespace fmha {

template <class Traits>
class CopyingLoader : public TileLoader<Traits> {
  using Base = TileLoader<Traits>;
  using Threads = ThreadsByKey<Traits>;
  using Copy = typename MmaOf<Traits>::VecCopy;
  using Base::kv_;
  static_assert(!Traits::CacheFormat::kMayBeQuantized && !Traits::kTakesVectorizedCache,
                "these need ConvertingLoader");

 public:
  using Base::Base;

  // Each address is made just before its copies, so that few are held at a time.
  FMHA_DEVICE void resolve(const typename Base::Pages& pages) { pages_ = pages; }

  FMHA_DEVICE void load_k(SharedAddress stage) { start_copies(kv_.params.cache.k, kv_.nans(), stage, k_); }
  FMHA_DEVICE void load_v(SharedAddress stage) {
    start_copies(kv_.params.cache.v, kv_.zeros, stage + Traits::kSmemOffsetV, v_);
  }

  FMHA_DEVICE void finish(SharedAddress stage) const {
    constexpr int kAtoms = larger(Traits::kAtomsK, Traits::kAtomsV);
    FMHA_UNROLL
    for (int i = 0; i < Threads::kPasses * kAtoms; ++i) {
      const int pass = i / kAtoms, atom = i % kAtoms;
      if (atom < Traits::kAtomsK) k_[pass][atom].finish(Threads::destination(stage, pass, atom));
      if (atom < Traits::kAtomsV)
        v_[pass][atom].finish(Threads::destination(stage + Traits::kSmemOffsetV, pass, atom));
    }
    Copy::wait_for_all();
  }

 private:
  template <int kAtoms>
  FMHA_DEVICE void start_copies(const CacheView& view, GlobalAddress filler, SharedAddress tile,
                                Copy (&copies)[Threads::kPasses][kAtoms]) const {
    FMHA_UNROLL
    for (int pass = 0; pass < Threads::kPasses; ++pass) {
      const KvSlot slot = pages_.slot(kv_.params, pass);
      const bool is_live = kv_.live.contains(pages_.key(pass));
      const GlobalAddress row = kv_.row(slot, view, is_live).or_else(filler);
      const GlobalAddress first = Copy::as_base(row + Threads::vec(0) * kVecBytes);
      FMHA_UNROLL
      for (int atom = 0; atom < kAtoms; ++atom) {
        const bool in_head = Threads::vec(atom) * kVecElems < view.channels;
        copies[pass][atom].start(Threads::destination(tile, pass, atom), first + atom * Traits::kAtomRowBytes,
                                 in_head, kv_.zeros);
      }
    }
  }

  typename Base::Pages pages_;
  Copy k_[Threads::kPasses][Traits::kAtomsK], v_[Threads::kPasses][Traits::kAtomsV];
};

}  // namespace fmha
