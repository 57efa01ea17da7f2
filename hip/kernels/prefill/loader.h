// Brings a tile of a linear cache into shared memory, asynchronously where the target can. Each thread loads
// 16 bytes at a time. Quantized ones wait in registers or in their own destination, and become two vectors
// there.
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

  // Which 16 bytes of its key the thread takes in its `index`-th load. Those of a 16-bit cache are the ones
  // that belong at the thread's own address in an atom.
  static FMHA_DEVICE int vec(int index) {
    const int own = thread() % Traits::kAtomVecs;
    return index * Traits::kAtomVecs + (kIsQuantized ? own : own ^ Traits::swizzle(key_in_tile(0)));
  }

  // `half` says which of the two vectors of a quantized load.
  static FMHA_DEVICE SharedAddress destination(SharedAddress tile, int pass, int index, int half = 0) {
    const int own = kIsQuantized ? Traits::offset(key_in_tile(0), 2 * vec(0) + half) : thread() * kVecBytes;
    return tile + own +
           (index * (1 + kIsQuantized) * Traits::kAtomBytes + pass * kPassKeys * Traits::kAtomRowBytes);
  }

  // Where a load lands. Each atom's threads choose another half, or they would share banks.
  static FMHA_DEVICE SharedAddress landing(SharedAddress tile, int pass, int index) {
    return destination(tile, pass, index, 2 * vec(0) / Traits::kAtomVecs);
  }

 private:
  static constexpr bool kIsQuantized = Traits::CacheFormat::kIsQuantized;

  // In a small register file, kernels that dequantize or have 16 rows a warp have no room to keep what
  // follows from this. Nor has ROCm 7.0 where it dequantizes. The others have no instructions to spare.
  static FMHA_DEVICE uint32_t thread() {
    constexpr bool kIsOpaque = Traits::Arch::kHasLargeRegisterFile
                                   ? Traits::Arch::kResultsInAgprs && kIsQuantized
                                   : Traits::kWarpM == 16 || kIsQuantized;
    return uint32_t(kIsOpaque ? isa::opaque(isa::thread_index()) : isa::thread_index()) %
           Traits::kLoaderThreads;
  }
};

template <class Traits>
class TileLoader : public KvLoader<ThreadsByKey<Traits>> {
  using Threads = ThreadsByKey<Traits>;
  using Base = KvLoader<Threads>;
  using Format = typename Traits::CacheFormat;
  using Base::kv_;
  static_assert(!Traits::kTakesKeyLists && !Traits::kTakesVectorizedCache);
  static_assert(Format::kIsQuantized == Format::kMayBeQuantized);

 public:
  using Base::Base;

  // ROCm 7.0 has no scalar registers to keep these fields in.
  static FMHA_DEVICE const PrefillParams& params_of(const KvSource& kv) {
    return Traits::Arch::kResultsInAgprs ? isa::reloaded(kv.params) : kv.params;
  }

  static FMHA_DEVICE auto look_up(const KvSource& kv, uint32_t first_key) {
    return kv.look_up<Threads>(params_of(kv), first_key);
  }

  // Each address is made just before its copies, so that few are held at a time.
  FMHA_DEVICE void resolve(const typename Base::Pages& pages) { pages_ = pages, params_ = &params_of(kv_); }

  FMHA_DEVICE void load_k(SharedAddress stage) { start_copies(params_->cache.k, kv_.nans(), stage, k_); }
  FMHA_DEVICE void load_v(SharedAddress stage) {
    start_copies(params_->cache.v, kv_.zeros, stage + Traits::kSmemOffsetV, v_);
  }

  FMHA_DEVICE void finish(SharedAddress stage) const {
    if constexpr (kLandsInSmem) Copy::wait_for_all();
    finish_copies(stage, k_);
    // Or ptxas would read all vectors at once, for which there are no registers.
    if constexpr (kLandsInSmem && Format::kIsQuantized) Copy::keep_order();
    finish_copies(stage + Traits::kSmemOffsetV, v_);
  }

  // Those of key `first_key` + lane % 32, where K or V has one for each slot.
  static FMHA_DEVICE KeyDescales load_descales(const KvSource& kv, uint32_t first_key) {
    static_assert(Traits::kStepN == 32);
    const PrefillParams& params = isa::reloaded(kv.params);  // most calls never need the descales' fields
    if (!(params.cache.k_descale.per_slot || params.cache.v_descale.per_slot)) return {};
    const uint32_t key = first_key + uint32_t(isa::opaque(isa::thread_index())) % 32;
    const KvSlot slot = kv.look_up(params, key).slot(params);
    if (!kv.live.contains(key) || !slot.in_pool()) return {};
    const auto of_slot = [&](const DescaleView& descale) {
      return descale.per_slot ? descale.of_slot<GlobalAddress>(slot.page_or_zero(), slot.token(), kv.kv_head)
                              : 1.0f;
    };
    return {of_slot(params.cache.k_descale), of_slot(params.cache.v_descale)};
  }

 private:
  // AMD's compilers do not count asynchronous copies, so a wait for a step's mask would force those too.
  static constexpr bool kLandsInSmem = Traits::Arch::kHasCopyGroups;
  using Copy = std::conditional_t<kLandsInSmem, AsyncCopy<Traits>, RegisterCopy>;
  static constexpr int kLoadChannels = Traits::kAtomVecs * Format::kElemsPerVec;

  template <int kLoads>
  FMHA_DEVICE void start_copies(const CacheView& view, GlobalAddress filler, SharedAddress tile,
                                Copy (&copies)[Threads::kPasses][kLoads]) const {
    FMHA_UNROLL
    for (int pass = 0; pass < Threads::kPasses; ++pass) {
      const KvSlot slot = pages_.slot(*params_, pass);
      const bool is_live = kv_.live.contains(pages_.key(pass));
      const GlobalAddress row = kv_.row(slot, view, is_live).or_else(filler);
      const GlobalAddress first = Copy::as_base(row + Threads::vec(0) * kVecBytes);
      FMHA_UNROLL
      for (int index = 0; index < kLoads; ++index) {
        const bool in_head = Threads::vec(index) * Format::kElemsPerVec < view.channels;
        copies[pass][index].start(Threads::landing(tile, pass, index), first + index * Traits::kAtomRowBytes,
                                  in_head, kv_.zeros);
      }
    }
  }

  template <int kLoads>
  FMHA_DEVICE void finish_copies(SharedAddress tile, const Copy (&copies)[Threads::kPasses][kLoads]) const {
    FMHA_UNROLL
    for (int i = 0; i < Threads::kPasses * kLoads; ++i) {
      const int pass = i / kLoads, index = i % kLoads;
      if constexpr (Format::kIsQuantized) {
        const TwoVecs operands = Format::template dequantize<Traits::kType>(
            copies[pass][index].get(Threads::landing(tile, pass, index)), kv_.params.cache.k.type);
        store(Threads::destination(tile, pass, index, 0), operands.first);
        store(Threads::destination(tile, pass, index, 1), operands.second);
      } else if constexpr (!kLandsInSmem) {
        store(Threads::destination(tile, pass, index), copies[pass][index].get(tile));
      }
    }
  }

  const PrefillParams* params_;
  typename Base::Pages pages_;
  Copy k_[Threads::kPasses][Traits::kHeadDim / kLoadChannels],
      v_[Threads::kPasses][Traits::kHeadDimV / kLoadChannels];
};

}  // namespace fmha
