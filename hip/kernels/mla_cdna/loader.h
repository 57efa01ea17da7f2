// Brings keys in any order into shared memory, in small tasks that the main loop spreads among its MFMAs.
// Lane l of every warp finds key l % kBlockN of a tile, and eight threads then load each atom of that key.
//
// A vector waits a whole tile in registers, and is dequantized on its way out. The load of its successor
// starts at once.
#pragma once

#include "attention/key_finder.h"
#include "attention/warp.h"

namespace fmha {

template <class Traits>
class StepLoader : public KvLoader<OneKey> {
  using Format = typename Traits::CacheFormat;
  using Stored = typename Format::EightElems;
  static constexpr int kSteps = Traits::kBlockN / Traits::kStepN;
  static_assert(Format::kIsQuantized == Format::kMayBeQuantized &&
                Traits::kThreads == Traits::kStepN * Traits::kAtomVecs);

 public:
  static constexpr int kLoadsK = Traits::kAtomsK, kLoadsV = Traits::kVInsideK ? 0 : Traits::kAtomsV;

  // It starts the loads of the first tile, and looks up the second.
  FMHA_DEVICE StepLoader(const KvSource& kv, const WorkItem& work, const TileRange& range,
                         const Warp<Traits>& warp)
      : KvLoader(kv),
        own_params_(kv.params),
        range_(range),
        warp_(warp),
        finder_(kv, work),
        tile_(range.begin),
        zeros_(isa::opaque(kv.zeros)) {
    finder_.prefetch(own_index(tile_));
    look_up();
    resolve();
    rotate_keys();
    FMHA_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      choose_step(step);
      FMHA_UNROLL
      for (int atom = 0; atom < kLoadsK; ++atom) k_[step][atom] = load_k(atom);
      FMHA_UNROLL
      for (int atom = 0; atom < kLoadsV; ++atom) v_[step][atom] = load_v(atom);
      keep_load_order();
    }
  }

  // Makes the tile that was looked up the one that is loaded, and looks up the next.
  FMHA_DEVICE void resolve() {
    const PagedCache& cache = own_params_.cache;
    const KvSlot slot = pages_.slot(own_params_);
    keys_[2] = pages_.key();
    own_k_row_ = kv_.row_or_filler(slot, cache.k, pages_.key() != kNoKey);
    own_v_row_ = kv_.row_or_filler(slot, cache.v, pages_.key() != kNoKey);
    // Done before a list's next entry is asked for, or ROCm 7.2 makes this arithmetic wait for that load.
    if constexpr (kLoadsV > 0) own_k_row_ = isa::opaque(own_k_row_), own_v_row_ = isa::opaque(own_v_row_);
    look_up();
  }

  // Later loads are of this step of the tile that was resolved.
  FMHA_DEVICE void choose_step(int step) {
    const int finder = step * Traits::kStepN + isa::thread_index() / Traits::kAtomVecs;
    k_row_ = isa::shuffle(own_k_row_, finder);
    if constexpr (kLoadsV > 0) v_row_ = isa::shuffle(own_v_row_, finder);
  }

  // These two store an atom of a step into `stage`, and load the same step of the next tile.

  FMHA_DEVICE void replace_k(SharedAddress stage, int step, int atom) {
    store_atom(stage, atom, k_[step][atom]);
    k_[step][atom] = load_k(atom);
  }
  FMHA_DEVICE void replace_v(SharedAddress stage, int step, int atom) {
    store_atom(stage + Traits::kSmemOffsetV, atom, v_[step][atom]);
    v_[step][atom] = load_v(atom);
  }

  // This lane's key of the tile that is multiplied, or kNoKey. It was resolved two tiles earlier.
  FMHA_DEVICE uint32_t own_key() const { return keys_[0]; }
  FMHA_DEVICE void rotate_keys() { keys_[0] = keys_[1], keys_[1] = keys_[2]; }

 private:
  FMHA_DEVICE uint32_t own_index(uint32_t tile) const {
    return range_.tiles.first_key(tile) + uint32_t(isa::thread_index()) % Traits::kBlockN;
  }

  FMHA_DEVICE void look_up() {
    const uint32_t key = finder_.key_at(own_index(tile_), own_index(tile_ + 1),
                                        [&](uint32_t listed) { return warp_.sees_listed(listed); });
    pages_ = kv_.look_up(own_params_, key);
    ++tile_;
  }

  // Threads fill an atom in address order.
  static FMHA_DEVICE int own_channel(int atom) {
    const uint32_t thread = isa::thread_index();
    return (thread % Traits::kAtomVecs ^ Traits::swizzle(thread / Traits::kAtomVecs)) * kVecElems +
           atom * Traits::kAtomChannels;
  }

  // Channels past the head size become zeros.
  FMHA_DEVICE Stored load_k(int atom) const {
    const bool in_head = own_channel(atom) < own_params_.cache.k.channels;
    return load<Stored>((in_head ? k_row_ + own_channel(0) * Format::kElemBytes : zeros_) +
                        atom * Traits::kAtomChannels * Format::kElemBytes);
  }

  // Those of V are never written out, so any will do for them.
  FMHA_DEVICE Stored load_v(int atom) const {
    // Beside two steps of K and V, ROCm 7.0 has no registers to keep each atom's offset in.
    constexpr bool kIsOpaque = Traits::Arch::kResultsInAgprs && kSteps > 1;
    const int channel =
        (kIsOpaque ? isa::opaque(own_channel(0)) : own_channel(0)) + atom * Traits::kAtomChannels;
    return load<Stored>(
        v_row_ + uint32_t(smaller(channel, own_params_.cache.v.channels - kVecElems) * Format::kElemBytes));
  }

  FMHA_DEVICE void store_atom(SharedAddress tile, int atom, Stored held) const {
    store(tile + isa::thread_index() * kVecBytes + atom * Traits::kAtomBytes,
          Format::template to_operands<Traits::kType>(held, own_params_.cache.k.type));
  }

  const PrefillParams own_params_;  // a copy, or the loop would load its fields again
  const TileRange& range_;
  const Warp<Traits>& warp_;
  KeyFinder<Traits> finder_;
  uint32_t tile_;  // that is looked up next
  GlobalAddress zeros_;
  Pages pages_;
  uint32_t keys_[3] = {};
  GlobalAddress own_k_row_, own_v_row_, k_row_, v_row_;
  Stored k_[kSteps][kLoadsK], v_[kSteps][larger(kLoadsV, 1)];
};

}  // namespace fmha
