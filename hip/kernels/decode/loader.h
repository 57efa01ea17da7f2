// Loads one warp's steps of keys, straight to the lanes that multiply them. Each lane looks up one key or
// two, and hands their addresses to the lanes that need them.
#pragma once

#include "attention/kv_loader.h"
#include "kernels/decode/mma.h"

namespace fmha {

// Each of a row's lanes multiplies kElemsPerVec adjacent keys. Of those, kPassKeys are looked up at a time.
template <class Traits>
struct LanesByKey {
  using Mma = MmaOf<Traits>;
  static constexpr int kPassKeys = smaller(Traits::kWarpSize / Mma::kLanesPerRow, Mma::kElemsPerVec);
  static constexpr int kKeys = Mma::kElemsPerVec / kPassKeys;

  static FMHA_DEVICE uint32_t key(uint32_t first_key, int pass) {
    const uint32_t thread = isa::thread_index();
    return first_key + thread / kPassKeys % Mma::kLanesPerRow * Mma::kElemsPerVec + pass * kPassKeys +
           thread % kPassKeys;
  }

  // The lane that looks up the `index`-th key of `lane_in_row`, in pass `index` / kPassKeys.
  static FMHA_DEVICE int lane_of(int lane_in_row, int index) {
    return lane_in_row * kPassKeys + index % kPassKeys;
  }
};

template <class Traits>
class DecodeLoader : public KvLoader<LanesByKey<Traits>> {
  using Mma = MmaOf<Traits>;
  using Arch = typename Traits::Arch;
  using Lanes = LanesByKey<Traits>;
  using Base = KvLoader<Lanes>;
  using Base::kv_;
  using Row = KvRow<GlobalAddress>;
  using LoadsK = LaneLoads<Traits, Mma::kKeyBlocks, Mma::kLoadsK, 4>;
  using LoadsV = LaneLoads<Traits, Mma::kChannelGroups, Mma::kLoadsV, Mma::kWordsV>;
  static constexpr bool kVectorized = Traits::kTakesVectorizedCache;
  static constexpr int kElems = Mma::kElemsPerVec;
  static_assert(!Traits::kTakesKeyLists);

 public:
  FMHA_DEVICE DecodeLoader(const KvSource& kv, SharedAddress smem)
      : Base(kv), k_(smem + Traits::kLoadsOffsetK), v_(smem + Traits::kLoadsOffsetV) {}

  static FMHA_DEVICE auto look_up(const KvSource& kv, uint32_t first_key) {
    // Beside these strides, ROCm 7.0 has no scalar registers left for the page table's fields.
    constexpr bool kReloads = Arch::kResultsInAgprs && kVectorized && Traits::CacheFormat::kIsQuantized;
    return kv.look_up<Lanes>(kReloads ? isa::reloaded(kv.params) : kv.params, first_key);
  }

  FMHA_DEVICE void resolve(const typename Base::Pages& pages) {
    // Reloaded, since two caches' strides overflow the scalar registers.
    const PrefillParams& params = isa::reloaded(kv_.params);
    const PagedCache& cache = params.cache;
    FMHA_UNROLL
    for (int pass = 0; pass < Lanes::kKeys; ++pass) {
      const uint32_t key = pages.key(pass);
      const KvSlot slot = pages.slot(params, pass);
      const bool is_live = kv_.live.contains(key);
      met_bad_page_ |= slot.is_fault(is_live);
      k_rows_[pass] = or_zeros(kv_.row(slot, cache.k, is_live));
      // A vector of keys lies in one page, and is loaded if any of them is live.
      v_rows_[pass] =
          or_zeros(kVectorized ? kv_.row(slot, cache.v, kv_.live.overlaps(key - key % kElems, kElems),
                                         Traits::CacheFormat::kVecShift)
                               : kv_.row(slot, cache.v, is_live));
    }
  }

  FMHA_DEVICE void load_k() {
    const CacheView& view = kv_.params.cache.k;
    const int group = Mma::lane_group(lane()), in_row = Mma::lane_in_row(lane());
    const int own_vecs = kRepeatsTests ? in_row : 0;
    const int channels = kRepeatsTests ? isa::opaque(view.channels - own_vecs * kElems) : view.channels;
    FMHA_UNROLL
    for (int block = 0; block < Mma::kKeyBlocks; ++block) {
      const Row row = row_from(k_rows_, group / Mma::kBlockColumns, block * Mma::kBlockColumns,
                               group % Mma::kBlockColumns);
      FMHA_UNROLL
      for (int load = 0; load < Mma::kLoadsK; ++load) {
        const int vec = load * Mma::kLanesPerRow + in_row, tested_vec = vec - own_vecs;
        const bool in_head = tested_vec * kElems < channels;
        k_.start(block, load, row.address + vec * (kVectorized ? view.channel_stride : kVecBytes),
                 in_head & row.is_readable, kv_.zeros);
      }
    }
    k_.commit();
  }

  FMHA_DEVICE void load_v() {
    const CacheView& view = kv_.params.cache.v;
    FMHA_UNROLL
    for (int load = 0; load < Mma::kLoadsV; ++load) {
      const Row row = row_from(v_rows_, Mma::lane_in_row(lane()), load, 0);
      FMHA_UNROLL
      for (int group = 0; group < Mma::kChannelGroups; ++group) {
        // Channels past the head size are never written out, so any will do for them.
        const int channel =
            smaller((group * Mma::kLaneGroups + Mma::lane_group(lane())) * Mma::kGroupChannels,
                    view.channels - Mma::kGroupChannels);
        v_.start(group, load, row.address + channel * (kVectorized ? view.channel_stride : Mma::kElemBytes),
                 row.is_readable, kv_.zeros);
      }
    }
    v_.commit();
  }

  // These two wait for the step that was loaded last.

  FMHA_DEVICE const LoadsK& k() const {
    k_.wait();
    return k_;
  }

  FMHA_DEVICE const LoadsV& v(uint32_t first_key) {
    v_.wait();
    if constexpr (kVectorized) {
      // Its vectors bring dead keys along.
      if (FMHA_RARELY(!kv_.live.covers(first_key, Traits::kStepN))) {
        const auto live = mask_of_keys<Mma::kElemBytes>(kv_.live.bits(first_key + Mma::key_of(lane(), 0)));
        FMHA_UNROLL
        for (int group = 0; group < Mma::kChannelGroups; ++group)
          v_.set(group, 0, masked(v_.get(group, 0), live));
      }
    }
    return v_;
  }

  FMHA_DEVICE bool met_bad_page() const { return isa::any(met_bad_page_); }

  // The step after the last has been started like any other.
  FMHA_DEVICE void finish() const { LoadsK::wait_for_all(); }

 private:
  // Or each load's test of its channels would hold two scalar registers through the loop, and ROCm 7.2 would
  // spill. The lane's share then moves to the opaque side of the test, which leaves a constant on the other.
  static constexpr bool kRepeatsTests = Arch::kHasScalarRegisters && !Arch::kResultsInAgprs &&
                                        Traits::kHeadDim > 128 && !Traits::CacheFormat::kIsQuantized;

  static FMHA_DEVICE uint32_t lane() {
    // In these kernels ROCm 7.0 would keep each load's offset and test, and spill.
    constexpr bool kIsOpaque = Arch::kResultsInAgprs && (kVectorized || Traits::kHeadDim > 128);
    return uint32_t(kIsOpaque ? isa::opaque(isa::thread_index()) : isa::thread_index()) % Traits::kWarpSize;
  }

  FMHA_DEVICE Row or_zeros(Row row) const { return {row.or_else(kv_.zeros), row.is_readable}; }

  // The row of key `index` + `own_index` of `lane_in_row`. Only `index` is the same in all lanes. A linear
  // row that must not be read is the row of zeros by now, but a vectorized one would reach beyond that.
  static FMHA_DEVICE Row row_from(const Row (&rows)[Lanes::kKeys], int lane_in_row, int index,
                                  int own_index) {
    const Row& given = rows[index / Lanes::kPassKeys];
    const int source = Lanes::lane_of(lane_in_row, index) + own_index;
    return {isa::shuffle(given.address, source),
            !kVectorized || isa::shuffle(float(given.is_readable), source) != 0};
  }

  Row k_rows_[Lanes::kKeys], v_rows_[Lanes::kKeys];
  bool met_bad_page_ = false;
  LoadsK k_;
  LoadsV v_;
};

}  // namespace fmha
